"""Bash's expansions: quotes, variables, arrays and command substitution."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from tree_sitter import Node

from megatron_nvfp4.audit.launch import AUDITED_FLAG
from megatron_nvfp4.audit.shell.state import NAME, State, Variable, is_unknown
from megatron_nvfp4.audit.shell.syntax import Script

_ESCAPE = re.compile(r"\\\n|\\(.)", re.DOTALL)
_ESCAPE_IN_QUOTES = re.compile(r'\\\n|\\([$`"\\])')
_ESCAPE_IN_HEREDOC = re.compile(r"\\\n|\\([$`\\])")
_PARAMETER = re.compile(
    r"(?P<length>#(?=\w))?(?P<name>\w+|[@*])(?:\[(?P<index>[@*]|\d{1,9})\])?(?P<operator>:?[-=+?]|$)",
    re.ASCII,
)
_SIMPLE = re.compile(r"(\s*)\$(\d|[@*]|\w+)(.*)", re.ASCII | re.DOTALL)
_BRACES = re.compile(r"\{(?=[^{}\s]*\})[^{}\s]*?(,|\.\.)")
_SUBSTITUTIONS = ("command_substitution", "process_substitution")
_EXPANSIONS = ("simple_expansion", "expansion", "arithmetic_expansion", *_SUBSTITUTIONS)


class _Piece(NamedTuple):
    text: str
    splits: bool = False


_NEXT_WORD = _Piece(" ", splits=True)


class Expander:
    def __init__(self, state: State, script: Script, output_of: Callable[[Node], str]) -> None:
        self._state, self._script, self._output_of = state, script, output_of

    def words(self, nodes: Iterable[Node]) -> list[str]:
        state, words = self._state, list[str]()
        for group in _touching(nodes):
            count, before, state.depends_on = len(words), state.depends_on, frozenset()
            if len(group) == 1 and group[0].type == "variable_assignment":
                words.append(self.text(group[0]))
            else:
                words += self._split(piece for node in group for piece in self._pieces(node))
            if state.depends_on and any(map(AUDITED_FLAG.match, words[max(count - 1, 0) : count + 1])):
                is_value = count and words[count - 1].startswith("-") and not _any_flag(words[count:])
                if is_value or group[0].type == "concatenation":
                    state.flags_depend_on |= state.depends_on
            state.depends_on |= before
        return words

    def text(self, node: Node | None) -> str:
        """Without splitting, as in an assignment."""
        return self._joined(self._pieces(node) if node else ())

    def heredoc(self, body: Node) -> str:
        return self._joined(self._inside(body, body.start_byte, body.end_byte, _ESCAPE_IN_HEREDOC, True))

    def matches(self, text: str, pattern: Node) -> bool | None:
        written = self._script.text(pattern)
        if is_unknown(text) or is_unknown(expanded := self.text(pattern)) or "(" in written:
            return None
        if {*"*?["} & {*expanded} and {*"'\"\\"} & {*written}:
            return None  # some of it is quoted and so no wildcard
        return fnmatchcase(text, expanded)

    def _joined(self, pieces: Iterable[_Piece]) -> str:
        text = "".join(piece.text for piece in pieces)
        self._state.spend(text=text)
        return text

    def _split(self, pieces: Iterable[_Piece]) -> list[str]:
        words: list[list[str]] = [[]]
        for text, splits in pieces:
            parts = re.split(r"[ \t\n]+", text) if splits else [text]
            self._state.spend(len(parts) - 1)
            for index, part in enumerate(parts):
                if index:
                    words.append([])
                if part or not splits:
                    words[-1].append(part)
        return [self._joined(map(_Piece, word)) for word in words if word]

    def _pieces(self, node: Node, quoted: bool = False) -> Iterator[_Piece]:
        kind, written = node.type, self._script.text(node)
        if kind == "raw_string" and not quoted:
            yield _Piece(written[1:-1])
        elif kind == "ansi_c_string":
            simple = written.isascii() and not re.search(r"\\[^\\'\"nrt]", written)
            yield _Piece(codecs.decode(written[2:-1], "unicode_escape") if simple else written)
        elif kind == "string":
            start = node.start_byte + len(written.partition('"')[0]) + 1
            pieces = list(self._inside(node, start, node.end_byte - 1, _ESCAPE_IN_QUOTES, True))
            # "${EMPTY[@]}" is no word at all.
            yield from pieces or [_Piece("")] * ("@" not in written)
        elif kind in _EXPANSIONS:
            for piece in self._expansion(node, written, quoted):
                self._state.spend(text=piece.text)
                yield piece
        elif "{" in written and kind != "variable_assignment" and self._expands_braces(node, written):
            yield _Piece(f"${written}")
        elif node.child_count:
            yield from self._inside(node, node.start_byte, node.end_byte, _ESCAPE, quoted)
        else:
            yield _Piece(_ESCAPE.sub(r"\1", written))

    def _expands_braces(self, node: Node, written: str) -> bool:
        plain = not ({*"'\"$\\"} & {*written}) and written.startswith("{")
        return bool(plain and _BRACES.match(written) and node.parent.type != "variable_assignment")  # type: ignore[union-attr]

    def _inside(
        self, node: Node, start: int, stop: int, escape: re.Pattern[str], quoted: bool
    ) -> Iterator[_Piece]:
        """The node's text from start to stop, with its parts expanded."""
        for child in [*node.named_children, None]:
            if child and (child.start_byte < start or child.type in ("string_content", "heredoc_content")):
                continue
            end = min(child.start_byte, stop) if child else stop
            if literal := escape.sub(r"\1", self._script.between(start, end)):
                yield _Piece(literal)
            if child:
                yield from self._pieces(child, quoted)
                start = child.end_byte

    def _expansion(self, node: Node, written: str, quoted: bool) -> Iterator[_Piece]:
        written = written.replace("\\\n", "")
        if node.type == "command_substitution":
            yield _Piece(written[: len(written) - len(written.lstrip())], not quoted)
            output = self._output_of(node).rstrip("\n")
            yield _Piece(written.lstrip()) if is_unknown(output) else _Piece(output, not quoted)
            return
        space = written[: len(written) - len(written.lstrip())]  # the grammar may include it
        if space:
            yield _Piece(space, not quoted)
        written, rest = written.lstrip(), ""
        if node.type == "simple_expansion" and (simple := _SIMPLE.fullmatch(written)):
            parameter, written, rest = _PARAMETER.match(simple[2]), f"${simple[2]}", simple[3]
        else:
            parameter = _PARAMETER.match(written[2:-1]) if node.type == "expansion" else None
        if parameter is None:
            self._state.names_read.update(NAME.findall(written))
        items = self._items(parameter) if parameter else None
        if parameter is None or items is None:
            yield _Piece(written + rest)
            return
        operator = parameter["operator"]
        if operator and any(map(is_unknown, items)):
            yield _Piece(written)
            return
        is_set = any(items) if ":" in operator else bool(items)
        if operator[-1:] in ("-", "=", "+") and is_set == operator.endswith("+"):
            start = node.start_byte + len(space) + 2 + parameter.end()
            escape = _ESCAPE_IN_QUOTES if quoted else _ESCAPE
            pieces = list(self._inside(node, start, node.end_byte - 1, escape, quoted))
            if operator.endswith("="):
                self._state.assign(parameter["name"], self._joined(pieces))
            plain = not quoted and not {*"'\"\\$"} & {*written[2:]}
            yield from (_Piece(piece.text, True) if plain else piece for piece in pieces)
        elif not operator.endswith("+"):
            separate = "@" in (parameter["index"], parameter["name"]) or not quoted
            for index, item in enumerate(items):
                if index:
                    yield _NEXT_WORD if separate else _Piece(" ")
                yield _Piece(item, not quoted)
        if rest:
            yield _Piece(rest)

    def _items(self, parameter: re.Match[str]) -> tuple[str, ...] | None:
        """Empty for an unset variable, and None for one that the script does not determine."""
        name, index, arguments = parameter["name"], parameter["index"], self._state.process.arguments
        variable: Variable | None
        if name in ("0", "BASH_SOURCE"):
            path = self._state.launch.locate(self._script.source)
            variable = Variable(str(path.absolute())) if path else None
        elif name == "PWD" and name not in self._state.process.variables:
            variable = Variable(str(self._state.process.folder))
        elif name in ("@", "*") or name.isdigit():
            variable = None if arguments is None else Variable(tuple(arguments))
            index = str(int(name[:9]) - 1) if name.isdigit() else name
        else:
            variable = self._state.read(name)
        if variable is None:
            return None
        items = variable.items if index in ("@", "*") else variable.items[int(index or 0) :][:1]
        if parameter["length"]:
            if any(map(is_unknown, items)):
                return None
            return (str(len(items if index in ("@", "*") else "".join(items))),)
        return items


def _any_flag(words: list[str]) -> bool:
    return any(word.startswith("--") for word in words)


def _touching(nodes: Iterable[Node]) -> Iterator[list[Node]]:
    """Nodes with no space between them are one word."""
    group: list[Node] = []
    for node in nodes:
        if node.type == "comment":
            continue
        if group and group[-1].end_byte != node.start_byte:
            yield group
            group = []
        group.append(node)
    if group:
        yield group
