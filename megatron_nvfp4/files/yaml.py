"""The one YAML reader: bounded, strict about repeated keys, and aware of line numbers.

Scalars follow YAML 1.2, where PyYAML follows 1.1: `1e-5` is a number, and `on`, `no` and `1:30` are text.
So is `007`, which may be an account. Validation converts text where the field calls for it.
"""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.document import Document, KeyPath
from megatron_nvfp4.files.text import read_text

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000  # counted with aliases expanded
MAX_DEPTH = 32

_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_FLOAT = re.compile(r"[-+]?([0-9]{1,100}\.[0-9]*|\.[0-9]+|[0-9]{1,100}(?=[eE]))([eE][-+]?[0-9]+)?")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_STANDARD_TAG = "tag:yaml.org,2002:"
_UNTAGGED = "?"


def read_yaml(path: Path, *, allow_blank_values: bool = False) -> Document:
    return parse_yaml(read_text(path, MAX_BYTES), str(path), allow_blank_values=allow_blank_values)


def parse_yaml(text: str, source: str, *, allow_blank_values: bool = False) -> Document:
    """A key with nothing after it is refused by default: read as null, it would remove inherited settings."""
    builder = _Builder(source, numbered=True, allow_blank_values=allow_blank_values)
    data = builder.parse(text, ())
    if data is None:
        raise InputError(f"{source} is empty. It needs lines of the form 'key: value'.")
    if not isinstance(data, dict):
        raise InputError(f"{source}:1: expected lines of the form 'key: value'.")
    return Document(data, {**builder.places, (): source})


def parse_override(assignment: str) -> Document:
    """The document that `--set a.b=value` stands for. Apply it with `Document.merged`."""
    source = f"--set {assignment}"
    key, equals, text = assignment.partition("=")
    path = tuple(key.strip().split("."))
    if not (equals and all(path) and text.strip()):
        raise InputError(f"{source}: expected key=value, such as seed=1.")
    builder = _Builder(source, numbered=False, allow_blank_values=False)
    data = builder.parse(text, path)
    for part in reversed(path):
        data = {part: data}
    return Document(data, builder.places | {path[:length]: source for length in range(len(path))})


class _Composer(yaml.SafeLoader):
    depth = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        quoted = kind is yaml.ScalarNode and not implicit[0]
        return f"{_STANDARD_TAG}str" if quoted else _UNTAGGED

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            problem = f"nested deeper than the limit of {MAX_DEPTH} levels"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


@lru_cache(maxsize=64)  # every recipe and family shares a few parents
def _compose(text: str) -> yaml.Node | None:
    return yaml.compose(text, _Composer)


class _Builder:
    def __init__(self, source: str, *, numbered: bool, allow_blank_values: bool) -> None:
        self.source = source
        self.numbered = numbered
        self.allow_blank_values = allow_blank_values
        self.places: dict[KeyPath, str] = {}
        self.values_seen = 0

    def parse(self, text: str, path: KeyPath) -> Any:
        try:
            root = _compose(text)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line if error.problem_mark else 0
            problem = " ".join(filter(None, [error.context and f"{error.context},", error.problem]))
            remedy = "Check indentation and quotes."
            if "\\t" in problem:
                remedy = "Indent with spaces, not tabs."
            elif "\u00a0" in text:
                remedy = "Replace the file's no-break spaces (U+00A0) with plain ones."
            raise InputError(f"{self._place(line)}: not valid YAML: {problem}. {remedy}") from None
        except yaml.reader.ReaderError as error:
            place = self._place(text.count("\n", 0, error.position))
            raise InputError(f"{place}: holds a control character. Save the file as UTF-8 text.") from None
        return None if root is None else self._build(root, path, 0)

    def _place(self, zero_based_line: int) -> str:
        return f"{self.source}:{zero_based_line + 1}" if self.numbered else self.source

    def _error(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self._place(node.start_mark.line)}: {problem}")

    def _count(self, node: yaml.Node, depth: int) -> None:
        self.values_seen += 1
        if self.values_seen > MAX_VALUES or depth > MAX_DEPTH:
            raise self._error(
                node,
                f"with its aliases expanded, this passes the limit of {MAX_VALUES:,} values or "
                f"{MAX_DEPTH} levels. Remove aliases that repeat or contain themselves.",
            )

    def _build(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self._count(node, depth)
        self.places.setdefault(path, self._place(node.start_mark.line))
        tag = node.tag.removeprefix(_STANDARD_TAG)
        if tag not in (_UNTAGGED, "str", "int", "float", "bool", "null", "seq", "map"):
            raise self._error(node, f"the tag '{tag}' is not supported. Write a plain value.")
        if isinstance(node, yaml.ScalarNode):
            return node.value if tag == "str" else _plain_scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self._build(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        mapping = {}
        for key, (key_node, value) in self._entries(node, depth).items():
            blank = value.tag == _UNTAGGED and value.value == ""
            if blank and not self.allow_blank_values:
                if getattr(node, "flow_style", False):
                    remedy = "Inside {...} a comma ends a value, so quote a value that has one."
                    raise self._error(key_node, f"'{key}' has no value. {remedy}")
                raise self._error(key_node, f"'{key}' has no value. Give it one, write null, or delete it.")
            self.places[(*path, key)] = self._place(key_node.start_mark.line)
            mapping[key] = self._build(value, (*path, key), depth + 1)
        return mapping

    def _entries(self, node: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, "'<<' merges mappings only. Point it at an anchored mapping.")
        written: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            self._count(key, depth)
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be plain text.")
            if key.value in written:
                first = written[key.value][0].start_mark.line + 1
                raise self._error(
                    key, f"the key '{key.value}' is repeated (first on line {first}). Keep one."
                )
            written[key.value] = (key, value)
        if "<<" not in written:
            return written
        _, merged = written.pop("<<")
        entries: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for base in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
            self._count(base, depth)
            for name, entry in self._entries(base, depth + 1).items():
                entries.setdefault(name, entry)
        return entries | written


def _plain_scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return text if text[0] == "0" and len(text) > 1 else int(text)
    return float(text) if _FLOAT.fullmatch(text) else text
