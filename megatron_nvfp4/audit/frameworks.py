"""miles and NeMo-RL start both sides from one command line. This gives each side its own."""

import json
from dataclasses import replace

from megatron_nvfp4.audit.launch import Launch
from megatron_nvfp4.targets.nemo_rl import ENGINE, PER_TOKEN_ROLLOUT, TRAINER
from megatron_nvfp4.targets.settings import ENGINE_VARIABLE

_NEMO_TRAINER_OPTIONS = (
    "num_layers_at_start_in_bf16",
    "num_layers_at_end_in_bf16",
    "te_precision_config_file",
    "tensor_model_parallel_size",
    "expert_tensor_parallel_size",
    "pipeline_model_parallel_size",
)


def is_miles(launch: Launch) -> bool:
    return any(word.startswith(("--sglang-", "--rollout-num-gpus")) for word in launch.words)


def trainer_launch(launch: Launch) -> Launch:
    keys = _nemo_keys(launch)
    if not keys:
        return launch
    words = [
        f"--{name}={keys[key]}" for name in _NEMO_TRAINER_OPTIONS if (key := f"{TRAINER}.{name}") in keys
    ]
    if (enabled := keys.get(f"{TRAINER}.fp4_cfg.enabled")) is not None:
        words += ["--bf16", *["--fp4-format=e2m1"] * _is_true(enabled)]
    if _is_true(keys.get(f"{TRAINER}.first_last_layers_bf16")):
        words.append("--first-last-layers-bf16")
    else:
        words = [word for word in words if not word.startswith("--num_layers_at")]
    words += ["--fp4-param-gather"] * _is_true(keys.get(f"{TRAINER}.fp4_cfg.fp4_param"))
    return replace(launch, words=words, env=_with_variables(launch, keys, TRAINER))


def sampler_launch(launch: Launch, layers: int) -> Launch:
    if is_miles(launch):
        # Unprefixed flags are the trainer's, and miles overwrites --sglang-tp-size.
        words = [
            word.replace("--", "--trainer-", 1) if word.startswith("--") else word for word in launch.words
        ]
        renamed = [
            word.replace("--trainer-rollout-num-gpus-per-engine", "--tp-size").replace(
                "--trainer-sglang-", "--"
            )
            if not word.startswith("--trainer-sglang-tp-size")
            else word
            for word in words
        ]
        return replace(launch, words=["sglang.launch_server", *renamed])
    keys = _nemo_keys(launch)
    if PER_TOKEN_ROLLOUT not in keys:
        return replace(launch, words=[], env=_with_variables(launch, keys, ENGINE)) if keys else launch
    words = ["vllm", "serve", "--tensor-parallel-size", keys.get(f"{ENGINE}.tensor_parallel_size", "1")]
    words += ["--kv-cache-dtype", keys.get(f"{ENGINE}.kv_cache_dtype", "auto")]
    if _is_true(keys[PER_TOKEN_ROLLOUT]):
        # NeMo-RL derives the rollout's BF16 layers from the trainer's.
        first, last = bf16_ends(trainer_launch(launch))
        ignore = [f"*.layers.{layer}.*" for layer in range(layers) if not first <= layer < layers - last]
        words += [
            "--quantization",
            "nvfp4_per_token",
            "--quantization-config",
            json.dumps({"ignore": ignore}),
        ]
    return replace(
        launch, words=words, env={**_with_variables(launch, keys, ENGINE), ENGINE_VARIABLE: "vllm"}
    )


def bf16_ends(launch: Launch) -> tuple[int, int]:
    """How many first and last layers Megatron keeps in BF16."""
    if not launch.has("--first-last-layers-bf16"):
        return 0, 0
    first = launch.number("--num-layers-at-start-in-bf16", default=1, least=0)
    return first, launch.number("--num-layers-at-end-in-bf16", default=1, least=0)


def _nemo_keys(launch: Launch) -> dict[str, str]:
    pairs = (word.lstrip("+").partition("=") for word in launch.words)
    return {
        key: value.strip("'\"") for key, _, value in pairs if key.startswith("policy.") and value != "null"
    }


def _with_variables(launch: Launch, keys: dict[str, str], section: str) -> dict[str, str]:
    prefix = f"{section}.env_vars."
    return (launch.env or {}) | {
        key.removeprefix(prefix): keys[key] for key in keys if key.startswith(prefix)
    }


def _is_true(value: str | None) -> bool:
    return str(value).lower() in ("true", "on", "yes")
