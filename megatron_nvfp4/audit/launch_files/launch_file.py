"""Reads variables and flags from what users have: shell lines, `env` output, `emit`'s JSON or Python."""

import json
import re
import shlex
from pathlib import Path

from megatron_nvfp4.audit.launch import Launch, Role
from megatron_nvfp4.audit.launch_files.config_files import (
    FRAMEWORK_KEYS,
    follow_config_flags,
    framework_overrides,
)
from megatron_nvfp4.audit.launch_files.python_script import read_python_script
from megatron_nvfp4.audit.launch_files.shell_script import read_shell
from megatron_nvfp4.audit.shell.syntax import MAX_BYTES
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.text import read_text
from megatron_nvfp4.files.yaml import read_yaml


def read_launch(path: Path | None, flags: str | None, role: Role | None = None) -> Launch | None:
    """One side's launch, from a file, from flags typed as one string, or from both."""
    if path is None and flags is None:
        return None
    launch = Launch(source="the flags") if path is None else _read_file(path, role)
    try:
        words = shlex.split(flags or "")
    except ValueError as error:
        raise InputError(f"Cannot split the flags {flags!r}: {error}.") from None
    if words and not any(word.startswith("-") or "=" in word for word in words):
        raise InputError(f"{flags!r} holds no flags. A file belongs in --trainer-env or --rollout-env.")
    launch.words += words
    follow_config_flags(launch, role)
    return launch


def _read_file(path: Path, role: Role | None) -> Launch:
    text = read_text(path, MAX_BYTES)
    launch = Launch(source=str(path), folder=path.parent)
    if path.suffix.lower() == ".py":
        read_python_script(text, launch)
    elif re.match(r'\s*\{\s*(["}]|$|\S+:)', text):
        _read_json(text, launch)
    elif re.search(rf"^({'|'.join(FRAMEWORK_KEYS)}):", text, re.MULTILINE) and "<<" not in text.replace(
        "<<:", ""
    ):
        launch.env = {}
        launch.words = framework_overrides(read_yaml(path, allow_blank_values=True), path.parent, launch)
    else:
        read_shell(text, launch, role)
    return launch


def _read_json(text: str, launch: Launch) -> None:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{launch.source}: not valid JSON: {error}.") from None
    # `emit --json`, Ray's runtime environment, or a plain mapping of variables.
    env = content.get("env", content.get("env_vars", content))
    args, files = content.get("args", []), content.get("files", {})
    plain = isinstance(env, dict) and not any(isinstance(value, dict | list) for value in env.values())
    if not (plain and isinstance(args, list) and isinstance(files, dict)):
        raise InputError(
            f'{launch.source}: expected {{"env": {{...}}, "args": [...]}}, or variables and values.'
        )
    launch.env = {name: str(value) for name, value in env.items()}
    launch.words = list(map(str, args))
    launch.files = {name: str(text) for name, text in files.items()}
