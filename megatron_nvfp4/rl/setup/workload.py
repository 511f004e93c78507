"""What a run asks of a GPU's memory when every prompt and response is as long as it may be. No torch."""

from megatron_nvfp4.models.memory import Workload
from megatron_nvfp4.recipe.layer_selection import LayerSelection
from megatron_nvfp4.rl.setup.config import RunConfig


def longest_sequence(config: RunConfig) -> int:
    prompt = config.rollout.max_prompt_tokens if config.prompts else config.sorting.digits + 1
    return prompt + config.rollout.max_new_tokens


def workload_of(config: RunConfig, layers: int, ranks: int, engine_ranks: int = 0) -> Workload:
    rollout, optimizer, length = config.rollout, config.optimizer, longest_sequence(config)
    replicas = ranks // config.parallel.ranks_per_replica
    of_an_update = max(1, rollout.samples_per_step // (optimizer.updates_per_step * replicas))
    budget = optimizer.micro_batch_tokens or optimizer.micro_batch_size * length
    at_once = min(rollout.batch_size, -(-rollout.samples_per_step // ranks))
    # The samples of a group share their prompt's keys and values.
    prompts = -(-at_once // rollout.samples_per_prompt) * (length - rollout.max_new_tokens)
    trainable = optimizer.trainable_layers
    has_base = config.engine.kind != "builtin" and config.engine.delta
    needs_plugin = config.bitwise is True or config.engine.colocate or config.engine.check == "digest"
    # Only a sync to an engine without the plugin keeps its buffers between updates.
    stages = config.engine.kind == "builtin" or not (needs_plugin or config.job.engine_plugin)
    return Workload(
        parallel=config.parallel,
        ranks=ranks,
        tokens=max(length, min(budget, of_an_update * length)),
        recompute=config.recompute,
        bitwise=config.bitwise is not False,
        adam=optimizer.name == "adam",
        distributed_optimizer=optimizer.is_distributed,
        offloads_optimizer=optimizer.offload,
        trainable_layers=frozenset(LayerSelection.parse(trainable).decoder_layers(layers))
        if trainable
        else None,
        frozen_copies=bool(config.objective.kl_coefficient) + config.asynchronous.keeps_sampled_policy,
        sync_bytes=config.engine.staging_mib * 2**20 * stages,
        bucket_bytes=config.engine.bucket_mib * 2**20 * (config.engine.kind != "builtin"),
        keeps_base=has_base and config.engine.base == "device",
        base_on_host=has_base and (config.engine.base == "host" or config.engine.colocate),
        engine_ranks=engine_ranks or len(config.engine.urls),
        fused_adam=config.backend == "te",
        sampled_tokens=prompts + at_once * rollout.max_new_tokens if config.engine.kind == "builtin" else 0,
        samples_while_training=config.asynchronous.max_staleness > 0,
    )
