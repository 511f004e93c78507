"""Runs `train` against a real SGLang server with the serving plugin, on one GPU.

    python -m benchmarks.serving.rl

First the server is synced to weights A, B and A again, and must return to its cold start's logprobs. Then
`train` takes its steps, synchronously and asynchronously. The exit status says whether reward rose in both
runs and every sync was checked by digest.
"""

import json
import statistics
import subprocess
import sys

import torch
from safetensors.torch import save_file

from benchmarks.serving.server import Server, command_line, model_config, work_folder
from benchmarks.sync_setup import unfilled_model
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.models.weight_names import WeightNames
from megatron_nvfp4.sync import SGLangEngine, WeightSync, export_checkpoint
from megatron_nvfp4.trainer.ranks import free_memory, megatron_ranks
from megatron_nvfp4.trainer.shards import local_shards

PROMPTS = [list(range(3, 250, 8))]


@torch.no_grad()
def save_random(chunks, config, folder):
    shapes, tensors = describe_model(config), {}
    names = WeightNames(shapes)
    for shard in local_shards(chunks, shapes):
        parts = names[shard.weight].parts
        for expert, tensor in enumerate(shard.tensors):
            tensor.normal_(mean=float(tensor.ndim == 1), std=0.02)
            rows = shard.join([tensor.data]).cpu()
            sizes = [shape[0] for shape in parts.values()]
            for name, part in zip(parts, rows[: sum(sizes)].split(sizes), strict=True):
                tensors[name.format(expert=expert)] = part.clone()
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def logprobs(server):
    """Of a prefill, and of decoding under CUDA graphs."""
    [answer] = server.generate(PROMPTS, 16, temperature=0, logprob_start_len=0)
    return answer["input_token_logprobs"], answer["output_token_logprobs"]


def there_and_back(server, chunks, config, recipe):
    """Only a quantized layer's experts differ in B, so its logprobs must come from the plugin's weights."""
    experts = [tensor.data for name, tensor in chunks[0].named_parameters() if "layers.0.mlp.experts" in name]
    cold_start, sound = logprobs(server), True
    with WeightSync(chunks, plan_model(recipe, config), [SGLangEngine(server.url)], config) as sync:
        for name, factor in (("A", 1), ("B", -4), ("A", -0.25)):
            for tensor in experts:
                tensor.mul_(factor)
            result, equal = sync.update(), logprobs(server) == cold_start
            print(f"{name}: {result.bytes_sent:,} bytes, {result.checks}, equal to the cold start: {equal}")
            sound &= equal == (name == "A") and result.checks == ("digest",)
    return sound


def train(arguments, server, model, out, *settings):
    settings += ("steps=20", f"model={model}", "engine.kind=sglang", f"engine.urls=[{server.url}]")
    settings += (f"model_overrides.num_hidden_layers={arguments.layers}", "tracking.tensorboard=false")
    words = [word for setting in (*settings, *arguments.set) for word in ("--set", setting)]
    command = [sys.executable, "-m", "megatron_nvfp4", "train", arguments.config, "--out", out, *words]
    subprocess.run([*command, "--recipe", arguments.recipe], check=True, stdout=subprocess.DEVNULL)
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    for metric in ("reward", "logprob_gap", "staleness", "sync_seconds", "sync_bytes"):
        print(f"{out.name} {metric}:", *(f"{step[metric]:.3g}" for step in steps))
    quarter, checks = max(len(steps) // 4, 1), {step["sync_check"] for step in steps}
    first, last = (
        statistics.mean(step["reward"] for step in part) for part in (steps[:quarter], steps[-quarter:])
    )
    print(f"{out.name}: {len(steps)} steps, reward from {first:.3f} to {last:.3f}, checks {checks}")
    return last > first and checks == {"digest"}


def main():
    parser = command_line(__doc__, layers=3)
    parser.add_argument("--config", default="qwen3-width")
    parser.add_argument("--set", action="append", default=[], help="a setting for `train`")
    arguments = parser.parse_args()
    config = model_config(arguments)
    with work_folder(arguments) as folder, megatron_ranks(Parallelism(), seed=0):
        chunks = unfilled_model(config, Parallelism())
        save_random(chunks, config, folder / "bf16")
        export_checkpoint(folder / "bf16", folder / "export", arguments.recipe)
        flags = ("--max-total-tokens", 32768, "--max-running-requests", 256, "--mem-fraction-static", 0.9)
        with Server(arguments, folder / "export", arguments.recipe, *flags) as server:
            sound = there_and_back(server.wait(), chunks, config, arguments.recipe)
            del chunks
            free_memory()
            model = folder / "config.json"
            model.write_text(json.dumps(config))
            sound &= train(arguments, server, model, folder / "synchronous")
            sound &= train(arguments, server, model, folder / "asynchronous", "asynchronous.max_staleness=1")
    raise SystemExit(not sound)


if __name__ == "__main__":
    main()
