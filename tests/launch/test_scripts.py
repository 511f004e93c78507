"""The rendered scripts, run by Bash with programs that record what they are given."""

import json
import os
import runpy
import subprocess
import sys
from itertools import pairwise

import pytest

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.cli import main
from megatron_nvfp4.files.bundled import bundled_folder
from megatron_nvfp4.launch import slurm_executor, submit
from megatron_nvfp4.launch.batch_script import batch_script, import_nemo_run_without_torch, nemo_run
from tests.launch import awkward

import_nemo_run_without_torch()

RECORDER = f"""#!{sys.executable} -IS
import json, os, sys
with open(os.environ["RECORD"], "a") as file:
    file.write(json.dumps([sys.argv[1:], dict(os.environ)]) + "\\n")
"""


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Puts a program on the PATH."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("RECORD", str(tmp_path / "record"))

    def add(name, text):
        (folder / name).write_text(text if text.startswith("#!") else f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o755)

    return add


def recorded(script, folder):
    (folder / "record").unlink(missing_ok=True)
    subprocess.run(["bash", "-c", script], check=True, capture_output=True)
    assert not list(folder.rglob("ran"))
    return [json.loads(line) for line in (folder / "record").read_text().splitlines()]


def test_a_role_script_sets_every_value_over_the_images(plan, programs, tmp_path, monkeypatch):
    programs("python3", RECORDER)
    monkeypatch.setenv("SGLANG_FLASHINFER_CUTEDSL_NVFP4_W4A16", "1")
    job = plan(
        run={"job": {"engine_env": awkward.VARIABLES, "engine_args": awkward.VALUES}},
        cluster={"engine": {"container": "image"}},
        out=awkward.FOLDER,
    )
    job.folder.path.mkdir()
    [(arguments, env)] = recorded(job.files[job.folder.script("engine")], tmp_path)
    assert arguments[-len(awkward.VALUES) :] == awkward.VALUES
    assert job.roles[1].env.items() <= env.items() and awkward.VARIABLES.items() <= env.items()
    assert env["SGLANG_FLASHINFER_CUTEDSL_NVFP4_W4A16"] == "0"


def test_containers_get_their_image_mounts_and_inherited_names(plan, programs, tmp_path):
    programs("srun", RECORDER)
    programs("scontrol", '[ "$2" = hostnames ] && echo a b c d || echo "NodeName=$3 NodeAddr=at-$3 Port=1"')
    programs("sleep", "command -p sleep 0.3")
    (prompts := tmp_path / "my prompts.jsonl").write_text('{"prompt": "1", "label": "1"}')
    software = {"container": "registry#image; touch ran", "mounts": ["/a b"]}
    job = plan(
        run={"prompts": prompts.name},
        cluster={"trainer": software, "engine": software, "pass_env": ["HF_TOKEN"]},
        out=awkward.FOLDER,
    )
    job.folder.files.mkdir(parents=True)
    script = batch_script(job, slurm_executor(job))
    calls = {arguments[-1]: (arguments, env) for arguments, env in recorded(script, tmp_path)}
    for role, nodes in (("trainer", "a,b"), ("engine", "c,d")):
        arguments, env = calls[str(job.folder.script(role))]
        given = dict(pairwise(arguments))
        assert given["--container-image"] == software["container"] and f"--nodelist={nodes}" in arguments
        mounts = {f"{path}:{path}" for path in (job.folder.path, prompts, "/a b")}
        assert mounts <= set(given["--container-mounts"].split(","))
        assert {"HF_TOKEN", "MEGATRON_NVFP4_ENGINE_KEY"} <= set(given["--container-env"].split(","))
        assert env["MEGATRON_NVFP4_ENGINE_NODES"].split() == ["c=at-c", "d=at-d"]


@pytest.mark.parametrize("out", ["/nemo_run_jobs/a", "/jobs/100%", "/jobs/a\nb", "/jobs/a,b"])
def test_folders_that_would_be_rewritten_are_refused(plan, out):
    job = plan("cluster.trainer.container=image", out=out)
    with pytest.raises(InputError, match=r"would rewrite|cannot mount"):
        batch_script(job, slurm_executor(job))


def test_variables_on_the_executor_are_refused(plan):
    executor = slurm_executor(job := plan())
    executor.env_vars["a"] = "b c"
    with pytest.raises(InputError, match="env_vars was changed"):
        batch_script(job, executor)


def test_dry_run_prints_what_is_submitted_and_status_outlives_slurms_memory(plan, programs, capsys, tmp_path):
    def command(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, "".join(capsys.readouterr())

    line = "launch qwen3-30b-a3b --cluster slurm --recipe mxfp8 --out out"
    code, printed = command(f"{line} --dry-run")
    assert code == 0 and not (tmp_path / "out").exists()
    assert command("job status out")[0] == 2
    programs("sbatch", "echo '7;cluster'")
    programs("squeue", "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1")
    assert "Submitted job 7" in command(line)[1]
    for name in ("job.sbatch", "trainer.sh", "engine.sh"):
        assert (text := (tmp_path / "out" / "job" / name).read_text()) in printed and "mxfp8" in text
    assert "Continue it with --resume" in command(line)[1]
    assert command("job status out") == (0, "Job 7 is UNKNOWN.\n")
    for written, state in (("0", "COMPLETED"), ("3", "FAILED")):
        (tmp_path / "out" / "job" / "exit_code").write_text(written)
        assert command("job status out") == (0, f"Job 7 is {state}.\n")


def test_over_ssh_everything_goes_through_the_tunnel(plan, programs, tmp_path, monkeypatch):
    programs("sbatch", "echo 8")
    ssh = {"host": "login.invalid", "user": "me", "port": 2222}
    job = plan(cluster={"ssh": ssh, "jobs_folder": str(tmp_path)})
    executor = slurm_executor(job)
    assert isinstance(executor.tunnel, nemo_run().SSHTunnel) and executor.tunnel.port == 2222
    assert job.roles[0].command[0] == "python3"

    monkeypatch.setattr(
        nemo_run().SSHTunnel, "connect", lambda self: sys.exit(1)
    )  # what it does on a failed login
    with pytest.raises(RunError, match=r"Cannot run commands on login\.invalid"):
        submit(job, executor)
    assert not job.folder.path.exists()

    executor.tunnel = nemo_run().LocalTunnel(job_dir="")
    with pytest.raises(InputError, match=r"no /shared/prompts\.jsonl on the cluster"):
        submit(plan("prompts=/shared/prompts.jsonl", cluster={"ssh": ssh}, out="/shared/job"), executor)
    assert submit(job, executor).id == 8


def test_the_launcher_that_compares_recipes_checks_all_before_it_submits(
    plan, programs, tmp_path, monkeypatch
):
    programs("sbatch", "echo 9")
    launcher = str(bundled_folder("launchers") / "compare_recipes.py")
    monkeypatch.setattr(sys, "argv", [launcher, "tiny", "slurm", "bf16", "nvfp4-rl", "typo"])
    with pytest.raises(InputError, match="unknown recipe"):
        runpy.run_path(launcher)
    assert not (tmp_path / "runs").exists()
    sys.argv.pop()
    runpy.run_path(launcher)
    assert len(list(tmp_path.glob("runs/*/job/job.json"))) == 2
