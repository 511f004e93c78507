"""The bytes of each update while a pretrained model learns by RL, with every weight trained, on a CPU.

    python -m benchmarks.update_sizes --lr 1e-6

It is `train`'s own loop. Beside the built-in sampler, the serving plugin's receiver takes every update.
Megatron's optimizer would need 24 GB for Granite 1B, so an AdamW here keeps its float32 master weights and
its BF16 moments in files.
"""

import argparse
import statistics
import tempfile
from contextlib import closing
from pathlib import Path
from unittest import mock

import torch
from torch.optim.adamw import adamw

from megatron_nvfp4.models.planning import footprint
from megatron_nvfp4.rl import loop
from megatron_nvfp4.rl.learner.passes import Passes
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.rl.setup.preflight import prepare_run
from megatron_nvfp4.trainer.ranks import megatron_ranks
from tests.support.plugin_engine import PluginEngine


class LeanTrainer:
    def __init__(self, folder, chunks, settings, vocab_size, temperature):
        self.chunks, self._settings, self.updates_begun = chunks, settings, 0
        self.passes = Passes(chunks, vocab_size, temperature)
        self._weights = list(chunks[0].parameters())
        sizes = [weight.numel() for weight in self._weights]
        self._states = [
            torch.from_file(str(folder / name), shared=True, size=sum(sizes), dtype=dtype).split(sizes)
            for name, dtype in (("master", torch.float32), ("m", torch.bfloat16), ("v", torch.bfloat16))
        ]
        for weight, master in zip(self._weights, self._states[0], strict=True):
            master.copy_(weight.detach().view(-1))

    def update(self, batches, token_losses, lr_factor=1.0):
        self.passes.forward_backward(batches, token_losses)
        settings, tokens = self._settings, sum(int(batch.counted) for batch in batches)
        norm = sum(float(weight.grad.float().norm()) ** 2 for weight in self._weights) ** 0.5 / tokens
        self.updates_begun += 1
        scale = min(1, settings.clip_grad / (norm + 1e-6)) / tokens
        for weight, master, *moments in zip(self._weights, *self._states, strict=True):
            gradient = weight.grad.view(-1).float() * scale
            m, v = (moment.float() for moment in moments)
            adamw(
                *([master], [gradient], [m], [v], [], [torch.tensor(self.updates_begun - 1.0)]),
                fused=True,
                amsgrad=False,
                beta1=settings.beta1,
                beta2=settings.beta2,
                lr=settings.lr * lr_factor,
                weight_decay=settings.weight_decay,
                eps=1e-8,
                maximize=False,
            )
            for stored, moment in zip(moments, (m, v), strict=True):
                stored.copy_(moment)
            weight.data.view(-1).copy_(master)
            weight.grad = None
        return norm


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="granite-cpu")
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--set", action="append", default=[], help="a setting for `train`")
    arguments = parser.parse_args()
    settings = [f"optimizer.lr={arguments.lr:.10f}", f"steps={arguments.steps + 1}", "bitwise=false"]
    settings += arguments.set
    with tempfile.TemporaryDirectory() as scratch:
        run = prepare_run(load_run_config(arguments.config, settings), Path(scratch) / "run")
        bf16_bytes, shares = footprint(run.plan, run.shapes).bf16_bytes, []
        with (
            megatron_ranks(run.config.parallel, run.config.seed),
            mock.patch.object(loop, "Trainer", lambda *given: LeanTrainer(Path(scratch), *given)),
            closing(loop.Loop(run, quiet=True)) as training,
        ):
            training.sync.add_engine(PluginEngine(run.shapes, run.plan.recipe, timeout=900))
            results, update = [], training.sync.update
            training.sync.update = lambda: results.append(update()) or results[-1]
            for step in range(arguments.steps + 1):
                metrics = training.step() if step < arguments.steps else training.sync.update()
                sent = sum(results[-1].bytes_by_rank)
                shares.append(sent / bf16_bytes)
                print(
                    f"after {step} steps: {sent:,} bytes, {shares[-1]:.3%} of BF16, {results[-1].checks[-1]}"
                )
                if step < arguments.steps:
                    print(f"  reward {metrics['reward']:.2f}, gradient norm {metrics['grad_norm']:.3g}")
    print(f"mean after the first, full update: {statistics.mean(shares[1:]):.3%} of {bf16_bytes:,} bytes")


if __name__ == "__main__":
    main()
