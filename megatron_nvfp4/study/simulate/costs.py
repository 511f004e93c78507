"""How long sampling, training and a sync take on some GPUs, and whether they fit in memory."""

from dataclasses import dataclass

import numpy as np

from megatron_nvfp4.study.simulate.config import Simulation
from megatron_nvfp4.study.simulate.schedule import Batch
from megatron_nvfp4.study.simulate.workload import Array, Linears, Workload

_GIB = 2**30


class DoesNotFit(Exception):
    """Says which side lacks how much memory."""


@dataclass(frozen=True)
class Timings:
    batches: list[Batch]
    sync_seconds: float
    engine_gpus: int | None = None


class Costs:
    def __init__(self, simulation: Simulation, workload: Workload, lengths: Array) -> None:
        self._simulation, self._workload, self._lengths = simulation, workload, lengths
        self._given = simulation.assumptions
        self._state_bytes = workload.size.parameters * self._given.trainer_bytes_per_parameter.value

    def timings(self, trainer_nodes: int, sampler_nodes: int, *, colocated: bool = False) -> Timings:
        given, simulation = self._given, self._simulation
        trainer_gpus, sampler_gpus = (n * given.gpus_per_node.value for n in (trainer_nodes, sampler_nodes))
        room = given.memory_gib.value * given.trainer_memory_share.value
        if (needed := self._state_bytes / trainer_gpus / _GIB) > room:
            raise DoesNotFit(f"the trainer needs {needed:,.0f} GiB a GPU, and may use {room:,.0f}")
        engine_gpus = self._engine_gpus(sampler_gpus)
        sampling = self._sample_seconds(sampler_gpus // engine_gpus, engine_gpus)
        forward, backward = (seconds / trainer_gpus for seconds in self._pass_seconds())
        training = backward + forward * (1 + simulation.recompute + simulation.extra_forward_passes)
        rescoring = forward * simulation.asynchronous.separate_mismatch
        sync = given.sync_fixed_seconds.value
        sync += self._sync_bytes() / (given.sync_gb_per_second.value * 1e9)
        if colocated:  # the trainer's state goes to the host and back
            sync += 2 * self._state_bytes / trainer_gpus / (given.host_gb_per_second.value * 1e9)
        columns = np.stack([self._lengths.sum(1), sampling, training, rescoring], 1)
        return Timings([Batch(*row) for row in columns.tolist()], sync, engine_gpus)

    def _sync_bytes(self) -> float:
        size, given = self._workload.size, self._given
        if not (self._simulation.delta and given.delta_bf16_share and given.delta_packed_share):
            return size.packed_bytes
        in_bf16 = size.bf16_bytes - 2 * size.quantized_parameters
        packed = size.packed_bytes - in_bf16
        return in_bf16 * given.delta_bf16_share.value + packed * given.delta_packed_share.value

    def _engine_gpus(self, sampler_gpus: int) -> int:
        """As set, or else the fewest, in powers of two, that hold the weights and the longest sequence."""
        rollout, chosen = self._simulation.rollout, self._simulation.engine_gpus
        if chosen and chosen > sampler_gpus:
            raise DoesNotFit(f"an engine takes {chosen} GPUs, and the sampler has {sampler_gpus}")
        longest = (rollout.prompt_tokens + rollout.max_new_tokens) * self._workload.cache_bytes
        for gpus in [chosen] if chosen else [2**power for power in range(sampler_gpus.bit_length())]:
            if self._cache_room(gpus) > longest:
                return gpus
        lacking = (longest - self._cache_room(gpus)) / _GIB
        raise DoesNotFit(f"an engine of {gpus} GPU(s) lacks {lacking:,.1f} GiB")

    def _cache_room(self, gpus: int) -> float:
        usable = gpus * self._given.memory_gib.value * _GIB * self._given.sampler_memory_share.value
        return usable - self._workload.size.packed_bytes

    def _sample_seconds(self, engines: int, gpus: int) -> Array:
        """Samples are dealt out evenly, and a batch ends with its slowest engine.

        An engine's speed changes only when one of its sequences ends, so each such stretch is priced once.
        """
        given, workload, prompt = self._given, self._workload, self._simulation.rollout.prompt_tokens
        steps, samples = self._lengths.shape
        engines = min(engines, samples)
        dealt = np.pad(self._lengths, ((0, 0), (0, -samples % engines))).reshape(steps, -1, engines)
        ends = -np.sort(-dealt, axis=1)  # [step, sequence, engine], the longest first
        starts = np.pad(ends[:, 1:], ((0, 0), (0, 1), (0, 0)))
        live = np.arange(1.0, ends.shape[1] + 1)[:, None]
        cached_tokens = live * (prompt + (starts + ends) / 2)
        # Sequences that overflow the cache take turns, and each turn reads the weights again.
        turns = np.maximum(cached_tokens * workload.cache_bytes / self._cache_room(gpus), 1)
        turn = workload.layers * given.layer_microseconds.value * 1e-6 + sum(
            self._linear_seconds(linears, live / turns) / gpus for linears in workload.linears
        )
        attention = cached_tokens * workload.cache_bytes / self._read_rate("bf16") / gpus
        decoding = ((ends - starts) * (turns * turn + attention)).sum(1)
        prefill = prompt**2 / 2 * workload.attention_flops / self._matmul_rate("bf16") + sum(
            prompt * linears.flops / self._matmul_rate(linears.multiplied_as) for linears in workload.linears
        )
        return (decoding + (ends > 0).sum(1) * prefill / gpus).max(1)

    def _linear_seconds(self, linears: Linears, tokens: Array) -> Array:
        """The slower of reading the weights that some token is routed to, and multiplying."""
        touched = 1 - (1 - linears.used_share) ** tokens
        reading = touched * linears.bytes / self._read_rate(linears.stored_as)
        return np.maximum(reading, tokens * linears.flops / self._matmul_rate(linears.multiplied_as))

    def _pass_seconds(self) -> tuple[Array, Array]:
        """Each batch's forward and backward pass on one GPU.

        A recipe changes only the time within its linears, and the backward pass multiplies in BF16.
        """
        given, workload = self._given, self._workload
        sequences = self._lengths + self._simulation.rollout.prompt_tokens
        tokens = sequences.sum(1)
        flops = tokens * sum(linears.flops for linears in workload.linears)
        flops += (sequences**2 / 2).sum(1) * workload.attention_flops
        in_bf16 = flops / (given.bf16_tflops.value * 1e12 * given.trainer_efficiency.value)
        overheads = {"nvfp4": given.nvfp4_training_overhead, "mxfp8": given.mxfp8_training_overhead}
        overhead = saving = 0.0
        for linears in workload.linears:
            if linears.stored_as in overheads:
                plain = linears.flops / self._matmul_rate("bf16")
                overhead += plain * overheads[linears.stored_as].value
                saving += plain - linears.flops / self._matmul_rate(linears.multiplied_as)
        slowed = in_bf16 + tokens * overhead
        return slowed - tokens * saving, slowed * given.backward_cost.value

    def _read_rate(self, stored_as: str) -> float:
        given = self._given
        packed = {"nvfp4": given.nvfp4_read_efficiency.value, "mxfp8": given.mxfp8_read_efficiency.value}
        efficiency = given.memory_efficiency.value * packed.get(stored_as, 1)
        return given.memory_gb_per_second.value * 1e9 * efficiency

    def _matmul_rate(self, multiplied_as: str) -> float:
        given = self._given
        peak = {"nvfp4": given.nvfp4_tflops, "mxfp8": given.mxfp8_tflops}.get(multiplied_as)
        # Linears are no slower than the whole trainer, or a recipe could save more time than there is.
        efficiency = max(given.matmul_efficiency.value, given.trainer_efficiency.value)
        return (peak or given.bf16_tflops).value * 1e12 * efficiency
