"""A checked job: what will be written where, and what each role will run."""

from dataclasses import dataclass
from pathlib import Path

from megatron_nvfp4.launch.cluster import Cluster, Software
from megatron_nvfp4.models.memory import Memory
from megatron_nvfp4.rl.setup.saved_settings import COMMAND_LINE_NAME

RECORD_VERSION = 1

# What the batch script hands to the roles. The nodes are words of the form NAME=ADDRESS.
NODES_VARIABLES = {"trainer": "MEGATRON_NVFP4_TRAINER_NODES", "engine": "MEGATRON_NVFP4_ENGINE_NODES"}


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = path / "train"
        self.engine_checkpoint = path / "engine_checkpoint"
        self.logs = path / "logs"
        self.files = path / "job"
        self.batch_script = self.files / "job.sbatch"
        self.settings = self.files / "run.yaml"
        self.command_line = self.files / COMMAND_LINE_NAME
        self.planned_model = self.files / "planned_model.json"
        self.record = self.files / "job.json"
        self.stop_request = self.files / "stop"
        self.exit_code = self.files / "exit_code"

    def script(self, role: str) -> Path:
        return self.files / f"{role}.sh"


@dataclass(frozen=True, kw_only=True)
class Role:
    name: str
    nodes: int
    software: Software
    env: dict[str, str]
    command: list[str]
    """The supervisor of one node, then `--`, then what it starts."""
    on_trainer_nodes: bool = False


@dataclass(frozen=True, kw_only=True)
class Job:
    recipe: str
    cluster: Cluster
    folder: JobFolder
    roles: list[Role]
    files: dict[Path, str]
    inputs: dict[str, Path]
    """The paths that must exist on the cluster, by the setting that names each."""
    mounted: list[Path]
    resume: bool
    command_line: frozenset[tuple[str, ...]]
    """The keys of the run config that this command or an earlier one has set."""
    notices: list[str]
    warnings: list[str]
    memory: Memory | None
    """The estimate for a trainer's GPU. None for a user's own script, and without GPUs."""

    @property
    def nodes(self) -> int:
        return sum(role.nodes for role in self.roles if not role.on_trainer_nodes)

    @property
    def run_folder(self) -> Path:
        """Where `train` will keep its metrics and checkpoints."""
        return self.folder.run
