"""Flags under which any server, with or without the plugin, samples another policy than the trainer's.

`launch`, `train` and the sync refuse them, and `audit` reports them. A server that only serves may have them,
so unlike the rows of limits.py they do not stop the plugin.
"""

from collections.abc import Iterator, Mapping

from megatron_nvfp4.errors import Refusal

_STORES = "it keeps the keys and values of prefixes through an update, so samples would use earlier weights"
_ROUNDS, _LAYERS = "it rounds what the trainer does not", "it changes what the layers compute"
_DRAWS = "tokens are then drawn from another distribution than the one whose logprobs are reported"
_UNSET = ("none", "false", "[]", "{}")
# For each flag, why it is refused, and the values that do no harm.
_FLAGS: dict[str, dict[str, tuple[str, ...]]] = {
    "sglang": {
        "--dtype": (_ROUNDS, "auto", "bfloat16"),
        "--kv-cache-dtype": (_ROUNDS, "auto", "bf16", "bfloat16"),
        "--enable-quant-communications": (_ROUNDS,),
        "--enable-int8-mamba-checkpoint": (_ROUNDS,),
        "--hicache-storage-backend": (_STORES,),
        "--enable-lmcache": (_STORES,),
        "--enable-flexkv": (_STORES,),
        "--enable-unified-cache-external-linker": (_STORES,),
        "--training-free-loop": (_LAYERS,),
        "--dllm-algorithm": (_LAYERS,),
        "--enable-watermark": (_DRAWS,),
        "--speculative-accept-threshold-single": (_DRAWS, "1", "1.0"),
        "--speculative-accept-threshold-acc": (_DRAWS, "1", "1.0"),
    },
    "vllm": {
        "--dtype": (_ROUNDS, "auto", "bfloat16", "torch.bfloat16"),
        "--kv-cache-dtype": (_ROUNDS, "auto", "bfloat16"),
        "--kv-transfer-config": (_STORES,),
        "--logits-processors": (_DRAWS,),
    },
}


def policy_flags(kind: str) -> list[str]:
    return list(_FLAGS[kind])


def policy_refusals(kind: str, server: str, flags: Mapping[str, object]) -> Iterator[tuple[str, Refusal]]:
    """Each with its flag. `flags` has each one's value, as it was written or as the engine parsed it."""
    for flag, (reason, *harmless) in _FLAGS[kind].items():
        if (value := str(flags.get(flag)).lower()) not in (*_UNSET, *harmless):
            given = flag if value == "true" or flag.endswith("-config") else f"{flag} {value}"
            yield (
                flag,
                Refusal(f"{server} cannot sample for RL with {given}: {reason}", "Leave that flag out"),
            )


def require_trainers_policy(kind: str, server: str, flags: Mapping[str, object]) -> None:
    for _, refusal in policy_refusals(kind, server, flags):
        raise refusal
