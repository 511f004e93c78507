"""Short runs of `train`, in this process."""

import json

from megatron_nvfp4.rl import loop
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.rl.setup.preflight import prepare_run
from megatron_nvfp4.tasks.rewards import register_reward

SHORT = [
    "steps=2",
    "bitwise=false",  # the path that every model and layout can take
    "sorting.warmup_steps=0",
    "rollout.prompts_per_step=2",
    "rollout.max_new_tokens=5",
    "reward=share-of-letters",
]


@register_reward("share-of-letters")
def share_of_letters(response, label):
    """Differs between the samples of an untrained model, so that there is a gradient."""
    return sum(map(str.isalpha, response)) / 5


def prepare(out, *settings, **options):
    return prepare_run(load_run_config(None, [*SHORT, *settings]), out, **options)


def train(out, *settings, **options):
    loop.train(prepare(out, *settings, **options))
    return metrics_in(out)


def metrics_in(out):
    """Without time and memory, which no two runs share."""
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [
        {key: value for key, value in line.items() if not key.endswith(("_seconds", "memory_bytes"))}
        for line in lines
    ]
