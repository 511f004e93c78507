"""Parses Bash with tree-sitter.

Its grammar misreads a few spellings. So it is given a copy of equal length in which those are plain,
and all text is taken from the original.
"""

import re
import time
from bisect import bisect_left

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from megatron_nvfp4.errors import InputError

MAX_BYTES = 1024 * 1024
MAX_PARSE_SECONDS = 2
MAX_OPERATORS = 20_000  # the parser's memory is quadratic in the length of a pipeline
MAX_NODES = 250_000

_BASH = Language(tree_sitter_bash.language())
_MISREAD = re.compile(
    rb"(?P<comment>^[ \t]*#[^\n'\"]*$)|(?P<joins>(?:\\\n)+)|\\[\\ \t#;&()<>|]"
    rb"|(?<=[^\s;&|(){$<>])#|(?<=\\[ \t;&|()<>])#",
    re.MULTILINE,
)
_ENDS_WORD = b" \t\n;&|()<>"
_TWO_ASSIGNMENTS = re.compile(rb"[ \t]\w+\+?=")
_END_OF_LINE = re.compile(rb"[ \t]*(#.*)?\n")
_CHUNK = 1024


class Script:
    def __init__(self, text: str, source: str, *, numbered: bool = True) -> None:
        self.source, self._numbered = source, numbered
        self._original = f"{text}\n".encode(errors="replace")
        if sum(map(self._original.count, b"|({")) > MAX_OPERATORS:
            raise self._too_large(f"{MAX_OPERATORS:,} pipes and brackets")
        self._line_ends = [match.start() for match in re.finditer(b"\n", self._original)]
        self._deadline = time.thread_time() + MAX_PARSE_SECONDS
        self._copy = bytearray(self._original)
        for match in _MISREAD.finditer(self._original):
            self._make_plain(match)
        self.root = self._parse()
        while self._repair():
            self.root = self._parse()

    def text(self, node: Node) -> str:
        return self.between(node.start_byte, node.end_byte)

    def between(self, start: int, stop: int) -> str:
        return self._original[start:stop].decode(errors="replace")

    def place(self, node: Node) -> str:
        line = bisect_left(self._line_ends, node.start_byte) + 1
        return f"{self.source}:{line}" if self._numbered else self.source

    def first_error(self) -> Node | None:
        node = self.root
        while node.has_error and not node.is_error:
            inner = next((child for child in node.children if child.has_error), None)
            if inner is None:
                break
            node = inner
        return node if node.has_error else None

    def line_of(self, node: Node) -> str:
        start = self._original.rfind(b"\n", 0, node.start_byte) + 1
        return self.between(start, self._original.find(b"\n", node.start_byte))

    def indentation(self, node: Node) -> str:
        """The grammar leaves the first line's out of a heredoc."""
        return self.between(self._original.rfind(b"\n", 0, node.start_byte) + 1, node.start_byte)

    def _make_plain(self, match: re.Match[bytes]) -> None:
        start, stop = match.span()
        if match["joins"]:
            inside_word = start and self._copy[start - 1] not in _ENDS_WORD
            inside_word = inside_word and self._original[stop : stop + 1] not in _ENDS_WORD
            self._copy[start:stop] = (b"_" if inside_word else b" ") * (stop - start)
        elif not match["comment"] and not (match[0] == b"#" and self._copy[start - 1] in _ENDS_WORD):
            self._copy[start:stop] = b"%" * (stop - start)

    def _parse(self) -> Node:
        copy = bytes(self._copy)

        def read(offset: int, _: object) -> bytes:
            return copy[offset : offset + _CHUNK] if time.thread_time() < self._deadline else b""

        root = Parser(_BASH).parse(read).root_node
        if time.thread_time() >= self._deadline:
            raise self._too_large(f"{MAX_PARSE_SECONDS} seconds for parsing")
        if root.descendant_count > MAX_NODES:
            raise self._too_large(f"{MAX_NODES:,} parsed pieces")
        return root

    def _too_large(self, limit: str) -> InputError:
        return InputError(
            f"{self.source} passes the limit of {limit}. Audit the output of `env` from inside the job."
        )

    def _repair(self) -> bool:
        """Ends a comment at its line's end, even after a backslash, and a line of several assignments."""
        before = bytes(self._copy)
        for match in re.finditer(rb"#[^\n]*", self._original):
            end = match.end()
            if self._original[end - 1 : end] == b"\\" and self._copy[end] != ord("\n"):
                node = self.root.descendant_for_byte_range(end - 1, end)
                if node and node.type == "comment" and node.start_byte >= match.start():
                    self._copy[end - 1 : end + 1] = b" \n"
                    self._copy[end + 1 : end + 2] = self._copy[end + 1 : end + 2].replace(b"_", b" ")
        if _TWO_ASSIGNMENTS.search(before):
            pending = [self.root]
            while pending:
                children = (parent := pending.pop()).named_children
                pending += [child for child in children if child.named_child_count > 1 or child.is_error]
                for child in children if parent.type in ("command", "variable_assignments", "ERROR") else ():
                    rest = child.type == "variable_assignment" and _END_OF_LINE.match(before, child.end_byte)
                    if rest and (parent.is_error or child.end_byte < parent.end_byte):
                        self._copy[rest.start() : rest.end()] = b";".ljust(len(rest[0]))
        return self._copy != before
