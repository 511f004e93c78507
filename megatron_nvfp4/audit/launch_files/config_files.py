"""YAML files that stand for flags: an engine's `--config`, and the configs of NeMo-RL, verl and miles."""

import json
import re
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

from megatron_nvfp4.audit.engine_flags import engine_in_command
from megatron_nvfp4.audit.launch import Launch, Role, flag_name
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.document import Document
from megatron_nvfp4.files.settings import MAX_CHAIN
from megatron_nvfp4.files.yaml import parse_yaml, read_yaml

FRAMEWORK_KEYS = ("policy", "defaults", "actor_rollout_ref")
_VERL_DEFAULTS = re.compile(r"_self_|ppo_(megatron_)?trainer(\.yaml)?")
_KEY_AS_TEXT = re.compile(r"[^=]+=(\w+):\u00a0")
_UNFOLLOWED = ("--config-name", "-cn", "--config-file", "--yaml-cfg")


def follow_config_flags(launch: Launch, role: Role | None) -> None:
    """Puts the files' settings among the words, before or after the flags as each program ranks them."""
    engine = engine_in_command(launch)
    if found := _named(launch, "--config"):
        document, folder = found
        if not engine and document.data.keys() & {*FRAMEWORK_KEYS}:
            launch.words = [*framework_overrides(document, folder, launch), *launch.words]
        elif engine or role == "sampler":
            launch.words = [*_flags(document.data), *launch.words]
        else:
            _doubt(launch, "--config", "is in a form that audit does not read")
    if found := _named(launch, "--custom-config-path"):  # miles
        settings = {key.replace("_", "-"): value for key, value in found[0].data.items()}
        off = {f"--{key}" for key, value in settings.items() if value is False or value is None}
        launch.words = [*(word for word in launch.words if flag_name(word) not in off), *_flags(settings)]
    for flag in filter(launch.has, _UNFOLLOWED):
        if not _VERL_DEFAULTS.fullmatch(launch.value(flag) or ""):
            _doubt(launch, flag, "audit does not follow")


def framework_overrides(document: Document, folder: Path, launch: Launch) -> list[str]:
    """A config, as the overrides that would set the same keys."""
    if "actor_rollout_ref" not in document.data:
        document = _inheriting(document, folder, [])
    elif others := [name for name in _defaults(document) if not _VERL_DEFAULTS.fullmatch(name)]:
        launch.doubts.append(
            f"{document.place(())} inherits from {others[0]} through Hydra, which audit does not follow. "
            "Give the output of `--cfg job`."
        )
    words = list(_overrides(document.data, ""))
    if joined := next(filter(None, map(_KEY_AS_TEXT.match, words)), None):
        raise InputError(
            f"{document.place(())}: a no-break space (U+00A0) follows '{joined[1]}:', which makes that line "
            "one text. Replace it with a plain space."
        )
    return words


def _named(launch: Launch, flag: str) -> tuple[Document, Path] | None:
    if (name := launch.value(flag)) is None:
        return None
    text, path = launch.files.get(name), launch.locate(name)
    if text is not None and not text.startswith("$("):
        return parse_yaml(text, name, allow_blank_values=True), launch.folder
    if text is None and path and path.suffix.lower() in (".yaml", ".yml", ".json"):
        return read_yaml(path, allow_blank_values=True), path.parent
    _doubt(launch, flag, "is no YAML file that audit can find")
    return None


def _doubt(launch: Launch, flag: str, problem: str) -> None:
    launch.doubts.append(
        f"{launch.source} takes settings from {flag} {launch.value(flag)}, which {problem}, so they were "
        "audited as unset. Give them in --trainer-args or --rollout-args."
    )


def _flags(settings: dict[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, bool):
            yield f"--{key}" if value else f"--no-{key}"
        elif isinstance(value, list):
            yield from [f"--{key}", *map(str, value)] * bool(value)
        elif value is not None:
            yield f"--{key}={json.dumps(value) if isinstance(value, dict) else value}"


def _defaults(document: Document) -> list[str]:
    parents = document.data.get("defaults") or []
    return list(map(str, parents if isinstance(parents, list) else [parents]))


def _inheriting(document: Document, folder: Path, seen: list[str]) -> Document:
    """With what a NeMo-RL config inherits through `defaults`."""
    seen.append(document.place(()))
    if len(seen) > MAX_CHAIN:
        raise InputError(
            f"{seen[0]} inherits from more than {MAX_CHAIN} files, or from itself. Check 'defaults'."
        )
    paths = [folder / name for name in _defaults(document)]
    bases = [_inheriting(read_yaml(path, allow_blank_values=True), path.parent, seen) for path in paths]
    return reduce(Document.merged, [*bases, document])


def _overrides(content: Any, key: str) -> Iterator[str]:
    if isinstance(content, dict):
        for name, value in content.items():
            yield from _overrides(value, f"{key}.{name}".lstrip("."))
    elif content is not None:
        yield f"{key}={content}"
