"""What `launch` and `plan` say about memory, and what else a job's nodes could not do."""

import json
import re

import pytest

from megatron_nvfp4 import InputError, register_rule
from megatron_nvfp4.cli import main
from megatron_nvfp4.files.bundled import bundled_folder
from megatron_nvfp4.launch import slurm_executor
from megatron_nvfp4.launch.batch_script import batch_script
from megatron_nvfp4.launch.fitting import _HOST_BYTES_FOR_A_PROCESS
from megatron_nvfp4.launch.server_memory import ServerMemory
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.memory import COMMUNICATOR_BYTES, MemoryModel, ServerLayout
from megatron_nvfp4.rl import register_reward
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.rl.setup.workload import workload_of

QWEN = bundled_folder("configs") / "models" / "qwen3-30b-a3b.json"
ONE_GPU = "job.trainer_nodes=1 job.ranks_per_node=1 parallel.expert=1 optimizer.distributed=false"


@pytest.mark.parametrize(
    "overrides",
    [
        ONE_GPU,
        "job.trainer_nodes=1 parallel.expert=1 optimizer.distributed=false",
        "recompute=false rollout.max_new_tokens=32768",
        "cluster.gpu=h100 engine.kind=builtin job.engine_nodes=0",
    ],
)
def test_what_cannot_fit_is_refused_with_a_layout_that_does(plan, overrides):
    with pytest.raises(InputError, match="--ignore-memory") as refusal:
        plan(*overrides.split())
    needed = plan(*overrides.split(), ignore_memory=True).memory.total
    job = plan(*overrides.split(), *re.findall(r"--set (\S+)", str(refusal.value)))
    assert job.memory.total < job.cluster.memory_gib * 2**30 < 1.1 * needed


def test_a_server_must_hold_the_packed_model(plan):
    small = ("cluster.gpu_memory_gib=24", "job.trainer_nodes=16", "optimizer.updates_per_step=1")
    layout = ("parallel.expert=32", "parallel.tensor=4", "parallel.pipeline=2")
    with pytest.raises(InputError, match=r"(?s)A server needs.*job.engine_gpus=2"):
        plan(*small, *layout)
    plan(*small, *layout, "job.engine_gpus=2")


def test_the_base_copy_of_the_sync_is_counted_once_over_all_ranks(plan):
    layout = ("job.trainer_nodes=4", "parallel.pipeline=1")
    kept, on_host, none = (
        plan(*layout, setting).memory.total
        for setting in ("engine.base=device", "engine.base=host", "engine.delta=false")
    )
    assert on_host == none and (kept - none) * 32 == pytest.approx(24.53 * 2**30, rel=0.001)


def test_a_trainer_s_gpu_has_a_communicator_for_each_gpu_of_the_engines(plan):
    two, four = (plan(f"job.engine_nodes={nodes}", "job.engine_gpus=2").memory for nodes in (2, 4))
    assert four.total - two.total == two.transport == 16 * COMMUNICATOR_BYTES


def test_plan_counts_18_bytes_for_each_parameter_and_divides_them(capsys):
    def memory(*options):
        with pytest.raises(SystemExit):
            main(["plan", "nvfp4-rl", "--model", str(QWEN), "--json", *options])
        return json.loads(capsys.readouterr().out)["memory_per_gpu"]

    alone, spread = memory("--gpus", "1"), memory("--ep", "8", "--gpus", "16")
    assert alone["weights"] + alone["gradients"] + alone["optimizer"] == pytest.approx(
        18 * 30.53e9, rel=0.001
    )
    assert spread["optimizer"] == pytest.approx(alone["optimizer"] / 16)
    assert spread["weights"] == pytest.approx(2 * (1.54e9 + 28.99e9 / 8), rel=0.001)
    long = ("--ep", "8", "--no-recompute", "--tokens", "32768")
    assert memory(*long, "--cp", "4")["working"] < 0.3 * memory(*long)["working"]


def test_without_a_layout_plan_finds_the_fewest_gpus(capsys):
    def memory(*options):
        with pytest.raises(SystemExit):
            main(["plan", "nvfp4-rl", "--model", str(QWEN), "--json", *options])
        return json.loads(capsys.readouterr().out)["memory_per_gpu"]

    found = memory()
    assert found == memory("--gpus", "16", "--ep", str(found["layout"]["expert"]))
    assert found["total"] < 0.92 * 80 * 2**30 < memory("--gpus", "8", "--ep", "8", "--tp", "4")["total"]
    assert (memory("--gpu-memory-gib", "179")["gpus"], memory("--offload")["gpus"]) == (4, 4)


def one_node(plan, *overrides):
    return plan("cluster.gpu=h100", *overrides, base="qwen3-30b-a3b-one-node")


def test_one_node_of_h100s_holds_both_sides_in_turn(plan):
    job = one_node(plan)
    script, server = batch_script(job, slurm_executor(job)), job.roles[1].command
    assert "#SBATCH --nodes=1\n" in script and script.count("--overlap") == 2
    assert script.count('=("${nodes[@]:0:1}")') == 2
    assert {"--enable-memory-saver", "megatron_nvfp4"} <= set(server) and "--servers 8" in " ".join(server)
    share = float(server[server.index("--mem-fraction-static") + 1])
    assert 0.6 < share < 0.9 - job.memory.while_servers_sample / (80 * 2**30)
    assert job.memory.optimizer == 0 and 8 * job.memory.host > 16 * 30.5e9


def test_the_host_memory_of_an_offloaded_run_is_near_what_was_measured():
    """`benchmarks.serving.colocation --layers 5` peaked at 78.9 GiB in the trainer's process, on an H100."""
    shapes = describe_model(json.loads(QWEN.read_text()) | {"num_hidden_layers": 5})
    config = load_run_config("qwen3-30b-a3b-one-node", ["parallel.tensor=1", "parallel.expert=1"])
    memory = MemoryModel(plan_model("nvfp4-rl", shapes), shapes).trainer(workload_of(config, 5, 1))
    assert (memory.host + _HOST_BYTES_FOR_A_PROCESS) / 2**30 == pytest.approx(78.9, rel=0.05)


@pytest.mark.parametrize(
    ("overrides", "cause", "advice"),
    [
        ("optimizer.offload=false", "The trainer needs", "with --set optimizer.offload=true\n"),
        ("cluster.gpu_memory_gib=64", "sleeping engine", "job.engine_gpus=2"),
        ("cluster.host_memory_gib=256", "host memory", "job.trainer_nodes="),
    ],
)
def test_a_colocated_job_that_cannot_fit_gets_advice_that_does(plan, overrides, cause, advice):
    with pytest.raises(InputError, match=cause) as refusal:
        one_node(plan, overrides)
    assert advice in str(refusal.value)
    one_node(plan, overrides, *re.findall(r"--set (\S+)", str(refusal.value)))


def test_the_advice_keeps_to_the_nodes_that_a_job_has(plan):
    given = ("cluster.gpu=h100", "cluster.host_memory_gib=400", "job.trainer_nodes=1", "job.engine_nodes=1")
    with pytest.raises(InputError, match=r"engine\.colocate=true") as refusal:
        plan(*given)
    assert plan(*given, *re.findall(r"--set (\S+)", str(refusal.value))).nodes == 2


def test_a_server_spans_as_many_nodes_as_have_its_gpus(plan):
    trainer, engine = (
        " ".join(role.command) for role in plan("job.engine_gpus=16", "job.engine_nodes=4").roles
    )
    assert "--servers 1 --port 30000 --server-nodes 2" in trainer
    assert "--server-gpus 8" in engine and "--tp-size 16" in engine
    with pytest.raises(InputError, match=r"spans 2 nodes.*job\.engine_nodes \(3\)"):
        plan("job.engine_gpus=16", "job.engine_nodes=3")


def test_a_gpu_of_a_server_holds_its_group_s_attention_and_a_whole_latent():
    shapes = describe_model(QWEN.with_name("deepseek-v3.json"))
    memory = MemoryModel(plan_model("bf16", shapes), shapes)
    together, apart = ServerLayout(16), ServerLayout(16, 16)
    assert memory.engine_cache(together, 1) == memory.engine_cache(apart, 1) == 61 * 2 * (512 + 64)
    by_heads = 61 * (1536 * 128 * 192 + 2 * 512 * 128 * 256 + 128 * 128 * 7168) + 129280 * 7168
    assert memory.engine_weights(apart) - memory.engine_weights(together) == 2 * by_heads * 15 // 16
    memory = MemoryModel(plan_model("bf16", QWEN), describe_model(QWEN))
    assert [memory.engine_cache(ServerLayout(gpus), 1) for gpus in (1, 4, 8)] == [98304, 24576, 24576]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["job.engine_gpus=8"], "--attn-dp-size is 16, which does not divide"),
        (["job.engine_args=--attention-data-parallel-size=3"], "--attn-dp-size is 3, which does not divide"),
        (["job.engine_args=--attn-dp many"], "Give a whole number"),
        (["job.engine_gpus=256", "job.engine_nodes=32", "job.engine_args=[]"], "128 attention heads"),
    ],
)
def test_a_server_whose_attention_does_not_divide_is_refused(plan, overrides, message):
    with pytest.raises(InputError, match=message):
        plan("cluster.gpu=h100", *overrides, base="deepseek-v3")


@pytest.mark.parametrize(
    ("gpus", "groups", "flags", "share"),
    [
        (1, 1, "", 0.835),
        (16, 1, "", 0.805),
        (8, 8, "", 0.592),
        (16, 16, "", 0.353),
        (16, 16, "--max-running-requests 256", 0.808),
        (16, 16, "--mem-fraction-static=0.7", 0.7),
    ],
)
def test_a_server_gets_the_share_that_sglang_computes_on_an_h100(gpus, groups, flags, share):
    server = ServerMemory(flags.split(), ServerLayout(gpus, groups), 81559 / 1024)
    assert round(server.room / (81559 * 2**20), 3) == share


def test_a_server_whose_graphs_leave_no_room_for_its_weights_is_refused(plan):
    with pytest.raises(InputError, match=r"(?s)SGLang would give it 28\.5.*--max-running-requests"):
        plan("cluster.gpu=h100", "job.engine_args=--attn-dp-size 16", base="deepseek-v3")


def test_bitwise_mode_keeps_the_gathered_output_projections(plan):
    kept = ("cluster.gpu=h100", "parallel.tensor=2", "recompute=false")
    on, off = (plan(*kept, f"bitwise={mode}", ignore_memory=True).memory.working for mode in (True, False))
    assert on - off == 48 * 2 * 4096 * 2048


def test_what_only_this_process_knows_is_refused_here(plan, tmp_path):
    register_rule("only-here", lambda site, layout: site.layer == 3)
    register_reward("only-here")(lambda response, label: 0)
    (tmp_path / "mine.yaml").write_text("extends: nvfp4-rl\nrules: [{rule: only-here, precision: bf16}]")
    for kind, override in (("rule", "recipe=mine.yaml"), ("reward", "reward=only-here")):
        with pytest.raises(InputError, match=f"The {kind} 'only-here' is registered only in this process"):
            plan(override)


@pytest.mark.parametrize("name", ["gpus-per-node", "gpus_per_node", "--gpus-per-node"])
def test_a_cluster_can_drop_the_request_for_gpus(plan, name):
    kept, dropped = (plan(cluster={"sbatch": sbatch}) for sbatch in ({}, {name: False}))
    assert "#SBATCH --gpus-per-node=8" in batch_script(kept, slurm_executor(kept))
    assert "#SBATCH --gpus" not in batch_script(dropped, slurm_executor(dropped))
    assert "--nproc-per-node 8" in " ".join(dropped.roles[0].command)
