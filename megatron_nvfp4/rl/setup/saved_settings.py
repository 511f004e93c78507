"""The settings that a resumed run starts from: its own, under what the present command says."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.document import Document, KeyPath
from megatron_nvfp4.files.settings import command_line_changes
from megatron_nvfp4.files.text import read_versioned_json
from megatron_nvfp4.rl.setup.config import RunConfig, config_files, load_run_config, merge_layers

COMMAND_LINE_NAME = "command_line.json"
_VERSION = 1

type Key = tuple[str, ...]


@dataclass(frozen=True)
class Requested:
    config: RunConfig
    command_line: frozenset[Key]
    """The keys that this command or an earlier one has set. They go on winning over a run config."""
    earlier: RunConfig | None = None
    kept: tuple[str, ...] = ()
    """Those of the earlier commands that a run config would otherwise decide, with their values."""


def requested_settings(
    saved: Path | None, config: str | os.PathLike[str] | None, overrides: Sequence[str], **options: str | None
) -> Requested:
    """`saved` is the run.yaml of the run or job that is resumed."""
    changes = command_line_changes(overrides, **options)
    named = frozenset(key for change in changes for key in leaves(change.data))
    if saved is None:
        return Requested(load_run_config(config, overrides, **options), named)
    record = saved.with_name(COMMAND_LINE_NAME)
    stored = read_versioned_json(record, _VERSION) if record.exists() else {}
    pinned = keys_in(stored, record)
    place: dict[KeyPath, str] = {(): str(saved)}
    earlier = merge_layers([*config_files(saved), Document({"job": stored.get("job", {})}, place)], [])
    hidden = pinned | ({("job", "config_json")} if ("model",) in pinned else set())
    files = [replace(file, data=_without(file.data, hidden)) for file in config_files(config)]
    # A second null would undo the first, since it removes the key.
    own = earlier.model_dump(exclude_defaults=True)
    repeated = {key for layer in (*files, *changes) for key in leaves(layer.data)}
    own = _without(own, {key for key, value in leaves(own).items() if value is None} & repeated)
    merged = merge_layers([Document(own, place), *files], changes)
    values = _shown(merged)
    kept = [
        f"{name}={_spelled(values[name])}"
        for key in sorted(pinned - named)
        if (name := ".".join(key)) in values
    ]
    return Requested(merged, pinned | named, earlier, tuple(kept) if files else ())


def command_line_record(keys: Iterable[Key], **more: Any) -> str:
    return json.dumps({"version": _VERSION, "keys": sorted(keys), **more}) + "\n"


def keys_in(record: dict[str, Any], path: Path) -> frozenset[Key]:
    try:
        return frozenset(tuple(map(str, key)) for key in record.get("keys", ()))
    except TypeError:
        raise InputError(f"{path} is damaged: 'keys' must list the paths of settings. Delete it.") from None


def differences(earlier: RunConfig, now: RunConfig) -> Iterator[str]:
    before, after = _shown(earlier), _shown(now)
    for name in before | after:
        if before.get(name) != after.get(name) and name != "recipe":  # a checkpoint has its own check of it
            yield f"{name} from {_spelled(before.get(name))} to {_spelled(after.get(name))}"


def leaves(data: dict[str, Any], above: Key = ()) -> dict[Key, Any]:
    found: dict[Key, Any] = {}
    for name, value in data.items():
        found |= leaves(value, (*above, name)) if isinstance(value, dict) else {(*above, name): value}
    return found


def _shown(config: RunConfig) -> dict[str, Any]:
    """Without the job's variables and arguments, which may hold keys."""
    values = config.model_dump(exclude={"job": {"trainer_env", "engine_env", "script_args", "engine_args"}})
    return {".".join(map(str, key)): value for key, value in leaves(values).items()}


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _without(data: dict[str, Any], keys: frozenset[Key] | set[Key], above: Key = ()) -> dict[str, Any]:
    return {
        name: _without(value, keys, (*above, name)) if isinstance(value, dict) else value
        for name, value in data.items()
        if (*above, name) not in keys
    }
