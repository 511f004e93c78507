"""The one YAML reader: bounded, strict about repeated keys, and aware of line numbers.

Scalars follow YAML 1.2, where PyYAML follows 1.1: `1e-5` is a number, and `on`, `no` and `1:30` are text.
So is `007`, which may be an account. Validation converts text where the field calls for it.
"""

import re
from collections.abc import Callable, Iterator
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import yaml

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.document import Document, KeyPath
from megatron_nvfp4.files.text import read_text

MAX_BYTES = 256 * 1024
# These three are counted with aliases expanded.
MAX_VALUES = 50_000
MAX_CHARACTERS = 2**20
MAX_DEPTH = 32

_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_FLOAT = re.compile(r"[-+]?([0-9]{1,100}\.[0-9]*|\.[0-9]+|[0-9]{1,100}(?=[eE]))([eE][-+]?[0-9]+)?")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_STANDARD_TAG = "tag:yaml.org,2002:"
_TEXT, _PLAIN, _MERGE = (f"{_STANDARD_TAG}{name}" for name in ("str", "plain", "merge"))


def read_yaml(path: Path, *, allow_blank_values: bool = False) -> Document:
    return parse_yaml(read_text(path, MAX_BYTES), str(path), allow_blank_values=allow_blank_values)


def parse_yaml(text: str, source: str, *, allow_blank_values: bool = False) -> Document:
    """A key with nothing after it is refused by default: read as null, it would remove inherited settings."""
    data, lines = _load(text, (), allow_blank_values, lambda line: f"{source}:{line + 1}")
    if data is None:
        raise InputError(f"{source} is empty. It needs lines of the form 'key: value'.")
    if not isinstance(data, dict):
        raise InputError(f"{source}:1: expected lines of the form 'key: value'.")
    return Document(data, {**lines, (): source})


def parse_override(assignment: str) -> Document:
    """The document that `--set a.b=value` stands for. Apply it with `Document.merged`."""
    source = f"--set {assignment}"
    key, equals, text = assignment.partition("=")
    path = tuple(key.strip().split("."))
    if not (equals and all(path) and text.strip()):
        raise InputError(f"{source}: expected key=value, such as seed=1.")
    data, places = _load(text, path, False, lambda line: source)
    for part in reversed(path):
        data = {part: data}
    return Document(data, places | {path[:length]: source for length in range(len(path))})


def _load(
    text: str, above: KeyPath, allow_blank_values: bool, place: Callable[[int], str]
) -> tuple[Any, dict[KeyPath, str]]:
    """The data, and the place of each key. `place` describes a line, counted from zero."""
    try:
        if (root := _compose(text)) is None:
            return None, {}
        data = _Loader("").construct_document(root)
        lines = [(above, root.start_mark.line), *_key_lines(root, above, allow_blank_values)]
        return data, {path: place(line) for path, line in lines}
    except _Refusal as refusal:
        raise InputError(f"{place(refusal.args[0].line)}: {refusal.args[1]}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        problem = " ".join(filter(None, [error.context and f"{error.context},", error.problem]))
        remedy = "Check indentation and quotes."
        if "\\t" in problem:
            remedy = "Indent with spaces, not tabs."
        elif "\u00a0" in text:
            remedy = "Replace the file's no-break spaces (U+00A0) with plain ones."
        raise InputError(f"{place(line)}: not valid YAML: {problem}. {remedy}") from None
    except yaml.reader.ReaderError as error:
        where = place(text.count("\n", 0, error.position))
        raise InputError(f"{where}: holds a control character. Save the file as UTF-8 text.") from None


class _Refusal(Exception):
    """Valid YAML that we do not take. Its arguments are a mark and the message."""


class _Loader(yaml.SafeLoader):
    depth = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        return _PLAIN if kind is yaml.ScalarNode and implicit[0] else super().resolve(kind, value, implicit)

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Notes on each node how large it is with its aliases expanded, before anything expands them."""
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _Refusal(self.get_mark(), f"nested deeper than the limit of {MAX_DEPTH} levels.")
        is_alias = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if node.id == "scalar":
            node.size = (1, len(node.value), 0)
        elif not is_alias:
            inner = node.value if node.id == "sequence" else [part for pair in node.value for part in pair]
            values, characters, levels = zip((1, 0, 0), *(part.size for part in inner), strict=True)
            node.size = (sum(values), sum(characters), max(levels) + 1)
        limits = (MAX_VALUES, MAX_CHARACTERS, MAX_DEPTH)
        if not hasattr(node, "size") or any(map(int.__gt__, node.size, limits)):
            raise _Refusal(
                node.start_mark,
                f"with its aliases expanded, this passes the limit of {MAX_VALUES:,} values, "
                f"{MAX_CHARACTERS:,} characters or {MAX_DEPTH} levels. Remove aliases that repeat or "
                "contain themselves.",
            )
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        """Keys are always text, and none may be repeated."""
        node = super().compose_mapping_node(anchor)
        keys: dict[str, yaml.Node] = {}
        for index, (key, value) in enumerate(node.value):
            if not isinstance(key, yaml.ScalarNode):
                raise _Refusal(key.start_mark, "a key must be plain text.")
            if first := keys.get(key.value):
                problem = f"the key '{key.value}' is repeated (first on line {first.start_mark.line + 1})."
                raise _Refusal(key.start_mark, f"{problem} Keep one.")
            keys[key.value] = copy(key)  # its anchor may also serve as a value
            keys[key.value].tag = _MERGE if key.value == "<<" else _TEXT
            node.value[index] = (keys[key.value], value)
        return node

    def refuse_tag(self, node: Any) -> None:
        tag = node.tag.removeprefix(_STANDARD_TAG)
        raise _Refusal(node.start_mark, f"the tag '{tag}' is not supported. Write a plain value.")

    yaml_constructors: ClassVar[dict] = {
        None: refuse_tag,
        _TEXT: yaml.SafeLoader.construct_yaml_str,
        f"{_STANDARD_TAG}seq": yaml.SafeLoader.construct_yaml_seq,
        f"{_STANDARD_TAG}map": yaml.SafeLoader.construct_yaml_map,
        **dict.fromkeys(
            (f"{_STANDARD_TAG}{name}" for name in ("plain", "int", "float", "bool", "null")),
            lambda loader, node: _plain_scalar(loader.construct_scalar(node)),
        ),
    }


@lru_cache(maxsize=64)  # every recipe and family shares a few parents
def _compose(text: str) -> yaml.Node | None:
    return yaml.compose(text, _Loader)


def _key_lines(node: yaml.Node, above: KeyPath, allow_blank_values: bool) -> Iterator[tuple[KeyPath, int]]:
    entries: dict[str | int, tuple[yaml.Node, yaml.Node]] = {}
    if isinstance(node, yaml.SequenceNode):
        entries = {index: (item, item) for index, item in enumerate(node.value)}
    elif isinstance(node, yaml.MappingNode):
        entries = {key.value: (key, value) for key, value in node.value}
    for name, (key, value) in entries.items():
        if key is not value and (value.tag, value.value) == (_PLAIN, "") and not allow_blank_values:
            remedy = "Give it one, write null, or delete it."
            if getattr(node, "flow_style", False):
                remedy = "Inside {...} a comma ends a value, so quote a value that has one."
            raise _Refusal(key.start_mark, f"'{name}' has no value. {remedy}")
        yield (*above, name), key.start_mark.line
        yield from _key_lines(value, (*above, name), allow_blank_values)


def _plain_scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return text if text[0] == "0" and len(text) > 1 else int(text)
    return float(text) if _FLOAT.fullmatch(text) else text
