"""Submits a job and follows it, on this machine or through nemo-run's SSH tunnel.

The state comes from squeue and the job's own files, so no accounting database is needed.
"""

import io
import json
import os
import re
import shlex
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.launch.batch_script import batch_script, sbatch_command, slurm_executor
from megatron_nvfp4.launch.job import RECORD_VERSION, Job, JobFolder
from megatron_nvfp4.rl.setup.saved_settings import keys_in
from megatron_nvfp4.targets.engine import KEY_VARIABLE

if TYPE_CHECKING:
    from nemo_run import SlurmExecutor

_ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE", "UNKNOWN"),
)
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 1.0, 30.0
_SECONDS_OF_PATIENCE = 600
_EXPORT_INPUT = 'while IFS= read -rd "" pair; do export "$pair"; done; exec "$@"'


class Shell:
    """Commands on the submit host, as lists of words."""

    def __init__(self, tunnel: Any) -> None:
        self._tunnel = tunnel

    def attempt(self, *words: object, env: dict[str, str] | None = None) -> Any:
        """`env` may hold secrets, so it travels on standard input, which no list of processes shows."""
        given = io.StringIO("".join(f"{name}={value}\0" for name, value in env.items())) if env else False
        command = ["bash", "-c", _EXPORT_INPUT, "-", *words] if env else words
        try:
            return self._tunnel.run(shlex.join(map(str, command)), warn=True, in_stream=given)
        except (Exception, SystemExit) as error:  # the tunnel exits when it cannot log in
            raise RunError(
                f"Cannot run commands on {self._tunnel.host} ({error!r}). Check the cluster's ssh section."
            ) from None

    def run(self, *words: object) -> str:
        result = self.attempt(*words)
        if not result.ok:
            raise RunError(f"{words[0]} failed: {(result.stderr or result.stdout).strip()}")
        return result.stdout

    def write(self, path: Path, text: str) -> None:
        partial = path.with_name(f".{path.name}.partial")
        with tempfile.TemporaryDirectory() as scratch:
            (copy := Path(scratch) / "copy").write_text(text, encoding="utf-8", newline="")
            try:
                self._tunnel.put(str(copy), str(partial))
            except OSError as error:
                raise RunError(f"Cannot write {path}: {error}. Free some space.") from None
        self.run("mv", "-f", partial, path)


class SubmittedJob:
    def __init__(self, shell: Shell, folder: JobFolder) -> None:
        self._shell, self._folder = shell, folder
        self.folder = folder.path
        found = shell.attempt("cat", folder.record)
        try:
            record = json.loads(found.stdout)
            version, self.id = record["version"], int(record["id"])
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{folder.path} holds no submitted job. Give the folder that `launch` printed, and "
                "--cluster if it went over SSH. A local job has no status or logs; its results are in train/."
            ) from None
        if version != RECORD_VERSION:
            raise InputError(f"{folder.record} has format version {version!r}. Upgrade megatron_nvfp4.")

    def state(self) -> str:
        """Slurm's word for it. Once Slurm has forgotten the job: COMPLETED, FAILED or UNKNOWN."""
        found = self._shell.attempt(
            "squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={self.id}"
        )
        if not found.ok and "Invalid job id" not in found.stderr:
            raise RunError(f"squeue failed: {found.stderr.strip()}")
        if found.stdout.split():
            return found.stdout.split()[-1]
        code = self._shell.attempt("cat", self._folder.exit_code).stdout.strip()
        return {"0": "COMPLETED", "": "UNKNOWN"}.get(code, "FAILED")

    def wait(self, on_change: Callable[[str], object] = lambda state: None) -> None:
        """Through any requeues. Raises RunError, with the ends of the logs, unless the job completes."""
        last, pause, answered = "", _FIRST_POLL_SECONDS, time.monotonic()
        while True:
            try:
                state, answered = self.state(), time.monotonic()
            except RunError:  # controllers restart, and connections drop
                if time.monotonic() - answered > _SECONDS_OF_PATIENCE:
                    raise
            else:
                # Twice, since a job passes through an end state on its way back into the queue.
                if state == last and state in _ENDED:
                    break
                if state != last:
                    on_change(state)
                    last, pause = state, _FIRST_POLL_SECONDS
            time.sleep(pause)
            pause = min(1.1 * pause, _LONGEST_POLL_SECONDS)
        if state != "COMPLETED":
            raise RunError(f"Job {self.id} ended as {state}. Its logs end with:\n{self.logs(25)}")

    def logs(self, lines: int = 50) -> str:
        """The end of the batch script's log, and of each role's in its latest attempt."""
        names = self._shell.run("ls", "-v", self._folder.logs).split()
        found = filter(None, (re.fullmatch(rf"([a-z]+)-{self.id}(-[0-9]+)?\.log", name) for name in names))
        latest = {match[1]: match[0] for match in found}
        paths = [self._folder.logs / name for name in sorted(latest.values())]
        return self._shell.run("tail", "-v", "-n", lines, *paths) if paths else "There are no logs yet.\n"

    def cancel(self) -> None:
        self._shell.run("scancel", self.id)


def submit(job: Job, executor: "SlurmExecutor | None" = None) -> SubmittedJob:
    """Writes the job's folder on the cluster, and queues it. `executor` is `slurm_executor`'s, edited."""
    executor = executor or slurm_executor(job)
    shell, folder = Shell(executor.tunnel), job.folder
    batch_script(job, executor)  # its refusals need no cluster
    if not shell.attempt("command", "-v", "sbatch").ok:
        raise InputError(
            "There is no sbatch on the submit host. Launch from a login node, add an ssh section to the "
            "cluster config, or use --cluster local or --dry-run."
        )
    write_files(job, executor)
    passed = {name: os.environ[name] for name in (KEY_VARIABLE, *job.cluster.pass_env) if name in os.environ}
    # Without SSH, sbatch inherits them.
    queued = shell.attempt(*sbatch_command(job), env=passed if job.cluster.ssh else None)
    if not queued.ok:
        raise InputError(
            f"Slurm refused {folder.batch_script}:\n{queued.stderr.strip()}\nCheck the cluster's account, "
            "partition, time and GPUs, and the run's node counts."
        )
    identifier = queued.stdout.split()[-1].partition(";")[0]  # a federation adds the cluster's name
    shell.write(folder.record, json.dumps({"version": RECORD_VERSION, "id": int(identifier)}) + "\n")
    return SubmittedJob(shell, folder)


def write_files(job: Job, executor: "SlurmExecutor") -> None:
    """On the cluster, once the job's inputs are found there and its folder is free."""
    files = job.files | {job.folder.batch_script: batch_script(job, executor)}
    shell, folder = Shell(executor.tunnel), job.folder
    _check_cluster(job, shell)
    # nemo-run starts each role in `code`.
    folders = {folder.logs, folder.files / "code", *(path.parent for path in files)}
    if not (made := shell.attempt("mkdir", "-p", *sorted(folders))).ok:
        raise InputError(f"{made.stderr.strip()}\nSet the cluster's jobs_folder, or give --out.")
    shell.run("rm", "-f", folder.exit_code)
    for path, text in files.items():
        shell.write(path, text)


def _check_cluster(job: Job, shell: Shell) -> None:
    required = dict(job.inputs)
    for role in job.roles:
        image = role.software.container
        program = image or role.command[0]
        if program.startswith("/"):
            required[f"cluster.{role.name}.{'container' if image else 'python'}"] = Path(program)
        for number, mount in enumerate(role.software.mounts if image else ()):
            required[f"cluster.{role.name}.mounts[{number}]"] = Path(mount.partition(":")[0])
    for setting, path in required.items():
        if not shell.attempt("test", "-e", path).ok:
            raise InputError(f"{setting}: there is no {path} on the cluster. Check the path.")
    folder = job.folder
    submitted = shell.attempt("test", "-e", folder.record).ok
    require_usable(job, shell.attempt("ls", "-A", folder.path).stdout.split("\n"), submitted)
    if submitted and (state := (earlier := SubmittedJob(shell, folder)).state()) not in _ENDED:
        raise InputError(f"Job {earlier.id} in {folder.path} is {state}. Wait for it, or cancel it first.")
    if job.cluster.ssh and job.resume:
        _require_earlier_settings(job, shell)


def _require_earlier_settings(job: Job, shell: Shell) -> None:
    folder = job.folder
    record = json.loads(shell.attempt("cat", folder.command_line).stdout or "{}")
    if dropped := keys_in(record, folder.command_line) - job.command_line:
        raise InputError(
            f"The job's earlier command set {', '.join(sorted(map('.'.join, dropped)))}. Over SSH they are "
            f"not taken over, so give them again. {folder.settings} has their values."
        )


def require_usable(job: Job, entries: list[str], started: bool) -> None:
    """A folder that only holds the files of a refused submission can be used again."""
    folder = job.folder
    if any(entries) and folder.files.name not in entries:
        raise InputError(f"{folder.path} already exists and is not empty. Give --out a new folder.")
    if (started or folder.run.name in entries) and not job.resume:
        raise InputError(
            f"{folder.path} already holds a job. Continue it with --resume, or give --out a new folder."
        )
