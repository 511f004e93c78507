"""The weights that every run of an ablation starts from."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from megatron_nvfp4.plugin.checkpoint import save_state
from megatron_nvfp4.plugin.ranks import gather_from_all, megatron_ranks
from megatron_nvfp4.rl import policies
from megatron_nvfp4.rl.config import RunConfig
from megatron_nvfp4.rl.display import Display
from megatron_nvfp4.rl.preflight import Run, prepare_run
from megatron_nvfp4.rl.run_folder import RunFolder
from megatron_nvfp4.rl.together import on_first_rank
from megatron_nvfp4.study.ablate.design import Arm, Design


@dataclass(frozen=True)
class Start:
    config: RunConfig
    weights: list[Tensor]
    """This rank's, on the host: reading a checkpoint again can take as long as a short run."""

    def run(self, arm: Arm, folder: Path, **changes: object) -> Run:
        config = self.config.model_copy(update={"recipe": str(arm.recipe_file), **changes})
        return replace(prepare_run(config, folder, resume=True), kept_weights=self.weights)


def common_start(design: Design, run: Run, display: Display) -> Start:
    """Random or warmed-up weights are made once and saved. Others are read from where they are."""
    config, folder = design.config, RunFolder(design.folder)
    made_here = run.warms_up or not (run.hf_weights or run.megatron_checkpoint)
    saved = made_here and gather_from_all(design.start.exists())[0]
    if made_here:
        config = config.model_copy(update={"load": str(design.start)})
    if saved:
        run = replace(run, config=config, megatron_checkpoint=design.start)
    with megatron_ranks(config.parallel, config.seed):
        chunks = policies.unfilled_policy(run, quiet=True)
        policies.fill_starting_weights(chunks, run, display)
        if made_here and not saved:
            on_first_rank(folder.clear_staging)
            save_state(folder.staging(), chunks)
            on_first_rank(lambda: folder.commit(design.start, run.shapes.config))
        return Start(config, [weight.to("cpu", copy=True) for weight in policies.weights_of(chunks)])
