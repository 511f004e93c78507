"""Each row of the limits table gives one answer, wherever a user can state its condition."""

import json
from dataclasses import dataclass, field, replace

import pytest

from megatron_nvfp4 import InputError
from megatron_nvfp4.audit import audit
from megatron_nvfp4.audit.engine_flags import flag_values
from megatron_nvfp4.audit.launch import Launch
from megatron_nvfp4.launch import plan_job
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.recipe import load_recipe
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.rl.setup.layout_check import check_layout
from megatron_nvfp4.serving.served_model import ServedModel
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.limits import BITWISE_LIMITS, CACHE_LIMITS, PLUGIN_LIMITS, Engine, Setup, refusals
from megatron_nvfp4.targets.settings import BITWISE_VARIABLE, Request
from tests.models.configs import small_config
from tests.targets.cases import emitted, found, run_audit, write_checkpoint_json

pytestmark = pytest.mark.filterwarnings("ignore::megatron_nvfp4.recipe.RecipeWarning")

LIMITS = {limit.name: limit for limit in (*PLUGIN_LIMITS, *BITWISE_LIMITS, *CACHE_LIMITS)}
LLAMA = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@dataclass(frozen=True)
class Example:
    family: str = "qwen3_moe"
    config: dict = field(default_factory=dict)
    within: str | None = None
    """The multimodal family whose language model this is."""
    recipe: str = "nvfp4-rl"
    also_quantized: str | None = None
    bitwise: bool = False
    backend: str = "auto"
    parallel: dict = field(default_factory=dict)
    engine: str = "sglang"
    gpus: int = 1
    flags: str = ""
    trainable: bool = True
    """`train` refuses some models whatever the rest is."""


def bitwise(**changes):
    return Example(bitwise=True, **changes)


def cached(**changes):
    return Example(**{"recipe": "nvfp4-rl-kv8", "bitwise": True} | changes)


def with_flags(engine, *lines):
    return {f"{engine} {line.split()[0]}": Example(engine=engine, flags=line) for line in lines}


EXAMPLES = {
    "other experts": Example("gpt_oss", trainable=False),
    "uneven experts": Example(config={"num_experts": 5}, gpus=2),
    "split inputs": Example(also_quantized="attention.proj", gpus=2),
    "folded linear": Example("deepseek_v3", recipe="mxfp8", also_quantized="attention.qkv"),
    "cut block": Example(config={"head_dim": 8}, recipe="mxfp8", also_quantized="attention.proj", gpus=2),
    "attention groups": Example("mixtral", gpus=2, flags="--attn-dp-size 2"),
    **with_flags(
        "sglang",
        "--pp-size 2",
        "--moe-a2a-backend deepep",
        "--moe-runner-backend flashinfer_trtllm",
        "--moe-dp-size 2 --attn-cp-size 2",
        "--enable-eplb",
        "--ep-num-redundant-experts 4",
        "--init-expert-location places.json",
        "--enable-paged-experts",
        "--kt-weight-path weights",
        "--cpu-offload-gb 8",
        "--offload-group-size 2",
        "--enable-lora --max-lora-rank 8 --lora-target-modules all",
        "--lora-paths adapter",
    ),
    **with_flags(
        "vllm",
        "--pipeline-parallel-size 2",
        "--data-parallel-size 2",
        "--enable-eplb",
        "--expert-placement-strategy round_robin",
        "--enable-lora",
        '--speculative-config {"method":"ngram","num_speculative_tokens":2}',
    ),
    "bitwise family": bitwise(family="deepseek_v32"),
    "bitwise rotary": bitwise(config={"rope_scaling": LLAMA}),
    "bitwise setting": bitwise(config={"use_sliding_window": True}, trainable=False),
    "bitwise batch scales": bitwise(recipe="nvfp4-rl-no-per-token"),
    "bitwise te": bitwise(backend="te"),
    "bitwise vllm": bitwise(family="qwen2_moe", engine="vllm"),
    "bitwise vllm --decode-context-parallel-size": bitwise(engine="vllm", flags="-dcp 2"),
    "bitwise vllm --prefill-context-parallel-size": bitwise(engine="vllm", flags="-pcp 2"),
    **{
        f"bitwise sglang {line.split()[0]}": bitwise(flags=line)
        for line in (
            *(f"--{name}-size 2" for name in ("attn-cp", "dcp", "dwdp", "dense-dwdp", "shared-experts-dwdp")),
            *("--lm-head-vp-size 2", "--enable-attn-tp-input-scattered", "--enable-layernorm-sp"),
        )
    },
    **{
        f"bitwise sglang {line.split()[0]}": bitwise(family="qwen3_next", flags=line)
        for line in ("--mamba-ssm-dtype bfloat16", "--enable-linear-replayssm", "--enable-unified-memory")
    },
    "bitwise sglang --enable-multimodal": bitwise(
        family="qwen3_5_moe_text", within="qwen3_5_moe", flags="--enable-multimodal"
    ),
    "bitwise prefill graphs": bitwise(flags="--cuda-graph-backend-prefill breakable"),
    "bitwise speculative": bitwise(flags="--speculative-algorithm NGRAM"),
    "cache family": cached(family="deepseek_v3"),
    "cache wide heads": cached(config={"head_dim": 256}),
    "cache copied heads": cached(gpus=4),
    "cache vllm": cached(engine="vllm"),
    "cache own attention": cached(bitwise=False),
    **{
        f"cache sglang {line.split()[0]}": cached(flags=line)
        for line in (
            *("--kv-cache-dtype fp8_e4m3", "--enable-hierarchical-cache", "--enable-unified-memory"),
            *("--enable-page-major-kv-layout", "--enable-kv-cache-sharding", "--disaggregation-mode decode"),
        )
    },
}
# These need a setup without a server, or with another tool's.
WITHOUT_OUR_SERVER = {
    "cache setting": ({"use_sliding_window": True}, None),
    "cache other tool": ({}, "verl"),
}


class Inputs:
    """An example as files, and as each command takes it."""

    def __init__(self, example, folder):
        self.example, self.folder = example, folder
        self.model, self.recipe = folder / "model", example.recipe
        self.model.mkdir()
        config = small_config(example.family, **{"vocab_size": 320} | example.config)
        config = {"model_type": example.within, "text_config": config} if example.within else config
        (self.model / "config.json").write_text(json.dumps(config))
        (self.model / "model.safetensors").touch()
        if example.also_quantized:
            precision = load_recipe(example.recipe).precisions[0].name
            rules = [{"modules": ["routed_experts", example.also_quantized], "precision": precision}]
            self.recipe = str(folder / "recipe.yaml")
            (folder / "recipe.yaml").write_text(json.dumps({"extends": example.recipe, "rules": rules}))
        self.shapes = describe_model(self.model)
        self.plan = plan_model(self.recipe, self.shapes)
        self.variables = {BITWISE_VARIABLE: str(int(example.bitwise))}
        self.words = ["--disable-prefill-cuda-graph"] * (example.engine == "sglang") + example.flags.split()
        flags = flag_values(Launch(source="", words=self.words), example.engine)
        self.engine = Engine(example.engine, example.gpus, flags)
        self.settings = [
            *(f"model={self.model}", f"recipe={self.recipe}", f"bitwise={example.bitwise}"),
            *(f"backend={example.backend}", f"engine.kind={example.engine}", "engine.check=digest"),
            *(f"parallel.{name}={size}" for name, size in example.parallel.items()),
        ]

    def table(self):
        example, known = self.example, {"plan": self.plan, "shapes": self.shapes, "engine": self.engine}
        trainer = Parallelism(**example.parallel)
        setup = Setup(bitwise=example.bitwise, backend=example.backend, trainer=trainer, **known)
        return [str(refusal) for refusal in refusals(setup)]

    def emit(self):
        options = {"engine_gpus": self.example.gpus, "plugin": True, "bitwise": self.example.bitwise}
        emit(self.example.engine, Request(plan=self.plan, shapes=self.shapes, **options))

    def audit(self):
        example, sizes = self.example, {"expert_tensor": 1} | self.example.parallel
        trainer = ["--nvfp4-recipe", self.recipe, "--nvfp4-backend", example.backend]
        for name, size in sizes.items():
            trainer += [f"--{'tensor-model' if name == 'tensor' else name}-parallel-size={size}"]
        engine = [example.engine, "serve", "--quantization=megatron_nvfp4", f"--tp={example.gpus}"]
        report = audit(
            self.shapes,
            recipe=self.plan.recipe,
            trainer=Launch(source="trainer", env=self.variables, words=trainer),
            rollout=Launch(source="engine", env=self.variables, words=engine + self.words),
        )
        if errors := [finding.message for finding in report.findings if finding.check == "limit"]:
            raise InputError("\n".join(errors))

    def launch(self):
        job = ["job.engine_nodes=1", f"job.engine_gpus={self.example.gpus}", "cluster.gpu=b200"]
        job += [f"job.engine_args={json.dumps(self.example.flags.split())}", "job.ranks_per_node=2"]
        plan_job("tiny", "slurm", overrides=self.settings + job, out=self.folder / "job", ignore_memory=True)

    def train(self):
        check_layout(load_run_config("tiny", self.settings), 2)

    def plugin(self):
        """tests/interop/test_limits.py shows that the real engines read these flags alike."""
        export = write_checkpoint_json(self.folder / "export", self.recipe, self.shapes)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(BITWISE_VARIABLE, self.variables[BITWISE_VARIABLE])
            ServedModel.read(str(export), self.engine)

    def commands(self):
        """Those that have an input for everything that the example sets."""
        example = self.example
        engine_only = example.backend == "auto" and not example.parallel
        trains = example.trainable and example.engine == "sglang"
        can_be_told = {
            self.emit: engine_only and not example.flags,
            self.audit: True,
            self.launch: trains,
            self.train: trains and example.gpus == 1 and not example.flags,
            self.plugin: engine_only,
        }
        return [command for command, can in can_be_told.items() if can]


def test_every_row_has_one_example():
    assert len(LIMITS) == len(PLUGIN_LIMITS) + len(BITWISE_LIMITS) + len(CACHE_LIMITS)
    assert sorted([*EXAMPLES, *WITHOUT_OUR_SERVER]) == sorted(LIMITS)


@pytest.mark.parametrize("name", WITHOUT_OUR_SERVER)
def test_a_row_without_our_server(name, tmp_path):
    config, tool = WITHOUT_OUR_SERVER[name]
    inputs = Inputs(cached(config=config), tmp_path)
    (answer,) = refusals(Setup(plan=inputs.plan, shapes=inputs.shapes, other_tool=tool))
    assert answer.cause.startswith(LIMITS[name].cause.partition("{}")[0])
    with pytest.raises(InputError) as refusal:
        emit(tool or "megatron", Request(plan=inputs.plan, shapes=inputs.shapes, plugin=True))
    assert str(answer) in str(refusal.value)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_row_gives_one_answer_everywhere(name, tmp_path):
    inputs = Inputs(EXAMPLES[name], tmp_path)
    (answer,) = inputs.table()
    assert all(part in answer for part in LIMITS[name].cause.split("{}"))
    assert len(inputs.commands()) > 1
    for command in inputs.commands():
        with pytest.raises(InputError) as refusal:
            command()
        assert answer in str(refusal.value), command.__name__


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_every_command_accepts_what_no_row_refuses(engine, tmp_path):
    inputs = Inputs(Example(engine=engine, bitwise=engine == "sglang"), tmp_path)
    assert not inputs.table() and len(inputs.commands()) == (5 if engine == "sglang" else 3)
    for command in inputs.commands():
        command()


@pytest.mark.parametrize(
    "name", [name for name, one in EXAMPLES.items() if name.startswith("bitwise") and not one.flags]
)
def test_emit_leaves_bitwise_mode_off_where_the_server_would_refuse_it(name, tmp_path):
    inputs = Inputs(replace(EXAMPLES[name], backend="auto", parallel={}), tmp_path)
    request = Request(plan=inputs.plan, shapes=inputs.shapes, plugin=True, bitwise=None)
    settings = emit(inputs.example.engine, replace(request, engine_gpus=inputs.example.gpus))
    assert (BITWISE_VARIABLE in settings.env) == (not inputs.table())


@pytest.mark.parametrize(
    ("engine", "flags", "refused"),
    [
        ("sglang", "--pipeline-parallel-size=2", True),
        ("sglang", "--cpu-offl 8", True),
        ("sglang", "--cpu-offload-gb 8 --cpu-offload-gb 0", False),
        ("sglang", "--moe-a2a-backend none --offload-group-size -1 --pp-size 1", False),
        ("vllm", "-pp 2", True),
        ("vllm", "--enable_lora", True),
        ("vllm", "--enable-lora --no-enable-lora", False),
        ("vllm", "--speculative-config.method ngram", True),
    ],
)
def test_a_flag_in_another_spelling(engine, flags, refused, tmp_path):
    assert bool(Inputs(Example(engine=engine, flags=flags), tmp_path).table()) == refused


@pytest.mark.parametrize(
    ("changes", "refused"),
    [
        ({"also_quantized": "attention.proj"}, False),
        ({"also_quantized": "attention.proj", "recipe": "mxfp8", "config": {"head_dim": 8}}, False),
        ({"also_quantized": "shared_experts.fc2", "family": "qwen2_moe"}, True),
    ],
)
def test_data_parallel_attention_keeps_only_attention_whole(changes, refused, tmp_path):
    assert bool(Inputs(Example(gpus=2, flags="--attn-dp-size 2", **changes), tmp_path).table()) == refused


@pytest.mark.parametrize(
    ("engine", "example", "words", "severity"),
    [
        ("sglang", bitwise(family="qwen3_5_moe_text", within="qwen3_5_moe"), "--disable-multimodal", "error"),
        (
            "sglang",
            bitwise(family="qwen3_next", config={"mamba_ssm_dtype": "bfloat16"}),
            "--mamba-ssm-dtype float32",
            "error",
        ),
        ("sglang", bitwise(), "--disable-prefill-cuda-graph", "error"),
        ("vllm", bitwise(), "--attention-backend TRITON_ATTN", "warning"),
        ("vllm", bitwise(), "-cc.mode=0", "warning"),
        ("vllm", bitwise(), "-cc.cudagraph_mode=FULL_DECODE_ONLY", "warning"),
    ],
)
def test_audit_misses_each_flag_that_bitwise_mode_needs(engine, example, words, severity, tmp_path):
    shapes = Inputs(example, tmp_path).shapes
    settings = emitted(engine, shapes=shapes, plugin=True, bitwise=True)
    assert not run_audit(tmp_path, rollout=settings, shapes=shapes).findings
    lacking = replace(settings, args=[word for word in settings.args if word not in words.split()])
    (message,) = found(run_audit(tmp_path, rollout=lacking, shapes=shapes), severity).values()
    assert words.split()[0] in message
