"""Reads the variables and flags of a shell script, or of `env`'s output, without running it."""

import re
from collections.abc import Iterable
from itertools import groupby

from megatron_nvfp4.audit.launch import RELEVANT_VARIABLE, Launch
from megatron_nvfp4.audit.launch_files.shell_exports import Exports
from megatron_nvfp4.audit.launch_files.shell_words import (
    ASSIGNMENT,
    DECLARATIONS,
    expand,
    heredoc_end,
    split_words,
)
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.text import read_text

MAX_BYTES = 1024 * 1024

_LOOSE_ASSIGNMENT = re.compile(
    rf"^(\s*(?:export\s+)?{RELEVANT_VARIABLE.pattern})(?:\s+=\s*|:\s+|=\s+(?=\w+\s*$))"
)
_REDIRECTION = re.compile(r""">\s*(['"]?)([^\s'"]+)\1""")
_EMBEDDED = re.compile(rf'(?P<name>{RELEVANT_VARIABLE.pattern})(?:":\s*"?|=)(?P<value>[^",}}\s]*)')
_HOLDS_FLAGS = re.compile(r"(^|\s)--\w")
_OPENS_LONG_QUOTE = re.compile(r"""(=|\s)["'][^"']*$|["']\{""")
_EXPANDS_BEFORE_ASSIGNING = (*DECLARATIONS, "env")
_SEPARATORS = (";", "&&", "&", "||")
_LONGEST_QUOTE = 200  # lines
_MAX_SOURCED = 32
_FLAG_ARRAY = re.compile(r"^[ \t]*(\w+)\+?=\(\s*[\"']?--", re.MULTILINE)
_SBATCH_EXPORT = re.compile(r"#SBATCH\s+--export[=\s]")


class ShellReader:
    """Reads top to bottom and runs nothing, so both branches of an `if` count and the later one wins."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.env: dict[str, str] = {}
        self._texts: list[str] = []
        self._exports = Exports()

    def read(self, text: str) -> None:
        understood = self._read_lines(text, self.launch.source) or len(self._texts) > 1
        if not understood and any(line.strip()[:1] not in ("", "#") for line in text.split("\n")):
            raise InputError(
                f"{self.launch.source} holds no variables or flags. Write lines such as KEY=value."
            )
        only_flags = self.launch.words and not self.env and self.launch.words[0].startswith("--")
        self.launch.env = None if only_flags else self.env
        self._doubt_unused_arrays()
        self.launch.doubts += self._exports.doubts(self.launch.source)

    def _read_lines(self, text: str, source: str) -> bool:
        """Says whether they held a variable or a flag."""
        self._texts.append(text)
        lines = text.split("\n")
        index, understood = 0, False
        while index < len(lines):
            place = f"{source}:{index + 1}"
            line, words, index = _statement(lines, index)
            if _SBATCH_EXPORT.match(line):
                self._take_embedded(line, place)
                understood = True
            if words is None:
                if RELEVANT_VARIABLE.search(line):
                    raise InputError(f"{place}: a quote is never closed. Close it.")
                continue
            if (end := heredoc_end(words)) and not ASSIGNMENT.fullmatch(words[0]):
                index = self._take_heredoc(line, end, lines, index)
            for is_separator, command in groupby(words, key=_SEPARATORS.__contains__):
                if not is_separator:
                    self._take(list(command), place)
            bare = (expand(word, {}) for word in words)
            understood |= any(ASSIGNMENT.fullmatch(word) or word.startswith(("-", "+")) for word in bare)
        return understood

    def _source(self, name: str, place: str) -> None:
        if (path := self.launch.locate(name)) is None:
            self.launch.doubts.append(
                f"{place} sources a file that cannot be found without a shell, so what it sets is missing "
                "here. Write its path, or audit the output of `env` from inside the job."
            )
        elif len(self._texts) > _MAX_SOURCED:
            raise InputError(f"{place}: more than {_MAX_SOURCED} files are sourced. Does one source itself?")
        else:
            self._read_lines(read_text(path, MAX_BYTES), str(path))

    def _doubt_unused_arrays(self) -> None:
        if self._exports.starts_a_job:
            text = "\n".join(self._texts)
            used = set(re.findall(r"\$\{(\w+)\[", re.sub(r"(?m)^[ \t]*#.*", "", text)))
            for name in sorted(set(_FLAG_ARRAY.findall(text)) - used):
                self.launch.doubts.append(
                    f"{self.launch.source} fills {name} but never passes it on, and its flags were audited "
                    f'as if it did. Add "${{{name}[@]}}" to the command.'
                )

    def _take_heredoc(self, line: str, end: str, lines: list[str], start: int) -> int:
        stop = next((index for index in range(start, len(lines)) if lines[index].strip() == end), None)
        if stop is None or not (target := _REDIRECTION.search(line)):
            return start
        self.launch.files[target[2]] = "\n".join(lines[start:stop])
        return stop + 1

    def _take(self, words: list[str], place: str) -> None:
        self._exports.follow(words)
        if words[:1] in (["echo"], ["printf"]):
            return
        if words[0] in ("source", ".") and len(words) > 1:
            self._source(expand(words[1], self.env), place)
            return
        expanded: Iterable[str] = (_bounded(expand(word, self.env), place) for word in words)
        if words[0] in _EXPANDS_BEFORE_ASSIGNING:
            expanded = list(expanded)
        for previous, word in zip(["", *words], expanded, strict=False):
            if words[0] == "unset" or (previous == "-u" and RELEVANT_VARIABLE.fullmatch(word)):
                self.env.pop(word, None)
            elif assignment := ASSIGNMENT.fullmatch(word):
                self._assign(assignment["name"], assignment["value"], place, bool(assignment["appends"]))
            elif RELEVANT_VARIABLE.fullmatch(name := word.strip("{:")):
                if word not in self.env:
                    raise InputError(f"{place}: {name} has no value here. Write {name}=value, or plain JSON.")
            else:
                self._take_embedded(word, place)
                self._add_words(word)

    def _assign(self, name: str, value: str, place: str, appends: bool = False) -> None:
        if RELEVANT_VARIABLE.fullmatch(name):
            if "$" in value or "`" in value:
                raise InputError(
                    f"{place}: {name} is '{value}', which only a shell knows. "
                    "Write its value, or audit the output of `env` from inside the job."
                )
        else:
            self._take_embedded(value, place)
            if _HOLDS_FLAGS.search(value):
                self._add_words(value)
        self.env[name] = _bounded(self.env.get(name, "") + value, place) if appends else value

    def _take_embedded(self, text: str, place: str) -> None:
        """Ray and miles take variables as JSON, and Slurm as a list. NeMo-RL's overrides are read later."""
        if not text.lstrip("+").startswith("policy."):
            for match in _EMBEDDED.finditer(text):
                self._assign(match["name"], match["value"], place)

    def _add_words(self, word: str) -> None:
        """Scripts often keep several flags in one string."""
        if not _HOLDS_FLAGS.search(word) or re.match(r"--[\w.-]+=", word):
            self.launch.words.append(word)
            return
        words, unfinished = split_words(word)
        self.launch.words += word.split() if unfinished else [expand(part, {}) for part in words]


def _bounded(value: str, place: str) -> str:
    if len(value) > MAX_BYTES:
        raise InputError(f"{place}: a value grows past the limit of {MAX_BYTES // 1024:,} KiB.")
    return value


def _statement(lines: list[str], start: int) -> tuple[str, list[str] | None, int]:
    """The line at `start` with its continuations, its words, and the index of the next line."""
    words, rest = split_words(_LOOSE_ASSIGNMENT.sub(r"\1=", lines[start]))
    stop = line_stop = start + 1
    while rest and stop < len(lines):
        if stop == line_stop and rest.endswith("\\"):
            line_stop += 1
        # `env` prints values unquoted, so a stray quote there must not swallow the entries after it.
        elif (
            stop - line_stop >= _LONGEST_QUOTE
            or ASSIGNMENT.match(lines[stop].removeprefix("export "))
            or (stop == line_stop and not _OPENS_LONG_QUOTE.search("\n".join(lines[start:stop])))
        ):
            break
        more, rest = split_words(f"{rest}\n{lines[stop]}")
        words += more
        stop += 1
    if rest:
        return "\n".join(lines[start:line_stop]), None, line_stop
    return "\n".join(lines[start:stop]), words, stop
