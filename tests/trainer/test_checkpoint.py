"""Each rank writes and reads only its share of a checkpoint, in the format that Megatron's own code has."""

import math
from functools import partial
from itertools import combinations

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from megatron_nvfp4.rl.learner.optimizer import Trainer
from megatron_nvfp4.rl.learner.passes import MicroBatch
from megatron_nvfp4.rl.setup.config import Optimizer
from megatron_nvfp4.trainer import checkpoint
from megatron_nvfp4.trainer.checkpoint_shards import boxes
from megatron_nvfp4.trainer.ranks import on_first_rank
from tests.support.models import config_of, layout, megatron_model
from tests.support.ranks import run_on_ranks


@pytest.mark.parametrize("shape", [(7,), (3, 4), (2, 3, 4), (3, 1, 2)])
def test_boxes_cover_any_run_of_elements_in_order(shape):
    numbers = torch.arange(math.prod(shape)).view(shape)
    for start, stop in combinations(range(numbers.numel() + 1), 2):
        cut = [
            numbers[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))].flatten()
            for box in boxes(shape, start, stop)
        ]
        assert torch.cat(cut).tolist() == list(range(start, stop)) and len(cut) < 2 * len(shape)


def trainer_of(family, parallel, distributed):
    chunks = megatron_model(config_of(family), parallel)
    return Trainer(chunks, Optimizer(lr=1e-2, distributed=distributed), 131, temperature=1.0)


def save_both_ways(folder, family, distributed):
    with layout(expert=2) as parallel:
        trainer = trainer_of(family, parallel, distributed)
        for _ in range(2):
            trainer.update([MicroBatch.of([([1, 2, 3], [4 + dist.get_rank(), 5, 6])])], lambda _, lp: -lp)
        on_first_rank(lambda: [(folder / name).mkdir() for name in ("ours", "megatron")])
        checkpoint.save_state(folder / "ours", trainer.chunks, trainer.optimizer)
        state = checkpoint._model_state(trainer.chunks, checkpoint._metadata())
        state["optimizer"] = trainer.optimizer.sharded_state_dict(state, metadata=checkpoint._metadata())
        dist_checkpointing.save(state, str(folder / "megatron"))


def load_and_save_again(folder, family, distributed, sizes):
    """Returns the elements that this rank read."""
    read, commit = [], DefaultLoadPlanner.commit_tensor
    DefaultLoadPlanner.commit_tensor = lambda *given: (read.append(given[2].numel()), commit(*given))[1]
    with layout(**sizes) as parallel:
        trainer = trainer_of(family, parallel, distributed)
        checkpoint.load_state(folder / "megatron", trainer.chunks, trainer.optimizer)
        on_first_rank((folder / "again").mkdir)
        checkpoint.save_state(folder / "again", trainer.chunks, trainer.optimizer)
        return sum(read), [weight.data for weight in trainer.chunks[0].parameters()]


def tensors_in(folder):
    dcp_to_torch_save(folder, folder.with_suffix(".pt"))
    stored = torch.load(folder.with_suffix(".pt"), weights_only=False)
    return {
        key.replace(".fp32_param.", ".param."): value
        for key, value in stored.items()
        if isinstance(value, torch.Tensor)
    }


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "saved_distributed", "loaded_distributed"),
    [("qwen3_next", True, True), ("glm4_moe", False, True), ("glm4_moe", True, False)],
)
def test_shares_make_up_the_checkpoint_that_megatron_writes(
    tmp_path, family, saved_distributed, loaded_distributed
):
    run_on_ranks(4, save_both_ways, tmp_path, family, saved_distributed)
    loaded = run_on_ranks(3, load_and_save_again, tmp_path, family, loaded_distributed, {})
    expected = tensors_in(tmp_path / "megatron")
    assert all(tensor.any() for key, tensor in expected.items() if "exp_avg" in key and "router" in key)
    for name in ("ours", "again"):
        torch.testing.assert_close(tensors_in(tmp_path / name), expected, rtol=0, atol=0)
        sizes = [path.stat().st_size for path in (tmp_path / name).glob("*.distcp")]
        assert len(sizes) > 2 and max(sizes) < 1.5 * min(sizes)
        common = dist_checkpointing.load_common_state_dict(str(tmp_path / name))["optimizer"]
        assert 2 in list(nested_values(common))  # Adam's steps
    read, weights = zip(*loaded, strict=True)
    assert sum(read) <= sum(tensor.numel() for tensor in expected.values()) and max(read) < 1.2 * min(read)
    torch.testing.assert_close(weights[1:], weights[:-1], rtol=0, atol=0)


def pretend_weights_are_on_a_gpu():
    """Megatron offloads only from one. Its shards of the weights are the tensors with this attribute."""
    torch.Tensor.is_cuda = property(
        lambda t: isinstance(t, torch.nn.Parameter) or hasattr(t, "gtp_pad_zeros")
    )
    torch.Tensor.pin_memory = lambda tensor: tensor


def take_steps(folder, legs):
    """Each leg is one step in a new trainer, with or without offloading, from the checkpoint before."""
    with layout() as parallel:
        for leg, offload in enumerate(legs):
            chunks = megatron_model(config_of("qwen3_next"), parallel)
            if offload:
                pretend_weights_are_on_a_gpu()
            trainer = Trainer(chunks, Optimizer(lr=1e-3, offload=offload), 131, temperature=1.0)
            if offload:
                del torch.Tensor.is_cuda
                assert all(
                    link.optimizer.cpu_copys_map_gpu_param for link in trainer.optimizer.chained_optimizers
                )
            if leg:
                checkpoint.load_state(folder / str(leg - 1), trainer.chunks, trainer.optimizer)
            trainer.update([MicroBatch.of([([1, 2, 3], [4 + dist.get_rank(), 5, 6])])], lambda _, lp: -lp)
            on_first_rank(partial((folder / str(leg)).mkdir, parents=True))
            checkpoint.save_state(folder / str(leg), trainer.chunks, trainer.optimizer)


@pytest.mark.long
def test_checkpoints_move_between_runs_with_and_without_offloading(tmp_path):
    run_on_ranks(2, take_steps, tmp_path / "plain", [False] * 4)
    run_on_ranks(2, take_steps, tmp_path / "mixed", [False, True, True, False])
    first, plain, mixed = (tensors_in(tmp_path / name) for name in ("plain/2", "plain/3", "mixed/3"))
    for key in (key for key in plain if key.startswith("optimizer.state.param.") or "A_log" in key):
        # The two Adams round differently, which is far less than one step.
        assert (mixed[key] - plain[key]).norm() <= 0.2 * (first[key] - plain[key]).norm(), key
