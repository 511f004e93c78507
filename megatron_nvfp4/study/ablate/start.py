"""The weights that every run of an ablation starts from."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from megatron_nvfp4.rl.learner import policies
from megatron_nvfp4.rl.output.display import Display
from megatron_nvfp4.rl.output.run_folder import RunFolder
from megatron_nvfp4.rl.setup.config import RunConfig
from megatron_nvfp4.rl.setup.preflight import prepare_run
from megatron_nvfp4.rl.setup.run import Run
from megatron_nvfp4.study.ablate.design import Arm, Design
from megatron_nvfp4.tasks.tokenizers import ByteTokenizer
from megatron_nvfp4.trainer.checkpoint import save_state
from megatron_nvfp4.trainer.ranks import gather_from_all, megatron_ranks, on_first_rank


@dataclass(frozen=True)
class Start:
    config: RunConfig
    weights: list[Tensor]
    """This rank's, on the host: reading a checkpoint again can take as long as a short run."""

    def run(self, arm: Arm, folder: Path, **changes: object) -> Run:
        config = self.config.model_copy(update={"recipe": str(arm.recipe_file), **changes})
        # A recipe whose run stalls is a result. The ablation has its own check that the model is the same.
        config = config.model_copy(
            update={"optimizer": config.optimizer.model_copy(update={"max_idle_steps": 0})}
        )
        return replace(prepare_run(config, folder, resume=True, changes=["model"]), kept_weights=self.weights)


def common_start(design: Design, run: Run, display: Display) -> Start:
    """Random or warmed-up weights are made once and saved. Others are read from where they are."""
    config, folder = design.config, RunFolder(design.folder)
    made_here = run.warms_up or not (run.hf_weights or run.megatron_checkpoint)
    saved = made_here and gather_from_all(design.start.exists())[0]
    if made_here:
        reads_bytes = isinstance(run.task.tokenizer, ByteTokenizer)
        config = config.model_copy(update={"load": str(design.start), "byte_tokens": reads_bytes})
    if saved:
        run = replace(run, config=config, megatron_checkpoint=design.start)
    with megatron_ranks(config.parallel, config.seed):
        chunks = policies.unfilled_policy(run.policy, quiet=True)
        policies.fill_starting_weights(chunks, run.policy, run.starting_weights, display)
        if made_here and not saved:
            on_first_rank(folder.clear_staging)
            save_state(folder.staging(), chunks)
            on_first_rank(lambda: folder.commit(design.start, run.shapes.config))
        return Start(config, [weight.to("cpu", copy=True) for weight in policies.weights_of(chunks)])
