import json
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_nvfp4 import InputError, load_recipe
from megatron_nvfp4.files.bundled import bundled_folder, shipped_configs
from megatron_nvfp4.files.hub import prompts_file
from megatron_nvfp4.launch import plan_job
from megatron_nvfp4.launch.cluster import load_cluster, minutes_of
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.recipe.loading import recipe_from_yaml
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.engine import lacks_nvlink
from megatron_nvfp4.targets.settings import Request
from tests.models.configs import small_config

SSH = {"ssh": {"host": "login.invalid", "user": "me"}, "jobs_folder": "/shared/jobs"}


@pytest.mark.parametrize("name", shipped_configs("runs"))
def test_every_shipped_run_is_valid(name, tmp_path):
    config = load_run_config(name)
    if not (config.job.config_json or Path(config.model).exists()):
        return  # planning would download its config.json
    job = plan_job(name, "slurm", overrides=["cluster.gpu=h100"] * (name != "qwen3-30b-a3b"))
    (frozen := tmp_path / "frozen.yaml").write_text(job.files[job.folder.settings])
    moved = {"job", "model", "bitwise"}
    assert load_run_config(frozen).bitwise == ("auto" if len(job.roles) == 1 else name != "qwen3-30b-a3b")
    assert load_run_config(frozen).model_dump(exclude=moved) == config.model_dump(exclude=moved)


@pytest.mark.parametrize("name", shipped_configs("clusters"))
def test_every_shipped_cluster_takes_tiny_and_carries_its_model(name):
    job = plan_job("tiny", name)
    model = job.folder.files / "inputs" / "tiny.json"
    assert f"model: {model}" in job.files[job.folder.settings] and json.loads(job.files[model])


def test_the_example_clusters_commented_keys_are_valid(tmp_path):
    keys = ("account", "partition", "ssh", "pass_env", "trainer", "engine", "  ")
    lines = shipped_configs("clusters")["slurm"].read_text().splitlines()
    text = "\n".join(line[2:] if line[:2] == "# " and line[2:].startswith(keys) else line for line in lines)
    (tmp_path / "all.yaml").write_text(text)
    cluster = load_cluster(tmp_path / "all.yaml")
    assert cluster.ssh and cluster.trainer.container and cluster.engine.sglang_python


@pytest.mark.parametrize("recipe", ["nvfp4-rl", "nvfp4-w4a16", "mxfp8", "bf16"])
def test_the_engine_gets_exactly_what_emit_says(plan, recipe):
    trainer, engine = plan("job.engine_gpus=4", recipe=recipe).roles
    shapes = describe_model(bundled_folder("configs") / "models" / "qwen3-30b-a3b.json")
    wanted = emit("sglang", Request(plan=plan_model(recipe, shapes), shapes=shapes, engine_gpus=4))
    assert engine.env == wanted.env and engine.command[-len(wanted.args) :] == wanted.args
    assert trainer.env == {"MEGATRON_NVFP4_RECIPE": recipe, "NCCL_CUMEM_ENABLE": "0"}
    assert "--servers 2" in " ".join(engine.command)


def test_replayed_routing_needs_the_engine_to_record_it(plan):
    assert plan("rollout.replay_routing=true").roles[1].command[-1] == "--enable-return-routed-experts"


@pytest.mark.parametrize(
    ("settings", "through_plugin"),
    [
        ("cluster.gpu=H100", True),
        ("cluster.gpu=H100 recipe=nvfp4-w4a16", True),
        ("cluster.gpu=b200", False),
        ("cluster.gpu=b200 job.engine_plugin=true", True),
    ],
)
def test_the_plugin_serves_where_the_gpu_has_no_fp4_cores(plan, settings, through_plugin):
    job = plan(*settings.split(), base="qwen3-30b-a3b-h100")
    assert ("--quantization megatron_nvfp4" in " ".join(job.roles[1].command)) == through_plugin
    assert job.recipe == ("nvfp4-w4a16" if "recipe" in settings else "nvfp4-rl")
    assert [role.env["NCCL_CUMEM_ENABLE"] for role in job.roles] == ["0", "0"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("cluster.gpu=h100", None),
        ("cluster.gpu=h100 job.engine_gpus=4 parallel.context=2", None),
        ("cluster.gpu=h100 recipe=bf16", None),
        ("cluster.gpu=b200 backend=triton", None),
        ("cluster.gpu=b200", "te back end"),
        ("cluster.gpu=h100 recipe=bf16 job.engine_plugin=false", "job.engine_plugin"),
        ("cluster.gpu=h100 recipe=nvfp4-rl-no-per-token", "per-tensor"),
        ('cluster.gpu=h100 job.engine_args=["--speculative-algorithm","NGRAM"]', "speculative"),
    ],
)
def test_bitwise_mode_is_on_for_both_roles_wherever_it_is_covered(plan, settings, reason):
    job = plan(*settings.split(), base="qwen3-30b-a3b-h100", ignore_memory=True)
    assert f"bitwise: {str(not reason).lower()}\n" in job.files[job.folder.settings]
    assert job.roles[1].env.get("MEGATRON_NVFP4_BITWISE") == (None if reason else "1")
    assert [reason in line for line in job.warnings if "Bitwise mode is off" in line] == [True] * bool(reason)


@pytest.mark.parametrize("gpu", ["gb200", "gb300"])
def test_nvlink_between_nodes_stays_on(plan, gpu):
    assert [role.env["NCCL_CUMEM_ENABLE"] for role in plan(f"cluster.gpu={gpu}").roles] == ["1", "1"]
    names, values = (f"NVIDIA {gpu.upper()}", "NVIDIA B200"), ({"NCCL_CUMEM_ENABLE": on} for on in "01")
    assert [lacks_nvlink(name, env) for env in values for name in names] == [True, False, False, False]


def test_hopper_also_samples_without_an_engine(plan):
    assert (
        len(plan("cluster.gpu=h100", "engine.kind=builtin", "job.engine_nodes=0", ignore_memory=True).roles)
        == 1
    )


def test_a_recipe_file_travels_resolved(plan, tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: nvfp4-rl\nrules: [{layers: 0, precision: bf16}]")
    job = plan(recipe="mine.yaml", cluster=SSH)
    path = job.folder.files / "resolved_recipe.yaml"
    assert str(path).startswith("/shared/jobs/mine-") and str(path) in job.roles[0].command
    assert recipe_from_yaml(job.files[path], "copy") == load_recipe("mine.yaml")


def test_a_config_json_is_not_inherited_with_another_model():
    def config_json(*overrides):
        return load_run_config("qwen3-30b-a3b", overrides).job.config_json

    assert config_json("model=Qwen/Qwen3-30B-A3B") == config_json() != config_json("model=other/model")
    assert config_json("job.config_json=other.json", "model=other/model") == "other.json"


def test_cluster_values_arrive_as_written(plan):
    job = plan("cluster.account=0123", "job.engine_env.RELEASE=007", "cluster.sbatch.exclusive=false")
    assert (job.cluster.account, job.roles[1].env["RELEASE"]) == ("0123", "007")
    assert job.cluster.sbatch == {"mem": "0"}


def test_what_no_shell_will_expand_gets_a_warning(plan):
    trainer = {"python": "~/venv/bin/python", "env": {"PATH": "/opt/bin:$PATH", "PRICE": "$5"}}
    job = plan("bitwise=false", cluster={"trainer": trainer, "jobs_folder": "${SCRATCH}/jobs"})
    assert [warning.split("'")[-2] for warning in job.warnings] == ["${SCRATCH}", "~", "$PATH"]


def test_a_run_that_saves_nothing_is_not_requeued(plan):
    assert plan().cluster.max_requeues and not plan("checkpoints.save=false").cluster.max_requeues


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel.expert=32", "does not divide the 16 rank.*job.trainer_nodes"),
        ("parallel.tensor=8", "4 key-value heads cannot be split 8 ways"),
        ("job.trainer_nodes=3", "256 samples do not divide"),
        ("job.ranks_per_node=16", "A node has 8 GPUs"),
        ("job.engine_gpus=16 job.engine_nodes=1", "A server spans 2 nodes"),
        ("job.engine_gpus=4 cluster.gpus_per_node=6 job.ranks_per_node=4", "does not divide the 6 GPUs"),
        ("job.engine_nodes=0", "set either job.engine_nodes"),
        ("engine.kind=builtin", "built-in sampler would run"),
        ("engine.transport=tensors", "Use broadcast"),
        ("model_overrides.num_hidden_layers=4", "no model_overrides"),
        ("cluster.scheduler=local", "a local cluster is one machine"),
        ("cluster.gpu=h100 job.engine_plugin=false", "Marlin.*cannot take live updates"),
        ("job.engine_args=[--moe-runner-backend=marlin]", "Marlin.*cannot take live updates"),
        ("job.engine_env.NCCL_CUMEM_ENABLE=1", "0 for the trainer and 1 for the engines"),
        ("cluster.gpu=h100 backend=te", "te back end needs Blackwell"),
        ("backend=te recipe=nvfp4-w4a16", "quantizes weights only"),
        ("cluster.gpu=b2000", "Did you mean 'b200'"),
        ("cluster.gpu=null", "go together"),
        ("cluster.time=10", "leaves no time to train"),
        ("cluster.time=4h", "no time limit"),
        ("cluster.partiton=x", "Did you mean 'partition'"),
        ("cluster.sbatch.nodes=3", "launch sets"),
        ('cluster.account="a\\ntouch"', "one line"),
        ("prompts=missing.jsonl", "prompts: there is no"),
        ("prompts=run.yaml", "'prompt' is missing"),
        ("prompts=hf://nothing", "hf://datasets/OWNER"),
        ("evaluation.prompts=run.yaml", "'prompt' is missing"),
        ("rollout.max_new_tokens=40960", "40,960 positions"),
        ("cluster.gpu_memory_gib=40", "The trainer needs about"),
        ("reward=maths", "Did you mean 'math'"),
        ("job.script=missing.py", "job.script: there is no"),
        ("job.engine_checkpoint=missing/export", "job.engine_checkpoint: there is no"),
        ('job.engine_args="--a\\u00a0b"', "no-break space"),
        ("job.script_args=[a]", "job.script is not"),
        ("job.engine_env.FLASHINFER_NVFP4_4OVER6=0", "the recipe needs 1"),
        ("job.trainer_env.NVTE_USE_FAST_MATH=1", "fail the audit"),
        ("job.engine_args=[--moe-runner-backend,flashinfer_cutlass]", "fail the audit"),
        ('job.engine_args=["--watchdog-timeout\\x209"]', "as one item"),
        ("cluster.sbatch.mail-type=[END,FAIL]", "such as END,FAIL"),
        ("job.engine_args=[--tp=2]", "holds --tp,"),
        ("job.engine_args=[--admin-api-key,hunter2]", "holds a key"),
        ("job.engine_args=[--hicache-storage-backend,file]", "keeps the keys and values of prefixes"),
        ("engine.kind=vllm", "starts only SGLang servers"),
        ("cluster.trainer.env.HF_TOKEN=hunter2", "looks like a secret"),
        ("job.trainer_env.a;b=1", "only letters"),
        ("job.trainer_env.version=3.10", "in quotes"),
    ],
)
def test_refusals(plan, overrides, message):
    with pytest.raises(InputError, match=message) as refusal:
        plan(*overrides.split())
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [("cluster.jobs_folder=runs", "absolute path"), ("model=/shared/model", "name that in job.config_json")],
)
def test_refusals_over_ssh(plan, override, message):
    with pytest.raises(InputError, match=message):
        plan(override, cluster=SSH)


def test_engines_need_weights(plan):
    with pytest.raises(InputError, match="needs its weights"):
        plan("engine.kind=sglang", "job.engine_nodes=1", base="tiny")


def test_slurms_spellings_of_time():
    times = ["90", "90:30", "1:30:00", "1-2", "1-2:03", "1-0:00:30"]
    assert [minutes_of(time) for time in times] == [90, 90.5, 90, 1560, 1563, 1440.5]


def test_prompts_from_the_hubs_cache(tmp_path, monkeypatch):
    data_set = tmp_path / "datasets--owner--name"
    for name, text in {"refs/main": "0" * 40, f"snapshots/{'0' * 40}/a/b.jsonl": "found"}.items():
        (data_set / name).parent.mkdir(parents=True)
        (data_set / name).write_text(text)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert prompts_file("hf://datasets/owner/name/a/b.jsonl").read_text() == "found"
    with pytest.raises(InputError, match="Cannot download"):
        prompts_file("hf://datasets/owner/name/other.jsonl")


@pytest.mark.long
def test_a_dry_run_imports_no_torch_though_it_is_installed():
    code = (
        "import sys; from megatron_nvfp4.cli.launch import launch; launch('qwen3-30b-a3b', 'slurm', "
        "dry_run=True); assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("family", "changes", "script", "message"),
    [
        ("nemotron_h", {}, False, "`train` cannot run nemotron_h"),
        ("qwen3_moe", {"rope_scaling": {"type": "dynamic", "factor": 2}}, False, "changes with the length"),
        ("deepseek_v3", {}, True, "q_a_proj and .*kv_a_proj_with_mqa one outer scale"),
        ("qwen3_moe", {"model_type": "mine"}, True, r"where Megatron keeps model\.layers\.0\.extra"),
    ],
)
def test_a_model_that_the_job_cannot_train_or_sync(
    plan, tmp_path, monkeypatch, family, changes, script, message
):
    (families := tmp_path / "families").mkdir()
    (families / "mine.yaml").write_text("extends: qwen3_moe\nblocks: {norms: {tensors: {extra: [1]}}}")
    monkeypatch.setenv("MEGATRON_NVFP4_FAMILIES", str(families))
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text(json.dumps(small_config(family, **changes)))
    for name in ("model.safetensors", "script.py"):
        (model / name).touch()
    (recipe := tmp_path / "all.yaml").write_text(
        "extends: nvfp4-rl\nrules: [{layers: 0-5, precision: nvfp4}]"
    )
    with pytest.raises(InputError, match=message):
        plan(f"model={model}", f"recipe={recipe}", *[f"job.script={model / 'script.py'}"] * script)
