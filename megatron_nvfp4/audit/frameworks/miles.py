"""miles and slime: Megatron's flags, and SGLang's behind a prefix."""

from dataclasses import replace

from megatron_nvfp4.audit.launch import Launch


def is_miles(launch: Launch) -> bool:
    return any(word.startswith(("--sglang-", "--rollout-num-gpus")) for word in launch.words)


def sampler(launch: Launch) -> Launch:
    words, keeps = ["sglang.launch_server"], False
    for word in launch.words:
        if word.startswith("--"):
            # miles overwrites --sglang-tp-size with its own flag.
            keeps = word.startswith(("--sglang-", "--rollout-num-gpus-per-engine"))
            keeps &= not word.startswith(("--sglang-tp-size", "--sglang-config"))
            word = word.replace("--rollout-num-gpus-per-engine", "--tp-size").replace("--sglang-", "--", 1)
        words += [word] * keeps
    doubts = [
        f"{launch.source} gives --sglang-config, whose settings for each group of engines audit does not "
        "read. Give them in --rollout-args, as --sglang-... flags."
    ]
    return replace(launch, words=words, doubts=launch.doubts + doubts * launch.has("--sglang-config"))
