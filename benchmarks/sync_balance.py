"""What each trainer rank would send to engines with the serving plugin, from the shard plan alone.

    python -m benchmarks.sync_balance --model deepseek-ai/DeepSeek-V3

No weights are needed. The trainer has pipeline and expert parallelism, and replicates everything else.
"""

import argparse
import statistics
from dataclasses import replace

from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.shapes import EXPERT
from megatron_nvfp4.models.weight_names import WeightNames
from megatron_nvfp4.sync.pack_tasks import assign_tasks
from megatron_nvfp4.sync.shard_plan import ShardInfo, plan_blocks
from megatron_nvfp4.transfer.manifest import whole_tensors

GIB = 2**30


def shard_infos_of(shapes, gpus, stages, expert_ranks):
    each, layers = shapes.experts // expert_ranks, len(shapes.layer_names)
    by_stage = [[] for _ in range(stages)]
    for weight in WeightNames(shapes):
        outside = 0 if weight.id.role == "embedding" else layers - 1
        by_stage[(outside if weight.id.layer is None else weight.id.layer) * stages // layers].append(weight)
    return [
        [
            ShardInfo(
                replace(weight.id, experts=experts if weight.routed else None), weight.shape, None, 0, 1
            )
            for weight in weights
        ]
        for weights in by_stage
        for rank in range(gpus // stages)
        for experts in [range(rank % expert_ranks * each, (rank % expert_ranks + 1) * each)]
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--recipe", default="nvfp4-rl")
    parser.add_argument("--gpus", type=int, default=256)
    parser.add_argument("--pipeline", type=int, default=8)
    parser.add_argument("--expert", type=int, default=32)
    parser.add_argument("--engine-gpus", type=int, default=16)
    arguments = parser.parse_args()
    shapes = describe_model(arguments.model)
    plan = plan_model(arguments.recipe, shapes)
    shard_infos = shard_infos_of(shapes, arguments.gpus, arguments.pipeline, arguments.expert)
    blocks, wholes = plan_blocks(shard_infos, plan, shapes), whole_tensors(plan, shapes)
    for case, copies in (("splits every weight", 1), ("splits only the experts", arguments.engine_gpus)):
        readers = {name: 1 if EXPERT in name else copies for name in wholes}
        wanted = [whole for name, whole in wholes.items() for _ in range(readers[name])]
        sent = [
            sum(task.nbytes * readers[next(iter(task.block.parts))] for task in tasks)
            for tasks in assign_tasks(blocks, shard_infos, wanted, 256 * 2**20)
        ]
        mean = statistics.mean(sent)
        print(
            f"A full update of an engine that {case}: {sum(sent) / GIB:.0f} GiB, {mean / GIB:.2f} a rank, "
            f"at most {max(sent) / GIB:.2f}, which is {max(sent) / mean:.2f} times the mean"
        )


if __name__ == "__main__":
    main()
