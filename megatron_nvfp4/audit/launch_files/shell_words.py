"""Bash's words and quotes. shlex drops the quotes, which decide what is a separator and what expands."""

import re
from collections.abc import Mapping

ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)(?P<appends>\+?)=(?P<value>.*)", re.DOTALL)
DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")

_FLAGS = re.DOTALL | re.ASCII
_QUOTED = r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*+\""""
_REFERENCE = r"\$\w+|\$\{\w+\}"
_TOKEN = re.compile(
    rf"""\s+|\\\n|#[^\n]*|(?P<word>&&|[();&]|(?:[^\s'"\\();&]|{_QUOTED})++(?!['"\\]))|(?P<open>.+)""", _FLAGS
)
_HEREDOC = re.compile(rf"""{_QUOTED}|(?<!<)<<-?\s*['"]?([A-Za-z_]\w*)['"]?""", _FLAGS)
_SPECIAL = re.compile(rf"{_QUOTED}|{_REFERENCE}", _FLAGS)
_SPECIAL_IN_DOUBLE_QUOTES = re.compile(rf"""\\[$`"\\]|{_REFERENCE}""", _FLAGS)
_CONTINUATION = re.compile(r"\\\n|(\\.)", _FLAGS)


def split_words(text: str) -> tuple[list[str], str]:
    """The words as written, and the rest if a quote or a backslash leaves the last word unfinished."""
    tokens = list(_TOKEN.finditer(text))
    words = [_SPECIAL.sub(_joined, token["word"]) for token in tokens if token["word"]]
    return words, (tokens[-1]["open"] or "") if tokens else ""


def expand(word: str, env: Mapping[str, str]) -> str:
    """Without its quotes. A reference to a variable that `env` lacks stays as it is."""

    def meaning(match: re.Match[str]) -> str:
        text = match[0]
        if text[0] == '"':
            return _SPECIAL_IN_DOUBLE_QUOTES.sub(meaning, text[1:-1])
        if text[0] == "$":
            return env.get(text.strip("${}"), text)
        return text[1:-1] if text[0] == "'" else text[1]

    return _SPECIAL.sub(meaning, word)


def heredoc_end(words: list[str]) -> str | None:
    return next(filter(None, _HEREDOC.findall(" ".join(words))), None)


def _joined(match: re.Match[str]) -> str:
    return match[0] if match[0][0] == "'" else _CONTINUATION.sub(r"\1", match[0])
