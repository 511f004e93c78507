"""What ten times the layers, experts, rules and prompts cost: python -m benchmarks.scaling [WORD]...

Prints ratios of CPU time and of peak memory, and exits with 1 if one is over the limit. Words choose lines.
"""

import gc
import json
import logging
import sys
import tempfile
import time
import tracemalloc
import warnings
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import cached_property
from io import StringIO
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
import typer

from benchmarks.sync_setup import Sink, random_model
from megatron_nvfp4 import apply_recipe, cli
from megatron_nvfp4.files.bundled import bundled_folder
from megatron_nvfp4.models import describe_model, plan_model, read_model_config
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.sync import SGLangEngine, WeightSync, export_checkpoint
from megatron_nvfp4.targets.checkpoint import checkpoint_metadata
from megatron_nvfp4.targets.emit import TARGETS
from megatron_nvfp4.tasks.problems import PromptsTask
from megatron_nvfp4.tasks.prompts import read_prompts
from megatron_nvfp4.tasks.tokenizers import ByteTokenizer
from megatron_nvfp4.trainer.ranks import megatron_ranks
from tests.support.stand_in_server import stand_in_server
from tests.sync.cases import random_tensors, save

LIMIT = 15  # quadratic work would give 100
ROUNDS = 2
COMMAND = typer.main.get_command(cli.app)  # built once, since a fixed cost would flatter the ratios
NARROW = {"hidden_size": 32, "moe_intermediate_size": 32, "head_dim": 8, "vocab_size": 64}
NARROW |= {"num_attention_heads": 4, "num_experts_per_tok": 2}
BUCKETS = {"bucket_bytes": 16_000, "staging_bytes": 100_000}  # as narrow, so that there are as many


class Size(NamedTuple):
    layers: int = 48
    experts: int = 128
    rules: int = 0
    prompts: int = 17_000


class Work:
    """Each public method prepares a task and returns it. Only the task is measured."""

    def __init__(self, size, stack):
        self.size, self._stack = size, stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.config = read_model_config(bundled_folder("configs") / "models" / "qwen3-30b-a3b.json")
        self.config |= NARROW | {"num_hidden_layers": size.layers, "num_experts": size.experts}
        self.model = self._write("config.json", json.dumps(self.config))
        # A rule for each layer in turn, and each unlike its neighbours.
        layers = [number % size.layers for number in range(size.rules)]
        rules = [
            {"layers": layer, "modules": "routed_experts", "precision": ("nvfp4", "bf16")[layer % 2]}
            for layer in layers
        ]
        self.recipe = self._write("mine.yaml", json.dumps({"extends": "nvfp4-rl", "rules": rules}))

    def plan(self):
        return lambda: [self._command("plan", self.recipe, *form) for form in ([], ["--json"])]

    def emit(self):
        return lambda: [self._emit(target) for target in TARGETS]

    def audit(self):
        shapes = describe_model(self.config)
        metadata = checkpoint_metadata(plan_model(self.recipe, shapes), shapes)
        stored = self._write("hf_quant_config.json", json.dumps(metadata.hf_quant_config))
        trainer, rollout = (self._write(target, self._emit(target)) for target in ("megatron", "sglang"))
        inputs = ["--trainer-env", trainer, "--rollout-env", rollout, "--checkpoint", stored]
        return lambda: self._command("audit", "--recipe", self.recipe, *inputs)

    def apply_recipe(self):
        chunks = random_model(self.config, Parallelism())
        return lambda: apply_recipe(chunks, self.recipe, quiet=True)

    def shard_plan(self):
        trainer = self._trainer
        return lambda: WeightSync(*trainer, [Sink()], self.config, **BUCKETS).close()

    def sync(self):
        return self._sync.update

    def export(self):
        source, out = self._checkpoint, tempfile.mkdtemp(dir=self.folder)
        return lambda: export_checkpoint(source, out, self.recipe)

    def audit_tensors(self):
        export = self._export
        return lambda: self._command("audit", "--recipe", self.recipe, "--checkpoint", export, "--thorough")

    def read_prompts(self):
        problems = ({"prompt": f"What is {n} + 1? " * 20, "label": n + 1} for n in range(self.size.prompts))
        path = Path(self._write("prompts.jsonl", "\n".join(map(json.dumps, problems))))
        return lambda: PromptsTask(read_prompts(path), ByteTokenizer(), 0, 1024, 256).problem(0)

    @cached_property
    def _trainer(self):
        chunks = random_model(self.config, Parallelism())
        return chunks, apply_recipe(chunks, self.recipe, quiet=True)

    @cached_property
    def _sync(self):
        server = self._stack.enter_context(stand_in_server(self.config, self.recipe))
        engine = SGLangEngine(server.url, transport="tensors", check="none")
        return self._stack.enter_context(WeightSync(*self._trainer, [engine], self.config, **BUCKETS))

    @cached_property
    def _checkpoint(self):
        return save(self.folder / "source", self.config, random_tensors(self.config))

    @cached_property
    def _export(self):
        export_checkpoint(self._checkpoint, self.folder / "export", self.recipe)
        return str(self.folder / "export")

    def _emit(self, target):
        # These two cannot express Four Over Six on activations.
        recipe = {"nemo-rl": "nvfp4-rl-no-four-over-six", "vllm": "nvfp4-rl-vllm"}.get(target, self.recipe)
        plugin = ["--plugin"] if target == "miles" and self.size.rules else []
        return self._command("emit", recipe, "--for", target, "--pp", "1", *plugin)

    def _command(self, *arguments):
        with redirect_stdout(StringIO()) as printed, redirect_stderr(StringIO()):
            code = COMMAND.main([*arguments, "--model", self.model], standalone_mode=False)
        assert not code, printed.getvalue()
        return printed.getvalue()

    def _write(self, name, text):
        (self.folder / name).write_text(text)
        return str(self.folder / name)


def cpu_seconds(task):
    gc.collect()
    gc.freeze()  # or a collection would be charged for walking everything else in this process
    started = time.process_time()
    task()
    return time.process_time() - started


def peak_bytes(task):
    """Python's peak plus that of the tensors, which tracemalloc cannot see."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        tracemalloc.start()
        task()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return peak + max(accumulate((event.nbytes() for event in changes), initial=0))


SETTINGS = ("plan", "emit", "audit")
WEIGHTS = ("apply_recipe", "shard_plan", "sync", "export", "audit_tensors")
# What grows, from which size, and the work that it bears on. The other size is cut where weights exist.
GROWTHS = [
    (["layers"], Size(), SETTINGS),
    (["layers"], Size(experts=2), WEIGHTS),
    (["experts"], Size(), SETTINGS),
    (["experts"], Size(layers=2), WEIGHTS),
    (["rules"], Size(rules=48), SETTINGS),
    (["rules"], Size(experts=2, rules=48), ["apply_recipe", "export"]),
    (["layers", "rules"], Size(rules=48), SETTINGS),
    (["prompts"], Size(), ["read_prompts"]),
]


def compare(grown, size, names):
    larger = size._replace(**{field: 10 * getattr(size, field) for field in grown})
    with ExitStack() as stack:
        pair = Work(size, stack), Work(larger, stack)
        for name in names:
            prepare = [getattr(work, name) for work in pair]
            prepare[0]()()  # imports and compiles
            rounds = [[cpu_seconds(each()) for each in prepare] for _ in range(ROUNDS)]
            seconds, peaks = [*map(min, zip(*rounds, strict=True))], [peak_bytes(each()) for each in prepare]
            ratios = seconds[1] / seconds[0], peaks[1] / peaks[0]
            print(
                f"{' and '.join(grown):17}{name:14}time {ratios[0]:5.1f}x of {seconds[0] * 1000:4.0f} ms, "
                f"memory {ratios[1]:5.1f}x of {peaks[0] / 2**20:6.2f} MiB",
                flush=True,
            )
            yield max(ratios)


def main(words):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    ratios = []
    with megatron_ranks(Parallelism(), seed=0):
        for grown, size, names in GROWTHS:
            chosen = [name for name in names if not words or {name, *grown} & {*words}]
            ratios += compare(grown, size, chosen)
    if max(ratios) > LIMIT:
        sys.exit(f"A ratio of {max(ratios):.1f} is over the limit of {LIMIT}.")


if __name__ == "__main__":
    main(sys.argv[1:])
