"""How far the trainer is from the sampler on the sampled tokens and why, and other means over them."""

import torch
import torch.distributed as dist

from megatron_nvfp4.rl.learner.objective import importance_weights, kl_estimate
from megatron_nvfp4.rl.learner.passes import MicroBatch
from megatron_nvfp4.rl.setup.config import Objective
from megatron_nvfp4.trainer.ranks import current_device

# Each pair of metrics compares two sets of logprobs. `then` is the trainer at the weights that sampled.
_TOTAL = {("logprob_gap", "kl"): ("sampler", "before")}
_PARTS = {
    ("quantization_gap", "quantization_kl"): ("sampler", "then"),
    ("staleness_gap", "staleness_kl"): ("then", "before"),
}


def mismatch_metrics(
    batches: list[MicroBatch], objective: Objective, separable: bool, with_reference: bool
) -> dict[str, float | None]:
    """All ranks must call this together. Without `separable`, the parts of the mismatch are None."""
    pairs = _TOTAL | _PARTS
    names = [
        *(name for pair in pairs for name in pair),
        "capped_share",
        "clipped_share",
        "entropy",
        "kl_from_start",
    ]
    sums = torch.zeros(len(names) + 1, dtype=torch.float64, device=current_device())
    for batch in batches:
        if "before" not in (values := batch.per_token):  # only the last pipeline stage has them
            continue
        logprobs = {
            name: values.get(name, values["before"]).double()
            for name in ("sampler", "then", "before", "reference")
        }
        terms = []
        for source, other in ((logprobs[one], logprobs[two]) for one, two in pairs.values()):
            terms += [(other - source).abs(), kl_estimate(source, other)]
        _, capped = importance_weights(logprobs["before"], logprobs["sampler"], objective, batch.lengths)
        terms += [capped.double(), values["clipped"].double(), values["entropy"].double()]
        drift = kl_estimate(logprobs["before"], logprobs["reference"])
        sums += torch.stack([*terms, drift, torch.ones_like(drift)]).sum(1)
    dist.all_reduce(sums)  # tensor and context ranks repeat sums and counts alike
    metrics: dict[str, float | None] = dict(zip(names, (sums[:-1] / sums[-1]).tolist(), strict=True))
    if not separable:
        metrics |= {name: None for pair in _PARTS for name in pair}
    if not with_reference:
        del metrics["kl_from_start"]
    return metrics
