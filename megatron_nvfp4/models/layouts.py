"""The parallel layouts that a model can have on some number of GPUs, and the fewest GPUs that hold it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.architecture import check_parallelism
from megatron_nvfp4.models.memory import MemoryModel, Workload
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.models.planning import sharding_problems
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan

_GPUS_PER_NODE = 8
_MOST_GPUS = 4096


def layouts(shapes: ModelShapes, ranks: int, per_node: int) -> Iterator[Parallelism]:
    """Not yet checked against the model's heads and the recipe. Tensor parallelism stays within a node."""
    layers = len(shapes.layer_names)
    for pipeline, context, tensor in product(divisors(ranks), (1, 2, 4, 8), divisors(per_node)):
        if pipeline > layers or ranks % (pipeline * context * tensor):
            continue
        # The last stage takes what is left over, where the layers do not divide.
        last = layers - (pipeline - 1) * -(-layers // pipeline)
        sizes = {"tensor": tensor, "context": context, "pipeline": pipeline}
        sizes |= {"last_stage_layers": last} if layers % pipeline and last > 0 else {}
        for expert in divisors(ranks // pipeline):
            if not shapes.experts % expert:
                yield Parallelism(expert=expert, **sizes)


def on_fewest_gpus(
    plan: PrecisionPlan, shapes: ModelShapes, work: Workload, usable: float
) -> Workload | None:
    """A part of one node, or whole nodes. Of the layouts that fit, the one with the fewest stages."""
    model = MemoryModel(plan, shapes)
    state = model.trainer(replace(work, parallel=Parallelism(), ranks=1)).state
    for ranks in (1, 2, 4, *range(_GPUS_PER_NODE, _MOST_GPUS + 1, _GPUS_PER_NODE)):
        for parallel in layouts(shapes, ranks, min(ranks, _GPUS_PER_NODE)) if state < ranks * usable else ():
            tried = replace(work, parallel=parallel, ranks=ranks)
            if model.trainer(tried).total <= usable and _is_valid(plan, shapes, parallel):
                return tried
    return None


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if not number % divisor]


def _is_valid(plan: PrecisionPlan, shapes: ModelShapes, parallel: Parallelism) -> bool:
    try:
        check_parallelism(shapes, parallel)
    except InputError:
        return False
    return not sharding_problems(plan, shapes, parallel)
