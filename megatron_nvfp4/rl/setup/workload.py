"""What a run asks of a GPU's memory when every prompt and response is as long as it may be. No torch."""

from megatron_nvfp4.models.memory import Workload
from megatron_nvfp4.recipe.layer_selection import LayerSelection
from megatron_nvfp4.rl.setup.config import RunConfig


def longest_sequence(config: RunConfig) -> int:
    prompt = config.rollout.max_prompt_tokens if config.prompts else config.sorting.digits + 1
    return prompt + config.rollout.max_new_tokens


def workload_of(config: RunConfig, layers: int, ranks: int) -> Workload:
    rollout, optimizer, length = config.rollout, config.optimizer, longest_sequence(config)
    replicas = ranks // config.parallel.ranks_per_replica
    of_an_update = max(1, rollout.samples_per_step // (optimizer.updates_per_step * replicas))
    budget = optimizer.micro_batch_tokens or optimizer.micro_batch_size * length
    at_once = min(rollout.batch_size, -(-rollout.samples_per_step // ranks))
    # The samples of a group share their prompt's keys and values.
    prompts = -(-at_once // rollout.samples_per_prompt) * (length - rollout.max_new_tokens)
    trainable = optimizer.trainable_layers
    return Workload(
        parallel=config.parallel,
        ranks=ranks,
        tokens=max(length, min(budget, of_an_update * length)),
        recompute=config.recompute,
        adam=optimizer.name == "adam",
        distributed_optimizer=optimizer.distributed,
        trainable_layers=frozenset(LayerSelection.parse(trainable).decoder_layers(layers))
        if trainable
        else None,
        frozen_copies=bool(config.objective.kl_coefficient) + config.asynchronous.keeps_sampled_policy,
        sync_bytes=config.engine.staging_mib * 2**20,
        keeps_base=config.engine.kind == "sglang" and config.engine.delta and config.engine.base == "device",
        sampled_tokens=prompts + at_once * rollout.max_new_tokens if config.engine.kind == "builtin" else 0,
        samples_while_training=config.asynchronous.max_staleness > 0,
    )
