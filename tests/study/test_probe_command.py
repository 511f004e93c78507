import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from benchmarks import cache_quality
from megatron_nvfp4.cli import main
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.planning import footprint
from megatron_nvfp4.sampler.skeleton import transformers_config
from megatron_nvfp4.study.probe import text as text_module
from megatron_nvfp4.study.probe.request import ProbeWarning, read_request
from megatron_nvfp4.study.probe.suggestion import Suggestion
from megatron_nvfp4.study.probe.text import read_sample
from megatron_nvfp4.study.probe.windows import cut_windows
from megatron_nvfp4.sync import export_checkpoint
from megatron_nvfp4.targets.checkpoint import checkpoint_metadata
from tests.models.configs import deep_config, small_config
from tests.support.models import save_hugging_face_model

pytestmark = [
    pytest.mark.filterwarnings("ignore::megatron_nvfp4.study.probe.request.ProbeWarning"),
    pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning"),
]

TEXT = "The quick brown fox jumps over the lazy dog.\nPack my box with five dozen jugs."
SHORT = "--text text.txt --windows 3 --window-tokens 16"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_hugging_face_model(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT)
    Path("config.json").write_text(json.dumps(deep_config(vocab_size=256, num_hidden_layers=10)))


@pytest.fixture
def command(capsys):
    def run(line):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["probe", *line.split()])
        return stop.value.code, *capsys.readouterr()

    return run


def test_the_cost_of_a_quantized_cache(command, model):
    line = f"--model {model} --recipe nvfp4-rl nvfp4-rl-kv8 nvfp4-rl-kv4 {SHORT}"
    plain, eight, four = json.loads(command(f"{line} --json")[1])["recipes"].values()
    assert 0 == plain["kv_cache_kl"] < eight["kv_cache_kl"] < four["kv_cache_kl"] < four["kl"] != plain["kl"]
    assert plain["kv_cache_bytes"] > eight["kv_cache_bytes"] > four["kv_cache_bytes"]
    assert plain["layers"][-1]["kl"] == 0 < eight["layers"][-1]["kl"]
    assert "KL of the cache alone" in command(line)[1]


def test_the_benchmark_of_the_cache_gives_the_probes_kl(command, model, monkeypatch):
    monkeypatch.setattr(cache_quality, "RUN", 7)
    report = json.loads(command(f"--model {model} --recipe nvfp4-rl-kv4 {SHORT} --json")[1])
    sizes = {name: report[name] for name in ("windows", "window_tokens")}
    request = read_request(str(model), ["nvfp4-rl-kv4"], Path(report["text"]), **sizes)
    [shares] = cache_quality.kl_of_runs(request).values()
    assert len(shares) > 2 and shares.sum() == pytest.approx(report["recipes"]["nvfp4-rl-kv4"]["kl"], 1e-4)


def test_json_plot_and_a_suggestion_that_exports(command, model):
    code, out, _ = command(
        f"--model {model} --recipe nvfp4-rl bf16 {SHORT} --json --plot p.png --suggest s.yaml"
    )
    report = json.loads(out)
    assert code == 0 and report["version"] == 1 and list(report["recipes"]) == ["nvfp4-rl", "bf16"]
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")

    worst = max(report["suggestion"]["blocks"], key=lambda block: block["kl"])["layer"]
    plan = export_checkpoint(model, "exported", "s.yaml")
    assert [layer for layer in range(4) if not plan.precision(layer, "routed_experts.fc1").quantized] == [
        worst
    ]
    assert footprint(plan, describe_model(model)).packed_bytes == report["recipes"]["nvfp4-rl"]["bytes"]


@pytest.mark.parametrize(("option", "windows"), [("", 4), ("--suggest s.yaml", 16)])
def test_a_suggestion_reads_more_windows(command, model, option, windows):
    _, out, _ = command(
        f"--model {model} --recipe nvfp4-rl --text text.txt --window-tokens 4 --json {option}"
    )
    assert json.loads(out)["windows"] == windows


def test_tables_of_a_bare_config_say_that_its_weights_are_random(command):
    Path("config.json").write_text(json.dumps(deep_config(vocab_size=256, num_hidden_layers=2)))
    with pytest.warns(ProbeWarning, match="random"):
        code, out, _ = command(f"--model config.json --recipe mxfp8 {SHORT} --layers --suggest s.yaml")
    starts = [line.split()[0] for line in out.splitlines() if line]
    assert code == 0 and starts[1:] == ["Recipe", "mxfp8", "Quantized", "Layer", "0", "s.yaml", "Probe"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model .", "has no weights"),
        ("--model saved", "is a training checkpoint"),
        ("--model large.json", "has no weights"),
        ("--model gpt_oss.json", "cannot run gpt_oss"),
        ("--model packed.json", "already quantized"),
        ("--model gelu.json", "SwiGLU experts only"),
        ("--model greedy.json", "choose 5 of 4 experts"),
        ("--model rope.json", "transformers refuses"),
        ("--model sliding.json --window-tokens 9", "attends to 8 tokens"),
        ("--model narrow.json", "the model has only 96"),
        ("--text absent.txt", "Cannot read"),
        ("--text blank.txt", "is empty"),
        ("--text one.txt", "too short"),
        ("--text zeros.txt", "binary data"),
        ("--text bad.jsonl", "bad.jsonl:2: this line is not valid JSON"),
        ("--text other.jsonl", "other.jsonl:1: this line holds no text"),
        ("--budget 2", "is for --suggest"),
        ("--suggest kept.yaml", "already exists"),
        ("--suggest --json", "ending in .yaml"),
        ("--plot absent/p.png", "no folder"),
        ("--suggest s.yaml --recipe mxfp8", "there are 2"),
        ("--suggest s.yaml --budget lots", "Give a number of layers"),
        ("--suggest s.yaml --budget 1KiB", "nothing to choose"),
        ("--suggest s.yaml --budget 100%", "nothing to choose"),
    ],
)
def test_bad_input(command, arguments, message):
    configs = {
        "large": small_config("mixtral", vocab_size=10**6),
        "gpt_oss": small_config("gpt_oss"),
        "packed": deep_config(quantization_config={"quant_method": "modelopt"}),
        "gelu": small_config("mixtral", hidden_act="gelu"),
        "greedy": small_config("mixtral", num_experts_per_tok=5),
        "rope": deep_config(rope_scaling={"rope_type": "unheard of"}),
        "sliding": small_config("mixtral", sliding_window=8),
        "narrow": small_config("mixtral"),
    }
    files = {"blank.txt": " \n", "one.txt": "a", "zeros.txt": "a\0b", "kept.yaml": ""}
    Path("saved").mkdir()
    files |= {"saved/metadata.json": "{}", "bad.jsonl": '{"text": "a"}\n{', "other.jsonl": '{"body": "a"}'}
    for name, content in (files | {f"{name}.json": json.dumps(c) for name, c in configs.items()}).items():
        Path(name).write_text(content)
    code, out, errors = command(f"--model config.json --recipe nvfp4-rl --text text.txt {arguments}")
    assert (code, out) == (2, "") and message in errors


def test_damaged_weights_and_a_missing_tokenizer_are_refused(command):
    save_hugging_face_model("wide", "qwen3_moe", vocab_size=2000, num_hidden_layers=1)
    assert "has no tokenizer" in command(f"--model wide --recipe bf16 {SHORT}")[2]
    save_hugging_face_model("damaged", "qwen3_moe", num_hidden_layers=1)
    tensors = load_file("damaged/model.safetensors")
    tensors["model.layers.0.mlp.gate.weight"][0, 0] = torch.nan
    save_file(tensors, "damaged/model.safetensors")
    code, _, errors = command(f"--model damaged --recipe bf16 {SHORT}")
    assert code == 2 and "gate.weight holds NaN" in errors


def test_a_huge_text_is_refused(monkeypatch):
    monkeypatch.setattr(text_module, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="Give its first lines"):
        read_sample(Path("text.txt"))


def test_spellings_of_a_text():
    Path("wide.txt").write_bytes(f"{TEXT}\n".replace("\n", "\r\n").encode("utf-16"))
    assert read_sample(Path("wide.txt")) == TEXT
    records = [{"text": "a"}, {"prompt": "b"}, {"messages": [{"content": "c"}, {"content": "d"}]}]
    Path("some.JSONL").write_text("\n\n".join(map(json.dumps, records)))
    assert read_sample(Path("some.JSONL")) == "a\n\nb\n\nc\n\nd"


def test_recipes_of_one_name_stay_apart_and_a_repeated_one_counts_once():
    Path("nvfp4-rl.yaml").write_text("extends: mxfp8")
    plans = read_request("config.json", ["nvfp4-rl", "nvfp4-rl.yaml", "BF16", "bf16"], Path("text.txt")).plans
    formats = {name: plan.precision(0, "routed_experts.fc1").format for name, plan in plans.items()}
    assert formats == {"nvfp4-rl": "nvfp4", "nvfp4-rl.yaml": "mxfp8", "bf16": "bf16"} and len(plans) == 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a b b a " * 5000, [[0, 1, 2, 2], [0, 1, 1, 2]]),
        (f"a{' ' * 5000}b " * 4, [[0, 1, 2, 1], [0, 2, 1, 2]]),
        ("a b b a a", [[0, 1, 2, 2]]),
        ("b", [[0, 2]]),
    ],
    ids=["long", "sparse", "short", "one token"],
)
def test_windows_follow_each_other_and_open_as_the_tokenizer_says(text, expected):
    words = Tokenizer(models.WordLevel({"<s>": 0, "a": 1, "b": 2}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>").save_pretrained("tokenizer")
    Path("text.txt").write_text(text)
    request = read_request("config.json", ["bf16"], Path("text.txt"), windows=2, window_tokens=4)
    assert cut_windows(request, Path("tokenizer"), transformers_config(request.shapes)).tolist() == expected


def suggested(recipe, budget=None):
    """The BF16 modules of each layer, where layer 4 matters most, then 5, 3 and 6."""
    request, path = read_request("config.json", [recipe], Path("text.txt")), Path("out/s.yaml")
    path.parent.mkdir()
    suggestion = Suggestion(request, budget, path)
    path.write_text(suggestion.choose({c: 1 / abs(c[0] - 4.1) for c in suggestion.candidates})[0])
    plan, (probed,) = plan_model(path, request.shapes), request.plans.values()
    assert checkpoint_metadata(plan, request.shapes) and plan.precisions() == probed.precisions()
    used = {site.module for site, precision in probed.items() if precision.quantized}
    return sorted(
        {site[:2] for site, precision in plan.items() if site.module in used and not precision.quantized}
    )


@pytest.mark.parametrize(
    ("budget", "layers"),
    [(None, [4, 5]), ("3", [3, 4, 5]), ("31 %", [3, 4, 5, 6]), ("96 KiB", [4, 5]), ("0.098mb", [4])],
)
def test_the_budget_goes_to_whole_blocks_that_matter_most(budget, layers):
    assert suggested("nvfp4-rl", budget) == [(i, f"routed_experts.fc{n}") for i in layers for n in (1, 2)]


def test_a_suggestion_weighs_blocks_by_their_bytes_and_finds_its_parent():
    Path("mxfp8").write_text(
        "extends: nvfp4-w4a16\nrules: [{modules: attention.proj, precision: nvfp4, layers: all}]"
    )
    # 8 KiB a projection and 48 a block of experts: after three projections, the experts of 4 still fit.
    experts = [(4, "routed_experts.fc1"), (4, "routed_experts.fc2")]
    assert suggested("./mxfp8", "72KiB") == sorted([*((i, "attention.proj") for i in (3, 4, 5)), *experts])


@pytest.mark.parametrize("target", ["base.yaml", "mine.yaml"])
def test_a_suggestion_never_replaces_what_it_extends(command, target):
    Path("base.yaml").write_text("extends: nvfp4-rl")
    Path("mine.yaml").write_text("extends: base.yaml")
    code, _, err = command(f"--model config.json --recipe mine.yaml {SHORT} --suggest {target} --overwrite")
    assert code == 2 and "cannot replace it" in err


def test_a_suggestion_from_a_pipe_stands_alone():
    reader, writer = os.pipe()
    os.write(writer, b"extends: nvfp4-rl")
    os.close(writer)
    try:
        assert {layer for layer, _ in suggested(f"/dev/fd/{reader}")} == {4, 5}
    finally:
        os.close(reader)


@pytest.mark.slow
def test_granite_agrees_with_transformers_and_ranks_the_recipes(command):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, text = "ibm-granite/granite-3.1-1b-a400m-instruct", Path(__file__).parents[2] / "docs/probe.md"
    line = (
        f"--model {name} --recipe nvfp4-rl nvfp4-w4a16 --text {text} --windows 1 --window-tokens 128 --json"
    )
    report = json.loads(command(line)[1])
    tokens = torch.tensor([AutoTokenizer.from_pretrained(name).encode(text.read_text())[:128]])
    with torch.no_grad():
        loss = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(tokens, labels=tokens).loss
    assert report["bf16_perplexity"] == pytest.approx(float(loss.exp()), rel=0.03)
    w4a4, w4a16 = report["recipes"].values()
    assert 0.2 > w4a4["kl"] > w4a16["kl"] > 0.01 and w4a4["mismatch_kl"] > 5 * w4a16["mismatch_kl"]
