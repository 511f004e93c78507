"""An export's README.md: where its weights came from, how they are quantized, and how to serve them."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from megatron_nvfp4.checkpoints.locate import Located
from megatron_nvfp4.checkpoints.record import read_record
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.recipe.layer_selection import format_layers

CARD_NAME, SOURCE_CARD_NAME = "README.md", "README.source.md"
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_SERVING = """\
The weights have the layout of NVIDIA's ModelOpt. To compute exactly this recipe, install megatron_nvfp4
beside SGLang, and run this in the model's folder:

```bash
source <(megatron-nvfp4 emit recipe.yaml --model . --for sglang --plugin)
python -m sglang.launch_server --model-path . "${RECIPE_ARGS[@]}"
```

For vLLM, emit `--for vllm` and run `vllm serve . "${RECIPE_ARGS[@]}"`. On Blackwell GPUs, you can leave
out `--plugin` to use the engine's own kernels."""
_SERVING_CACHE = """\
The recipe also quantizes the KV cache, which only SGLang with megatron_nvfp4 does. Other servers keep it in
BF16. To compute exactly this recipe, run this in the model's folder:

```bash
source <(megatron-nvfp4 emit recipe.yaml --model . --for sglang --plugin)
python -m sglang.launch_server --model-path . "${RECIPE_ARGS[@]}"
```"""
_SERVING_PLAIN = "This is an ordinary checkpoint. Load it with transformers, or serve it with SGLang or vLLM."


def with_model_card(files: dict[str, bytes], located: Located, plan: PrecisionPlan) -> dict[str, bytes]:
    """The source's own card stays under another name, and passes its licence on."""
    earlier, origin, recipe = files.get(CARD_NAME), located.origin(), plan.recipe
    record = read_record(located.training_checkpoint) if located.training_checkpoint else None
    on_hub = bool(origin and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", origin) and not Path(origin).exists())
    # A path would tell readers about the machine.
    source = str(origin) if on_hub else Path(origin or located.model).expanduser().resolve().name
    metadata = {key: value for key, value in _front_matter(earlier or b"").items() if key in _INHERITED}
    metadata["tags"] = ["megatron_nvfp4", *sorted({one.format for one in plan.precisions() if one.quantized})]
    if on_hub:
        relation = "finetune" if located.training_checkpoint else "quantized"
        metadata |= {"base_model": source, "base_model_relation": relation}
    history = f"These weights come from `{source}`."
    if record and (steps := record.progress.get("steps")):
        history += f" They were trained up to RL step {steps} under the recipe `{record.recipe.name}`."
    elif located.training_checkpoint:
        history += " They were then trained with Megatron."
    parts = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---",
        f"# {source.rpartition('/')[2]} under {recipe.name}",
        history + (f" {SOURCE_CARD_NAME} is that model's own card." if earlier else ""),
        "## Recipe",
        f"megatron_nvfp4 exported them under the recipe `{recipe.name}`, which `recipe.yaml` holds.",
        *filter(None, [recipe.description]),
        _table(plan),
        "## Serving",
        _serving(plan),
    ]
    kept = {SOURCE_CARD_NAME: earlier} if earlier else {}
    return files | kept | {CARD_NAME: ("\n\n".join(parts) + "\n").encode(errors="replace")}


def _serving(plan: PrecisionPlan) -> str:
    if plan.cache_formats:
        return _SERVING_CACHE
    return _SERVING if any(one.quantized for one in plan.precisions()) else _SERVING_PLAIN


def _table(plan: PrecisionPlan) -> str:
    layers: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for site, precision in plan.items():
        if precision.quantized:
            layers[site.module, precision.format, precision.activations].append(site.layer)
    for site, precision in plan.cache_items():
        if precision.quantized:
            layers[site.module, "", precision.format].append(site.layer)
    rows = [
        f"| {module} | {format_layers(found)} | {fmt} | {inputs} |"
        for (module, fmt, inputs), found in layers.items()
    ]
    head = ["| Module | Layers | Weights | Activations |", "|---|---|---|---|"]
    return "\n".join([*head, *rows, "| All others | | bf16 | bf16 |"]) if rows else "Nothing is quantized."


def _front_matter(card: bytes) -> dict[str, Any]:
    if match := re.match(rb"\s*---\r?\n(.*?)\n---", card, re.DOTALL):
        with suppress(yaml.YAMLError, ValueError):
            if isinstance(content := yaml.safe_load(match[1]), dict):
                return content
    return {}
