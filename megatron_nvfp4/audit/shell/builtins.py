"""The commands that change a shell's variables, and those whose output or status a script may build on.

Each returns whether it succeeds, or None where only a run can tell.
"""

import operator
import os
import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

from megatron_nvfp4.audit.shell.state import ASSIGNMENT, FROM_INSIDE, NAME, State, is_unknown

type Status = bool | None

DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
_NUMBER = re.compile(r"-?[0-9]{1,18}")
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def declare(state: State, words: list[str], arrays: dict[str, tuple[str, ...]] | None = None) -> Status:
    """`arrays` has the items of each word that reads `NAME=()`."""
    command, options = words[0], [word for word in words[1:] if word.startswith(("-", "+"))]
    on, off = ({letter for word in options if word[0] == sign for letter in word} for sign in "-+")
    if on & {*"fFp"}:
        return True
    if command != "export" and on & {*"nlui"}:
        state.doubt(f"uses `{command} {' '.join(options)}`, which audit does not follow. Assign plainly.")
    for word in (word for word in words[1:] if word not in options):
        assignment = ASSIGNMENT.fullmatch(word)
        name = assignment["name"] if assignment else word
        if not NAME.fullmatch(name):
            if is_unknown(word):
                state.doubt(f"declares {word}, which only a shell knows. Write it out, or {FROM_INSIDE}")
            continue
        if command not in ("export", "readonly") and "g" not in on:
            state.make_local(name)
        elif "n" not in on:
            state.make_lasting(name)
        if assignment:
            value = (arrays or {}).get(name, assignment["value"])
            state.assign(name, value, appends=bool(assignment["appends"]))
        if command == "export" or "x" in on | off:
            state.set_exported(name, not ("x" in off or (command == "export" and "n" in on)))
        if (command == "readonly" or "r" in on) and name in state.process.variables:
            state.process.variables[name] = state.process.variables[name]._replace(readonly=True)
    return True


def _unset(state: State, words: list[str]) -> Status:
    for name in words[1:]:
        if "-f" in words:
            state.process.functions.pop(name, None)
        elif NAME.fullmatch(name):
            state.assign(name, None)
        elif not name.startswith("-"):
            state.doubt(f"unsets {name}, which audit does not follow. Name each variable.")
    return True


def _set(state: State, words: list[str]) -> Status:
    for index, (previous, word) in enumerate(pairwise(words), 1):
        if word == "--" or (not word.startswith(("-", "+")) and not previous.endswith("o")):
            state.process.arguments = words[index + (word == "--") :]
            break
        if word == "allexport" or re.fullmatch(r"[-+]\w*a\w*", word):
            state.process.exports_all = (previous if word == "allexport" else word).startswith("-")
            if state.conditions:
                state.doubt("switches `set -a` under a condition that only a run decides. Use `export`.")
    return True


def _shift(state: State, words: list[str]) -> Status:
    count, arguments = (*words[1:], "1")[0], state.process.arguments
    known = arguments is not None and _NUMBER.fullmatch(count) and not state.conditions
    state.process.arguments = arguments[int(count) :] if known and arguments is not None else None
    return True


def _read(state: State, words: list[str]) -> Status:
    for name in filter(NAME.fullmatch, words[1:]):
        state.assign(name, f"${name}")
    return None


def _printf(state: State, words: list[str]) -> Status:
    if words[1:2] == ["-v"]:
        _read(state, ["", *words[2:3]])
    state.output.append("$(printf)")
    return True


def _let(state: State, words: list[str]) -> Status:
    return _read(state, ["", *NAME.findall(" ".join(word.partition("=")[0] for word in words[1:]))])


def _echo(state: State, words: list[str]) -> Status:
    plain = not re.fullmatch(r"-[neE]+", "".join(words[1:2]))
    state.output.append(f"{' '.join(words[1:])}\n" if plain else "$(echo)")
    return True


def _cat(state: State, words: list[str]) -> Status:
    for name in words[1:] or ["-"]:
        state.output.append(_or_unknown(state.input if name == "-" else small_file(state, name)))
    return True


def small_file(state: State, name: str) -> str | None:
    """A script may also print logs and data, which hold no settings."""
    path = None if name in state.launch.files else state.locate(name)
    if path and not (
        path.stat().st_size < 2**16 and os.access(path, os.R_OK) and path.read_bytes().isascii()
    ):
        return None
    return state.file_text(name)


def _tee(state: State, words: list[str]) -> Status:
    state.output.append(text := _or_unknown(state.input))
    for name in words[1:]:
        write_file(state, name, text, appends="-a" in words)
    return True


def write_file(state: State, name: str, text: str, *, appends: bool) -> None:
    text = (small_file(state, name) or "") + text if appends else text
    state.spend(text=text)
    state.launch.files[name] = text


def _or_unknown(text: str | None) -> str:
    return "$(cat)" if text is None else text


def _change_folder(state: State, words: list[str]) -> Status:
    state.process.folder = Path(os.path.normpath(state.process.folder / words[-1]))
    return True


def _print_path(state: State, words: list[str]) -> Status:
    path = os.path.normpath(state.process.folder / ("" if words[0] == "pwd" else words[-1]))
    state.output.append(str(Path(words[-1]).parent) if words[0] == "dirname" else path)
    return True


def test(words: list[str]) -> Status:
    match words:
        case ["!", *rest] if rest:
            return None if (status := test(rest)) is None else not status
        case _ if any(map(is_unknown, words)):
            return None
        case [] | [_] | ["-n", _]:
            return bool(words and words[-1])
        case ["-z", text]:
            return not text
        case [left, "=" | "==" | "!=" as sign, right]:
            return (left == right) != (sign == "!=")
        case [left, sign, right] if sign in _COMPARISONS and all(map(_NUMBER.fullmatch, (left, right))):
            return _COMPARISONS[sign](int(left), int(right))
    return None


def _test(state: State, words: list[str]) -> Status:
    status = test(words[1:-1] if words[0] == "[" else words[1:])
    return status if state.depends_on <= state.conditions else None


def _unfollowed(state: State, words: list[str]) -> Status:
    if words[0] == "alias" or "DEBUG" in words or "lastpipe" in words:
        state.doubt(f"uses `{' '.join(words[:2])}`, which audit does not follow. Remove it, or {FROM_INSIDE}")
    return True


BUILTINS: dict[str, Callable[[State, list[str]], Status]] = {
    **dict.fromkeys(DECLARATIONS, declare),
    **dict.fromkeys(("true", ":", "mkdir", "sleep", "wait", "ulimit", "umask"), lambda state, words: True),
    **dict.fromkeys(("read", "mapfile", "readarray", "getopts"), _read),
    **dict.fromkeys(("pwd", "dirname", "realpath", "readlink"), _print_path),
    **dict.fromkeys(("alias", "trap", "shopt"), _unfollowed),
    **dict.fromkeys(("test", "["), _test),
    "false": lambda state, words: False,
    "unset": _unset,
    "set": _set,
    "shift": _shift,
    "let": _let,
    "printf": _printf,
    "echo": _echo,
    "cat": _cat,
    "tee": _tee,
    "cd": _change_folder,
}
