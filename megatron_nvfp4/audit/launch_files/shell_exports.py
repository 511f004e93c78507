"""Follows which of a script's variables reach the job that it starts."""

import re
from itertools import dropwhile

from megatron_nvfp4.audit.launch import RELEVANT_VARIABLE
from megatron_nvfp4.audit.launch_files.shell_words import ASSIGNMENT, DECLARATIONS

_PROGRAM = re.compile(r"(.*/)?(python[\d.]*|torchrun|srun|ray|deepspeed)")
_SERVERS = ("sglang", "vllm")
_KEYWORDS = ("then", "else", "do", "{")
# Only `env` writes these. Its values are unquoted, so they can look like commands.
_SET_BY_THE_SHELL = ("_=", "SHLVL=", "PWD=")
_START_NOTHING = ("wait", "sleep", "exit", "fi", "done", "}", "echo", "printf", "set", "unset", "source", ".")


class Exports:
    def __init__(self) -> None:
        self.starts_a_job = False
        self._exports_all = self._in_array = self._is_env_output = False
        self._exported: set[str] = set()
        self._unexported: dict[str, None] = {}
        self._since_last_command: dict[str, None] = {}

    def follow(self, command: list[str]) -> None:
        """One command, or one line of an array, whose items may be variables for `env`."""
        words = list(dropwhile(_KEYWORDS.__contains__, command))
        was_in_array = self._in_array
        for previous, word in zip(["", *words], words, strict=False):
            self._in_array = (word == "(" and previous.endswith("=")) or (self._in_array and word != ")")
        if not words or was_in_array or (words[0].endswith("=") and words[1:2] == ["("]):
            return
        if words[0] == "set":
            self._set_options(words[1:])
        elif words[0] in DECLARATIONS:
            exports = words[0] == "export" or any(re.fullmatch(r"-\w*x\w*", word) for word in words)
            self._declare(words[1:], exports)
        elif all(map(ASSIGNMENT.match, words)):
            self._is_env_output |= words[0].startswith(_SET_BY_THE_SHELL)
            self._declare(words, exports=False)
        elif words[0] not in _START_NOTHING:
            self._since_last_command.clear()
            program = next(word for word in words if not ASSIGNMENT.match(word))
            self.starts_a_job |= program in _SERVERS or any(map(_PROGRAM.fullmatch, words))
        if words[0] != "echo":  # handed on by hand, as in `env NAME=$NAME` or Ray's JSON
            for name in re.findall(r"\$\{?(\w+)", " ".join(words)):
                self._unexported.pop(name, None)

    def doubts(self, source: str) -> list[str]:
        mistakes = (
            (self._unexported, "without `export`", "Export them."),
            (self._since_last_command, "after the job has started", "Move them above its command."),
        )
        return [
            f"{source} sets {', '.join(names)} {how}, and was audited as if the job got them. {remedy}"
            for names, how, remedy in mistakes
            if names and self.starts_a_job and not self._is_env_output
        ]

    def _set_options(self, words: list[str]) -> None:
        for previous, word in zip(["", *words], words, strict=False):
            if word == "allexport" or re.fullmatch(r"[-+]\w*a\w*", word):
                self._exports_all = (previous if word == "allexport" else word).startswith("-")

    def _declare(self, words: list[str], exports: bool) -> None:
        for name in filter(RELEVANT_VARIABLE.fullmatch, (word.partition("=")[0] for word in words)):
            self._since_last_command[name] = None
            if exports or self._exports_all or name in self._exported:
                self._exported.add(name)
                self._unexported.pop(name, None)
            else:
                self._unexported[name] = None
