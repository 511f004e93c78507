"""The engines' flags that audit reads, and the other ways to write them."""

import json
from dataclasses import replace
from typing import Any

from megatron_nvfp4.audit.launch import Launch, flag_name
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.targets.limits import NO_PREFILL_GRAPHS, TEXT_ONLY, limited_flags
from megatron_nvfp4.targets.server_flags import policy_flags

ENGINES = ("sglang", "vllm")
SGLANG_FLAGS = ("--moe-runner-backend", "--tp-size", "--tp", "--ep-size", "--model-path")
VLLM_FLAGS = ("--moe-backend", "--quantization-config", "--enable-expert-parallel", "--kernel-config")
COMMON_FLAGS = ("--quantization", "--kv-cache-dtype", "--tensor-parallel-size", "--dtype")
ATTENTION_GROUPS_FLAGS = ("--attn-dp-size", "--attention-data-parallel-size")
READ = (
    *SGLANG_FLAGS,
    *VLLM_FLAGS,
    *COMMON_FLAGS,
    *ATTENTION_GROUPS_FLAGS,
    "--ep",
    "--expert-parallel-size",
    "--data-parallel-size",
    "--moe-dp-size",
    "--moe-a2a-backend",
    "--disable-shared-experts-fusion",
    "--enforce-shared-experts-fusion",
    "--enable-waterfill",
)
# Other names of the flags that targets/limits.py reads.
_ALIASES = {
    "sglang": {
        "--pipeline-parallel-size": "--pp-size",
        "--moe-data-parallel-size": "--moe-dp-size",
        "--attention-data-parallel-size": "--attn-dp-size",
        "--attention-context-parallel-size": "--attn-cp-size",
        "--decode-context-parallel-size": "--dcp-size",
    },
    "vllm": {
        "-pp": "--pipeline-parallel-size",
        "-dp": "--data-parallel-size",
        "-sc": "--speculative-config",
        "-dcp": "--decode-context-parallel-size",
        "-pcp": "--prefill-context-parallel-size",
    },
}
_MODULES = {"sglang.launch_server": "sglang", "vllm.entrypoints.openai.api_server": "vllm"}
_DEEPEST = 8
_WHOLE_NAMES = ("--model", "--")


def engine_in_command(launch: Launch) -> str | None:
    for word, following in zip(launch.words, [*launch.words[1:], ""], strict=False):
        program = word.rpartition("/")[2]
        if word in _MODULES or (program in ENGINES and following == "serve"):
            return _MODULES.get(word, program)
    return None


def in_full(launch: Launch) -> Launch:
    """Both engines take any unambiguous start of a flag's name."""
    words = ["--quantization" if word == "-q" else word for word in launch.words]
    for index, word in enumerate(words):
        name = flag_name(word) or ""
        if name.startswith("--") and name not in (*READ, *_WHOLE_NAMES):
            meant = [flag for flag in READ if flag.startswith(name)]
            if len(meant) == 1 or (meant and name in "--quantization"):
                words[index] = min(meant, key=len) + word[len(name) :]
    return replace(launch, words=words)


def flag_values(launch: Launch, engine: str) -> dict[str, object]:
    """Each flag's last value, under its name in targets/limits.py. A switch is True."""
    values: dict[str, object] = {}
    known = {*limited_flags(engine), *policy_flags(engine), *_ALIASES[engine], TEXT_ONLY}
    for word, following in zip(launch.words, [*launch.words[1:], "--"], strict=False):
        if name := flag_name(word):
            name = name.partition(".")[0]
            value: object = word.partition("=")[2] if "=" in word else following.startswith("--") or following
            if engine == "vllm" and name.startswith("--no-"):
                name, value = f"--{name[5:]}", False
            meant = [flag for flag in known if flag.startswith(name)]
            name = meant[0] if len(meant) == 1 and name.startswith("--") else name
            values[_ALIASES[engine].get(name, name)] = value
    if engine == "sglang" and "--cuda-graph-config" not in values:
        implied = "disabled" if launch.has(NO_PREFILL_GRAPHS, "--disable-cuda-graph") else "default"
        graphs = values.get("--cuda-graph-backend-prefill", implied)
        values[NO_PREFILL_GRAPHS] = graphs == "disabled" or values.get("--device") == "cpu"
    return values


def is_switched_on(launch: Launch, *flags: str) -> bool:
    """vLLM undoes a switch with `--no-`."""
    negated = [f"--no-{flag[2:]}" for flag in flags]
    names = map(flag_name, reversed(launch.words))
    return next((name for name in names if name in (*flags, *negated)), None) in flags


def json_option(launch: Launch, flag: str) -> dict[str, Any]:
    """vLLM takes a JSON object, or `--flag.key.inner value` for each of its entries."""
    content: Any = {}
    try:
        for word, following in zip(launch.words, [*launch.words[1:], ""], strict=False):
            name, equals, value = word.partition("=")
            start, *keys = name.split(".", _DEEPEST)
            if keys and flag_name(start) == flag:
                value, inner = value if equals else following, content
                for key in keys[:-1]:
                    inner = inner.setdefault(key, {})
                listed = value.split(",") if name.endswith("+") else None
                is_json = value.startswith(("[", "{"))
                inner[keys[-1].rstrip("+")] = listed or (json.loads(value) if is_json else value)
        content = content or json.loads(launch.literal(flag) or "{}")
        str(content)  # raises for a nesting that only the parser takes
    except (ValueError, TypeError, AttributeError, RecursionError):
        content = None
    if not isinstance(content, dict) or not isinstance(content.get("ignore", []), list):
        raise InputError(f"{launch.source}: {flag} must be a JSON object, written out in full.")
    return content
