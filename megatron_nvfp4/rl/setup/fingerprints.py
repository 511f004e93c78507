"""Tells a run's model, reward and data by their content, so that they may move but not change. No torch."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.tensor_headers import FileTensor, list_tensors
from megatron_nvfp4.rl.setup.config import RunConfig
from megatron_nvfp4.tasks.cells import without_nulls
from megatron_nvfp4.tasks.prompts import Prompt
from megatron_nvfp4.tasks.tokenizers import tokenizer_files

NO_WEIGHTS = "none"
# Reading a large model whole would take longer than loading the checkpoint does.
_TENSORS_OF_A_KIND, _BYTES_OF_A_TENSOR = 128, 2**14

type Fingerprints = dict[str, str]


def fingerprints(config: RunConfig, model: Path | None, prompts: list[Prompt] | None) -> Fingerprints:
    """What rests on a model's folder or on prompts that are not given is left out."""
    rollout = config.rollout
    found = {"reward": config.reward_name}
    if config.load is None or Path(config.load).expanduser().exists():  # it may have been deleted since
        found["load"] = str(config.load)
    if model is not None:
        found["weights"] = NO_WEIGHTS
        with suppress(InputError):  # a run that takes its weights from a checkpoint needs none of these
            found["weights"] = _weights_digest(model)
    if not config.prompts:
        return found | {"prompts": f"sorting {config.sorting.digits}"}
    found["template"] = _digest([_json([rollout.chat_template, rollout.template_options])])
    if model is not None:
        files = [*tokenizer_files(model), *model.glob("chat_template.jinja")]
        found["tokenizer"] = _digest(file.read_bytes() for file in files if file.is_file())
    if prompts is not None:
        longest = _json(rollout.max_prompt_tokens if config.data.skip_long_prompts else None)
        shown = _each(prompts, lambda one: [one.messages, one.label, one.tools, one.template_options])
        found["prompts"] = _digest([longest, *shown])
        found["rows"] = _digest(_each(prompts, lambda one: without_nulls(one.row)))
    return found


def _weights_digest(folder: Path) -> str:
    """Of the middle of some tensors of each kind, the first and the last among them."""
    kinds: dict[str, list[str]] = defaultdict(list)
    tensors = list_tensors(folder)
    for name in sorted(tensors, key=lambda name: ([*map(int, re.findall(r"\d+", name))], name)):
        kinds[re.sub(r"\d+", "", name)].append(name)
    last = _TENSORS_OF_A_KIND - 1
    chosen = {names[(len(names) - 1) * at // last] for names in kinds.values() for at in range(last + 1)}
    return _digest(name.encode() + _middle(tensors[name]) for name in sorted(chosen))


def _middle(tensor: FileTensor) -> bytes:
    with tensor.path.open("rb") as file:
        file.seek(tensor.start + max(0, tensor.size - _BYTES_OF_A_TENSOR) // 2)
        return file.read(min(tensor.size, _BYTES_OF_A_TENSOR))


def _each(prompts: list[Prompt], part: Callable[[Prompt], Any]) -> Iterable[bytes]:
    return map(cache(lambda prompt: hashlib.sha256(_json(part(prompt))).digest()), prompts)


def _json(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, default=str).encode()


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
