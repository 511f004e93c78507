"""Reads a shell script, a list of `KEY=value` lines, or the output of `env`."""

import re

from megatron_nvfp4.audit.launch import RELEVANT_VARIABLE, Launch, Role
from megatron_nvfp4.audit.shell.job import read_script
from megatron_nvfp4.audit.shell.state import ASSIGNMENT
from megatron_nvfp4.errors import InputError

_LOOSE_ASSIGNMENT = re.compile(
    rf"^([ \t]*(?:export +)?{RELEVANT_VARIABLE.pattern})(?:[ \t]+=[ \t]*|:[ \t]+|= +(?=\w+[ \t]*$))",
    re.MULTILINE,
)
_ONLY_ENV_WRITES = re.compile(r"^(_=/|SHLVL=\d+$|PWD=/|BASH_FUNC_\w+%%=)", re.MULTILINE)
_ONLY_SCRIPTS_HAVE = re.compile(r"\A\s*#!|^export ", re.MULTILINE)
_BALANCED = re.compile(r"""(?:[^'"\\()`]|\\.|'[^']*'|"(?:[^"\\]|\\.)*+"|\([^()]*\)|`[^`]*`)*+""")


def read_shell(text: str, launch: Launch, role: Role | None) -> None:
    if "\0" in text or (_ONLY_ENV_WRITES.search(text) and not _ONLY_SCRIPTS_HAVE.search(text)):
        # `env` quotes nothing, and `env -0` ends each entry with a zero byte.
        entries = map(ASSIGNMENT.fullmatch, text.split("\0" if "\0" in text else "\n"))
        launch.env = {entry["name"]: entry["value"] for entry in entries if entry}
    else:
        strict = text if "<<" in text else _LOOSE_ASSIGNMENT.sub(r"\1=", text)
        if read_script(_without_stray_quotes(strict), launch, role):
            if strict != text:
                launch.doubts.append(
                    f"{launch.source} has an assignment with a space or a colon, which Bash does not take "
                    "for one. Write NAME=value."
                )
            return
    if launch.words and not launch.env:
        launch.env = None if launch.words[0].startswith("--") else {}
    is_blank = all(line.strip()[:1] in ("", "#") for line in text.split("\n"))
    if not (launch.env or launch.words or launch.doubts or is_blank or re.search(r"\w=|unset ", text)):
        raise InputError(f"{launch.source} holds no variables or flags. Write lines such as KEY=value.")


def _without_stray_quotes(text: str) -> str:
    """In a list of variables, as `env | grep` leaves it, a quote in one value must not swallow the next."""
    lines = text.split("\n")
    if not all(not line or (ASSIGNMENT.match(line) and not line.endswith("\\")) for line in lines):
        return text
    return "\n".join(
        line
        if RELEVANT_VARIABLE.search(line)
        or _BALANCED.fullmatch(line.partition(" #")[0])
        or _BALANCED.fullmatch(line)
        else ""
        for line in lines
    )
