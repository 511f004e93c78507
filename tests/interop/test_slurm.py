"""`launch` on a real Slurm."""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import pytest

from megatron_nvfp4.files.bundled import bundled_folder
from megatron_nvfp4.sync import export_checkpoint
from tests.interop import sglang_server
from tests.interop.environments import HERE, ROOT
from tests.interop.slurm_cluster import SlurmCluster, until
from tests.interop.test_bitwise import DEEPSEEK
from tests.launch import awkward
from tests.support.entry_points import offer
from tests.support.models import save_hugging_face_model

pytestmark = [
    pytest.mark.interop,
    pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning"),
]

COMMAND = (sys.executable, "-m", "megatron_nvfp4")
SHORT = {
    "extends": "tiny",
    "sorting": {"warmup_steps": 0},
    "rollout": {"prompts_per_step": 2, "samples_per_prompt": 4},
    "engine": {"start_timeout_seconds": 1800},
}
HELD = {"steps": 6, "reward": "held", "scoring": {"workers": 0}}
WITNESS_ENGINE = {"engine": {"sglang_module": "slurm_witness", "env": {"PYTHONPATH": str(HERE)}}}


@pytest.fixture(scope="module")
def cluster():
    # Not under pytest's folder, whose long name would not fit in a socket's address.
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, SlurmCluster(folder) as started:
        yield started


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.output("scancel", "--user=root")
    until(lambda: not cluster.output("squeue", "--noheader"))


@pytest.fixture
def held_reward(slurm, tmp_path, monkeypatch):
    offer(tmp_path / "site", "megatron_nvfp4.rewards", "held", "tests.interop.slurm_reward:held")
    monkeypatch.setitem(slurm.env, "PYTHONPATH", f"{ROOT}:{tmp_path / 'site'}")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights") / "model"
    return save_hugging_face_model(folder, "qwen3_moe", vocab_size=259)


@pytest.fixture(scope="module")
def served(weights):
    """The settings of a run with one engine node, whose checkpoint exists."""
    export_checkpoint(weights, export := weights.with_name("export"), "nvfp4-rl")
    job = {"engine_nodes": 1, "engine_checkpoint": str(export), "doctor": False}
    return {"model": str(weights), "engine": {"kind": "sglang"}, "job": job}


@dataclass
class Launched:
    slurm: SlurmCluster
    folder: Path
    process: Popen

    @property
    def id(self):
        return json.loads(self.when("job/job.json"))["id"]

    def when(self, name):
        """The file's text, once it has some."""
        path = self.folder / name
        until(lambda: (path.exists() and path.read_text()) or self.process.poll() is not None)
        assert path.exists(), self.process.stdout.read()
        return path.read_text()

    def ask(self, action):
        return self.slurm.output(*COMMAND, "job", action, self.folder)

    def result(self):
        output = self.process.communicate(timeout=1800)[0]
        print(output)
        return self.process.returncode, output

    def metrics(self):
        return [json.loads(line) for line in self.when("train/metrics.jsonl").splitlines()]

    def log(self, role, attempt=0):
        return (self.folder / "logs" / f"{role}-{self.id}-{attempt}.log").read_text()


def launch(slurm, folder, run, cluster=None, *options):
    run_file, cluster_file = folder.with_name("run.yaml"), folder.with_name("cluster.yaml")
    run_file.write_text(json.dumps(SHORT | run))
    cluster_file.write_text(json.dumps({"version": 1, **(cluster or {})}))
    words = ["launch", run_file, "--cluster", cluster_file, "--out", folder, "--wait", *options]
    return Launched(slurm, folder, slurm.start(*COMMAND, *words))


def alive(slurm, pid):
    return slurm.output("ps", "-o", "stat=", "-p", pid)[:1] not in ("", "Z")


def test_the_cluster_listens_on_loopback_only(slurm):
    addresses = [line.split()[3] for line in slurm.output("ss", "-Hltn").splitlines()]
    assert len(addresses) == 4 and all(address.startswith("127.0.0.1:") for address in addresses)


def test_two_nodes_train_experts_in_parallel_and_resume_after_the_time_limit(slurm, tmp_path, held_reward):
    run = HELD | {"parallel": {"expert": 2}, "job": {"trainer_nodes": 2, "doctor": False}}
    job = launch(slurm, tmp_path / "out", run, {"time": "60", "stop_seconds": 1800})
    job.when("held")
    # What Slurm sends `stop_seconds` before the limit. Its own clock only looks twice a minute.
    slurm.output("scancel", "--batch", "--signal=USR1", job.id)
    code, output = job.result()
    assert code == 0 and output.endswith(f"Job {job.id} is COMPLETED.\n")
    assert "Stopped by a signal after step 1 of 6" in job.log("trainer")
    assert "Resuming after step 1." in job.log("trainer", 1)
    assert [line["step"] for line in job.metrics()] == list(range(1, 7))
    assert all(line["logprob_gap"] < 0.1 for line in job.metrics())
    assert not (job.folder / "train" / "metrics.superseded.jsonl").exists()
    assert f"trainer-{job.id}-1.log" in job.ask("logs")


def test_the_time_limit_requeues_no_more_than_allowed(slurm, tmp_path, served):
    """The trainer waits for an engine that never comes up. The first warning is Slurm's own."""
    silent = {"engine": {"setup": "sleep 3000"}, "time": "60", "stop_seconds": 3540, "max_requeues": 1}
    job = launch(slurm, tmp_path / "out", served, silent)
    job.when(f"logs/trainer-{job.id}-1.log")
    slurm.output("scancel", "--batch", "--signal=USR1", job.id)
    code, output = job.result()
    assert code == 1 and "ended as FAILED" in output
    assert all("Told to stop while waiting" in job.log("trainer", attempt) for attempt in (0, 1))
    assert "Restarts=1" in slurm.output("scontrol", "show", "job", job.id)


def test_awkward_values_arrive_and_a_killed_trainer_fails_the_job(slurm, tmp_path, served):
    settings = {
        "script": str(HERE / "slurm_witness.py"),
        "script_args": awkward.VALUES,
        "trainer_env": awkward.VARIABLES,
        "engine_args": awkward.VALUES,
        "engine_env": {"only_the_engine": awkward.VALUES[4]},
    }
    job = launch(slurm, tmp_path / awkward.FOLDER, served | {"job": served["job"] | settings}, WITNESS_ENGINE)
    trainer, engine = (json.loads(job.when(f"{role}.json")) for role in ("trainer", "engine"))
    assert trainer["arguments"] == engine["arguments"][-len(awkward.VALUES) - 1 : -1] == awkward.VALUES
    assert awkward.VARIABLES.items() <= trainer["env"].items()
    assert engine["env"]["only_the_engine"] == awkward.VALUES[4]
    assert engine["env"]["FLASHINFER_NVFP4_4OVER6_E4M3_USE_256"] == "1"
    assert not {*awkward.VARIABLES, "MEGATRON_NVFP4_RECIPE"} & set(engine["env"])
    assert not [name for name in trainer["env"] if name.startswith(("only_the", "FLASHINFER", "SGLANG"))]
    assert trainer["env"]["SLURMD_NODENAME"] != engine["env"]["SLURMD_NODENAME"]
    assert trainer["env"]["MEGATRON_NVFP4_ENGINE_URLS"] == "http://127.0.0.1:30000"
    key = trainer["env"]["MEGATRON_NVFP4_ENGINE_KEY"]
    assert len(key) == 32 and engine["env"]["SGLANG_ADMIN_API_KEY"] == key
    assert f"--api-key={key}" in engine["arguments"]
    listing = slurm.output("ps", "-ww", "-o", "args=", "-p", engine["pid"])
    assert "--model-path" in listing and key not in listing

    slurm.output("kill", "-KILL", trainer["pid"])
    code, output = job.result()
    assert code == 1 and "ended as FAILED" in output and "torchrun ended with exit code 1" in output
    assert not alive(slurm, engine["pid"])
    assert not [*tmp_path.rglob("ran"), *slurm.folder.rglob("ran")]
    written = [path for name in ("job", "logs") for path in (job.folder / name).iterdir() if path.is_file()]
    assert not [path for path in written if key in path.read_text()]


def test_a_killed_node_fails_the_job_though_the_others_get_sigterm(slurm, tmp_path, served):
    run = served | {"job": served["job"] | {"trainer_nodes": 2}}
    job = launch(slurm, tmp_path / "out", run, {"engine": {"setup": "sleep 3000"}})
    until(lambda: job.when(f"logs/trainer-{job.id}-0.log").count("Waiting") == 2)
    slurm.output(
        "kill", "-KILL", slurm.output("pgrep", "-f", "^[^ ]* -m megatron_nvfp4.launch.node").split()[0]
    )
    code, output = job.result()
    assert code == 1 and "ended as FAILED" in output
    assert "Restarts=0" in slurm.output("scontrol", "show", "job", job.id)


@pytest.mark.parametrize("scheduler", ["slurm", "local"])
def test_an_engine_that_exits_with_zero_fails_the_job(slurm, tmp_path, served, scheduler):
    run = served | {"job": served["job"] | {"engine_env": {"WITNESS_EXITS": "1"}}}
    job = launch(slurm, tmp_path / "out", run, WITNESS_ENGINE | {"scheduler": scheduler})
    assert job.result()[0] == 1
    assert "An SGLang server ended with exit code 0" in next(job.folder.glob("logs/engine*")).read_text()
    assert "launch.node" not in slurm.output("ps", "-eo", "args")


def test_each_server_gets_its_own_port_and_the_gpus_that_the_trainer_leaves(slurm, tmp_path, served):
    (python := tmp_path / "python").write_text(
        '#!/bin/bash\necho "$CUDA_VISIBLE_DEVICES ${@: -1}"; sleep 3\n'
    )
    python.chmod(0o755)
    engine = {"sglang_python": str(python), "env": {"CUDA_VISIBLE_DEVICES": "7,6,5,4,3"}}
    run = served | {"job": served["job"] | {"ranks_per_node": 1, "engine_gpus": 2}}
    machine = {"scheduler": "local", "gpu": "b200", "gpus_per_node": 5, "engine": engine}
    job = launch(slurm, tmp_path / "out", run, machine)
    assert "An SGLang server ended with exit code 0" in job.result()[1]  # from the engine's log
    assert {"6,5 --port=30000", "4,3 --port=30001"} <= set(job.when("logs/engine.log").splitlines())


def test_a_variable_from_the_nodes_stops_the_job_before_the_engine_starts(slurm, tmp_path, served):
    stray = {"engine": WITNESS_ENGINE["engine"] | {"setup": "export NVTE_NVFP4_4OVER6_ERR_MODE=MAE"}}
    stray["trainer"] = {"setup": "sleep 3000"}
    job = launch(slurm, tmp_path / "out", served | {"job": served["job"] | {"doctor": True}}, stray)
    code, output = job.result()
    assert code == 1 and "doctor failed" in output and "ERR_MODE=MAE" in job.log("engine")
    assert not (job.folder / "engine.json").exists()


def test_a_launcher_script_submits_and_a_cancelled_job_stays_cancelled(slurm, tmp_path):
    idle = {"version": 1, "jobs_folder": str(tmp_path), "trainer": {"setup": "echo up; sleep 3000"}}
    (cluster := tmp_path / "cluster.yaml").write_text(json.dumps(idle))
    process = slurm.start(sys.executable, bundled_folder("launchers") / "edit_executor.py", "tiny", cluster)
    job = Launched(slurm, Path(process.stdout.readline().strip().partition(" in ")[2]), process)
    assert job.when(f"logs/trainer-{job.id}-0.log") == "0: up\n"
    assert "Comment=4-bit RL under nvfp4-rl" in slurm.output("scontrol", "show", "job", job.id)
    again = slurm.output(*COMMAND, "launch", "tiny", "--cluster", cluster, "--out", job.folder, "--resume")
    assert "is RUNNING. Wait for it, or cancel it first" in again
    job.ask("cancel")
    code, output = job.result()
    assert code == 1 and "ended as CANCELLED" in output
    assert job.ask("status") == f"Job {job.id} is CANCELLED."


def test_an_experiment_exports_once_training_has_finished_through_a_requeue(
    slurm, tmp_path, weights, held_reward
):
    (run := tmp_path / "run.yaml").write_text(
        json.dumps(SHORT | HELD | {"model": str(weights), "job": {"doctor": False}})
    )
    (cluster := tmp_path / "cluster.yaml").write_text(json.dumps({"jobs_folder": str(tmp_path / "jobs")}))
    launcher, env = bundled_folder("launchers") / "train_then_export.py", {"NEMORUN_HOME": str(tmp_path)}
    process = slurm.start(sys.executable, launcher, run, cluster, env=slurm.env | env)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    [folder] = (tmp_path / "jobs").iterdir()
    until(lambda: (folder / "held").exists() or not slurm.output("squeue", "-ht", "R,CF"))
    job = Launched(slurm, folder, slurm.start("sleep", 1800))
    job.when("held")
    slurm.output("scancel", "--batch", "--signal=USR1", job.id)
    assert "(Dependency)" in slurm.output("squeue")
    until(lambda: slurm.output("squeue", "--noheader", "--format=%r") in ("", "DependencyNeverSatisfied"))
    assert job.ask("status") == f"Job {job.id} is COMPLETED."
    assert "Resuming after step 1." in job.log("trainer", 1)
    export_checkpoint(folder / "train/checkpoints/iter_0000006", tmp_path / "expected", "nvfp4-rl")
    found, expected = (
        [path.read_bytes() for path in sorted(one.glob("*.safetensors"))]
        for one in (folder / "export", tmp_path / "expected")
    )
    assert found and found == expected


def test_a_job_goes_over_ssh_with_its_secrets_but_writes_none_down(slurm, tmp_path):
    secret, out = "hunter2 " + " ".join(awkward.VALUES), tmp_path / "out"
    witness = {"python": sys.executable, "setup": f'printf %s "$MY_TOKEN" > {tmp_path}/seen; exit'}
    site = {"ssh": slurm.serve_ssh(), "pass_env": ["MY_TOKEN"], "trainer": witness}
    (cluster := tmp_path / "cluster.yaml").write_text(json.dumps(site))
    env = slurm.env | {"MY_TOKEN": secret, "HOME": str(tmp_path), "SLURM_CONF": "/absent"}
    env.pop("SSH_AUTH_SOCK", None)
    process = slurm.start(*COMMAND, "launch", "tiny", "--cluster", cluster, "--out", out, "--wait", env=env)
    code, output = Launched(slurm, out, process).result()
    assert code == 0 and (tmp_path / "seen").read_text() == secret
    assert "hunter2" not in output + "".join(path.read_text() for path in out.rglob("*") if path.is_file())


def test_slurms_refusal_is_bad_input(slurm, tmp_path):
    code, output = launch(slurm, tmp_path / "out", {}, {"partition": "nowhere"}).result()
    assert code == 2 and "invalid partition" in output and "Traceback" not in output


def test_the_local_cluster_runs_doctor_and_trains(slurm, tmp_path):
    job = launch(slurm, tmp_path / "out", {"steps": 2}, {"extends": "local"}, "--recipe", "nvfp4-w4a16")
    code, output = job.result()
    assert code == 0 and output.index("passed") < output.index("random ones")
    assert len(job.metrics()) == 2
    assert "name: nvfp4-w4a16" in (job.folder / "train" / "recipe.yaml").read_text()


def real_sglang(slurm, tmp_path):
    """The cluster's `engine` section, and the servers' flags."""
    python, _, _, *flags = sglang_server.command([])
    env = sglang_server.environment(tmp_path / "store")
    engine = {
        "sglang_python": python,
        "sglang_module": "tests.interop.sglang_on_cpu",
        "env": {name: value for name, value in env.items() if slurm.env.get(name) != value}
        | {"PYTHONPATH": str(ROOT)},
    }
    return engine, flags


@pytest.mark.slow
def test_a_server_spans_two_nodes_and_takes_turns_with_their_trainer(slurm, tmp_path, weights):
    engine, flags = real_sglang(slurm, tmp_path)
    del engine["env"]["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"]  # the nodes must meet where the job says
    spanning = {"engine_gpus": 2, "nodes_per_server": 2, "engine_args": flags}
    run = {
        "model": str(weights),
        "steps": 2,
        "bitwise": False,
        "parallel": {"expert": 2},
        "optimizer": {"offload": True},
        "engine": {"kind": "sglang", "colocate": True},
        "job": {"trainer_nodes": 2, "doctor": False, **spanning},
    }
    job = launch(slurm, tmp_path / "out", run, {"engine": engine})
    assert job.result()[0] == 0, job.log("engine")[-4000:] + job.log("trainer")[-4000:]
    assert "NumNodes=2 " in slurm.output("scontrol", "show", "job", job.id)
    assert [(line["sync_check"], line["switch_seconds"] > 0) for line in job.metrics()] == [
        ("digest", True)
    ] * 2


@pytest.mark.slow
def test_a_server_with_data_parallel_attention_spans_two_nodes(slurm, tmp_path):
    weights = save_hugging_face_model(tmp_path / "bf16", "deepseek_v3", vocab_size=259, **DEEPSEEK)
    engine, flags = real_sglang(slurm, tmp_path)
    del engine["env"]["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"]
    spanning = {"engine_gpus": 2, "nodes_per_server": 2, "engine_args": [*flags, "--attn-dp-size", "2"]}
    run = {
        "model": str(weights),
        "steps": 2,
        "engine": {"kind": "sglang"},
        "job": {"engine_nodes": 2, "doctor": False, **spanning},
    }
    job = launch(slurm, tmp_path / "out", run, {"engine": engine})
    assert job.result()[0] == 0, job.log("engine")[-4000:] + job.log("trainer")[-4000:]
    assert [(line["sync_check"], line["logprob_gap"]) for line in job.metrics()] == [("digest", 0.0)] * 2


def test_two_trainer_nodes_sync_to_sglang_and_save_when_pre_empted(slurm, tmp_path, weights):
    engine, flags = real_sglang(slurm, tmp_path)
    run = {
        "model": str(weights),
        "steps": 1000,
        "sorting": {"warmup_steps": 10, "warmup_batch_size": 8},  # so that the export is out of date
        "parallel": {"expert": 2},
        "engine": {"kind": "sglang"},
        "job": {"trainer_nodes": 2, "engine_nodes": 1, "engine_args": flags, "doctor": False},
    }
    job = launch(slurm, tmp_path / "out", run, {"engine": engine})
    until(lambda: len(job.metrics()) >= 2 or job.process.poll() is not None)
    for route in ("generate", "server_info", "flush_cache"):
        ask = f"import httpx; print(httpx.get('http://127.0.0.1:30000/{route}', trust_env=False).status_code)"
        assert slurm.output(sys.executable, "-c", ask) == "401"
    slurm.output("sbatch", "--partition=urgent", "--nodes=3", "--output=/dev/null", "--wrap", "sleep 3000")
    until(
        lambda: slurm.output("squeue", "-h", "-t", "all", "-j", job.id, "-o", "%T") in ("PENDING", "FAILED")
    )
    steps = job.metrics()
    assert f"Stopped by a signal after step {len(steps)} of" in job.log("trainer")
    assert (job.folder / "train" / "checkpoints" / f"iter_{len(steps):07d}").is_dir()
    assert "Restarts=1" in slurm.output("scontrol", "show", "job", job.id)
    assert "Running export" in job.log("engine")
    assert [line["weight_version"] for line in steps] == list(range(1, len(steps) + 1))
    assert all(line["sync_check"] == "digest" and line["logprob_gap"] == 0 for line in steps)
    job.ask("cancel")
    assert job.result()[0] == 1
