"""What a shell holds at one point of a script.

What only a run can know stays as it was written, so a `$` or a backquote marks an unknown value.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from megatron_nvfp4.audit.launch import AUDITED_FLAG, Launch
from megatron_nvfp4.audit.shell.syntax import MAX_BYTES
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.text import read_text

MAX_STEPS = 150_000
CHARACTERS_PER_STEP = 500
NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
ASSIGNMENT = re.compile(rf"(?P<name>{NAME.pattern})(?P<appends>\+?)=(?P<value>.*)", re.DOTALL | re.ASCII)
FROM_INSIDE = "audit the output of `env` from inside the job."

type Conditions = frozenset[tuple[str, int]]
"""Branches that only a run can decide, each as its place and a serial number, negative for a skip."""


def is_unknown(text: str) -> bool:
    return "$" in text or "`" in text


class Variable(NamedTuple):
    value: str | tuple[str, ...] | None
    place: str = ""
    exported: bool = False
    withdrawn: bool = False
    """By `export -n`."""
    readonly: bool = False
    conditions: Conditions = frozenset()
    flag_conditions: Conditions = frozenset()
    """Those that decide an audited flag in it."""
    step: int = 0
    export_conditions: Conditions = frozenset()
    """Those that decide whether it is exported, which outlast a new value."""

    @property
    def items(self) -> tuple[str, ...]:
        return () if self.value is None else (self.value,) if isinstance(self.value, str) else self.value


@dataclass(kw_only=True)
class Process:
    """What a subshell copies."""

    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, Any] = field(default_factory=dict)
    arguments: list[str] | None = None
    """None: the script's own, which are unknown."""
    folder: Path
    exports_all: bool = False
    doubts: tuple[str, ...] = ()
    """What the way to this process may have lost."""


class Scope(dict[str, Variable | None]):
    """What a function's locals hide, or the assignments before one command."""

    for_one_command = False


class State:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.process = Process(folder=launch.folder.absolute())
        self.place = launch.source
        self.conditions: Conditions = frozenset()
        self.depends_on: Conditions = frozenset()
        self.flags_depend_on: Conditions = frozenset()
        """These two gather the conditions of the variables that one command reads."""
        self._given: tuple[Conditions, Conditions] = (frozenset(), frozenset())
        self.names_read: set[str] = set()
        self.hidden_by_locals: list[Scope] = []
        self.input: str | None = None
        self.output: list[str] = []
        self.steps = 0

    def spend(self, steps: int = 1, text: str = "") -> None:
        if len(text) > MAX_BYTES:
            raise InputError(f"{self.place}: a value grows past the limit of {MAX_BYTES // 1024:,} KiB.")
        self.steps += steps + len(text) // CHARACTERS_PER_STEP
        if self.steps > MAX_STEPS:
            raise InputError(
                f"{self.place}: the script passes the limit of {MAX_STEPS:,} steps. "
                f"Shorten it, or {FROM_INSIDE}"
            )

    def doubt(self, problem: str) -> None:
        self.launch.doubts.append(f"{self.place} {problem}")

    def begin_command(self) -> None:
        self.depends_on, self.flags_depend_on = self._given

    @contextmanager
    def passing_words_on(self) -> Iterator[None]:
        """What `eval`, a function or another shell runs depends on the words that it was given."""
        outer, self._given = self._given, (self.depends_on, self.flags_depend_on)
        try:
            yield
        finally:
            self._given = outer

    def read(self, name: str) -> Variable | None:
        self.names_read.add(name)
        if (variable := self.process.variables.get(name)) and variable.conditions:
            self.spend(len(variable.conditions) // 10)
            self.depends_on |= variable.conditions
            self.flags_depend_on |= variable.flag_conditions
        return variable

    def assign(self, name: str, value: str | tuple[str, ...] | None, *, appends: bool = False) -> None:
        old = self.process.variables.get(name, Variable(None))
        if old.readonly:
            self.doubt(f"changes {name}, which is read-only, so Bash refuses. Remove one of the two.")
            return
        conditions, flag_conditions = self.conditions | self.depends_on, self.flags_depend_on
        if conditions:
            text = " ".join((*Variable(value).items, *(() if appends else old.items)))
            self.spend(len(conditions | old.conditions) // 10, text[:MAX_BYTES])
            if AUDITED_FLAG.search(text):
                flag_conditions |= self.conditions
        if appends and value is not None:
            conditions, flag_conditions = conditions | old.conditions, flag_conditions | old.flag_conditions
            if isinstance(value, str) and not isinstance(old.value, tuple):
                value = (old.value or "") + value
                self.spend(len(value) // (20 * CHARACTERS_PER_STEP), value * (len(value) > MAX_BYTES))
            else:
                value = (*old.items, *Variable(value).items)
                self.spend(len(value) // CHARACTERS_PER_STEP)
        exported = value is not None and (old.exported or self.process.exports_all)
        if (value, exported) == (old.value, old.exported) and not (old.conditions or self.depends_on):
            conditions = flag_conditions = frozenset()  # the same on either branch
        withdrawn = old.withdrawn and not exported
        variable = Variable(
            value, self.place, exported, withdrawn, False, conditions, flag_conditions, self.steps
        )
        sets_export = value is None or self.process.exports_all
        export_conditions = self._export_conditions(old, exported) if sets_export else old.export_conditions
        self.process.variables[name] = variable._replace(export_conditions=export_conditions)

    def _export_conditions(self, old: Variable, exported: bool) -> Conditions:
        return self.conditions if exported != old.exported or old.export_conditions else frozenset()

    def set_exported(self, name: str, exported: bool) -> None:
        old = self.process.variables.get(name, Variable(None))
        self.process.variables[name] = old._replace(
            exported=exported,
            withdrawn=not exported,
            export_conditions=self._export_conditions(old, exported),
        )

    def environment(self) -> dict[str, Variable]:
        """With those that an undecided branch may have taken out, which have no value."""
        self.spend(len(self.process.variables) // 20)
        env = {}
        for name, variable in self.process.variables.items():
            if variable.export_conditions:
                variable = variable._replace(
                    value=variable.value if variable.exported else None,
                    conditions=variable.conditions | variable.export_conditions,
                )
            if (variable.exported or variable.export_conditions) and not isinstance(variable.value, tuple):
                env[name] = variable
        return env

    def locate(self, name: str) -> Path | None:
        return self.launch.locate(name, self.process.folder)

    def file_text(self, name: str) -> str | None:
        """Of a file that the script wrote, or that exists."""
        text = self.launch.files.get(name)
        if text is None and (path := self.locate(name)):
            text = read_text(path, MAX_BYTES)
        self.spend(text=text or "")
        return text

    def skips_the_rest(self) -> None:
        """After a `return` or `break` that may or may not run, what follows is undecided too."""
        self.conditions |= {(self.place, -self.steps)}

    @contextmanager
    def branch(self, undecided: bool) -> Iterator[None]:
        outer = self.conditions
        if undecided:
            self.spend(1 + len(outer) // 10)
            self.conditions |= {(self.place, self.steps)}
        try:
            yield
        finally:
            if undecided:
                self.conditions = outer | {each for each in self.conditions if each[1] < 0}

    @contextmanager
    def subshell(self) -> Iterator[None]:
        outer, conditions, hidden = self.process, self.conditions, self.hidden_by_locals
        self.spend((len(outer.variables) + len(outer.functions)) // 500)
        self.process = replace(outer, variables=dict(outer.variables), functions=dict(outer.functions))
        self.hidden_by_locals = [Scope()] if hidden else []
        try:
            yield
        finally:
            self.process, self.conditions, self.hidden_by_locals = outer, conditions, hidden

    @contextmanager
    def scope(self, *, for_one_command: bool = False) -> Iterator[None]:
        """Restores on leaving whatever `make_local` hid."""
        self.hidden_by_locals.append(Scope())
        self.hidden_by_locals[-1].for_one_command = for_one_command
        try:
            yield
        finally:
            for name, variable in self.hidden_by_locals.pop().items():
                self.process.variables.pop(name, None)
                if variable:
                    self.process.variables[name] = variable

    def make_lasting(self, name: str) -> None:
        """`X=1 f` leaves X changed if f exports it."""
        scope = next((scope for scope in reversed(self.hidden_by_locals) if name in scope), None)
        if scope is not None and scope.for_one_command:
            del scope[name]

    def make_local(self, name: str) -> None:
        if self.hidden_by_locals and name not in self.hidden_by_locals[-1]:
            old = self.hidden_by_locals[-1][name] = self.process.variables.get(name)
            if old and not old.exported:
                self.process.variables[name] = Variable(None)

    @contextmanager
    def captured(self) -> Iterator[list[str]]:
        outer, self.output = self.output, []
        try:
            yield self.output
        finally:
            self.output = outer
