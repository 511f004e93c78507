"""Hydra's `a.b=value` settings. Whatever no reader takes stays among the words, to be reported as unread."""

import re
from dataclasses import replace

from megatron_nvfp4.audit.launch import Launch

_OVERRIDE = re.compile(r"\+*(?P<key>\w+\.[\w.-]+)=(?P<value>.*)|~(?P<deleted>[\w.]+)(=.*)?", re.DOTALL)
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
_MATTERS = re.compile(r"parallel|[te]p_size|dtype|precision|quant|fp[48]|bf16|is_mx|backend|\.name$")
_WITH_DEFAULT = re.compile(r"\$\{\w+:?-([\w.]+)\}")
_LONGEST_CHAIN = 8


class Overrides:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._taken: set[str] = set()
        self._unknown: dict[str, str] = {}
        values: dict[str, str] = {}
        for match in filter(None, map(_OVERRIDE.fullmatch, launch.words)):
            values[match["key"] or match["deleted"]] = (match["value"] or "").strip("'\"")
        for _ in range(_LONGEST_CHAIN):
            for key, value in values.items():
                if reference := _REFERENCE.fullmatch(value):
                    values[key] = values.get(reference[1], value)
        self._values = {key: value for key, value in values.items() if value not in ("", "null", "None")}

    def has_section(self, section: str) -> bool:
        return any(key.startswith(f"{section}.") for key in self._values)

    def peek(self, key: str) -> str | None:
        return self._values.get(key)

    def take(self, key: str) -> str | None:
        """A value that only a run knows counts as its default, or as unset."""
        self._taken.add(key)
        if "$" not in (value := self._values.get(key, "")):
            return value or None
        default = _WITH_DEFAULT.fullmatch(value)
        self._unknown[key] = default[1] if default else "unset"
        return default[1] if default else None

    def is_on(self, key: str) -> bool:
        return str(self.take(key)).lower() in ("true", "on", "yes", "1")

    def items(self, key: str) -> list[str]:
        """Of a list, written as `[a,b]`."""
        return re.findall(r"""[^\s,'"\[\]]+""", self.take(key) or "")

    def section(self, section: str) -> dict[str, str]:
        inside = [key for key in self._values if key.startswith(f"{section}.")]
        self._taken.update(inside)
        return {key.removeprefix(f"{section}."): self._values[key] for key in inside}

    def flags(self, section: str, *names: str) -> list[str]:
        """The named keys of a section, or all of them, as the flags that they stand for."""
        found = {name: self.take(f"{section}.{name}") for name in names or self.section(section)}
        switches = {"true": "--{}", "false": "--no-{}"}
        return [
            switches.get(value.lower(), "--{}={}").format(name, value)
            for name, value in found.items()
            if value is not None
        ]

    def side(self, words: list[str], env: dict[str, str], *sections: str, without: str = "") -> Launch:
        """`sections` hold this side's keys, apart from those that begin with `without`."""
        left = [
            f"{key}={value}"
            for key, value in self._values.items()
            if key not in self._taken and key.startswith(sections)
            if not (without and key.startswith(without))
        ]
        launch, doubts = self.launch, [*self.launch.doubts]
        # Of a whole section of an engine's options, most have no bearing.
        if unknown := [f"{key} as {value}" for key, value in self._unknown.items() if _MATTERS.search(key)]:
            doubts.append(
                f"{launch.source} has values that only a run knows. audit took {', '.join(unknown)}. "
                "Give the real ones in --trainer-args and --rollout-args."
            )
        return replace(launch, words=[*words, *left], env=(launch.env or {}) | env, doubts=doubts)

    def unknown_engine(self, name: str) -> Launch:
        doubt = (
            f"{self.launch.source} samples with {name}, and audit reads only SGLang's and vLLM's settings."
        )
        return replace(self.launch, words=[], env=None, doubts=[*self.launch.doubts, doubt])
