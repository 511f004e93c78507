"""Splits a label or an answer of several parts, such as `$2$; $7$` or `(a) 4 (b) 9`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_FORMULA = re.compile(
    r"(?<!\\)\$\$?(.{1,2000}?)(?<!\\)\$\$?|\\\((.{1,2000}?)\\\)|(?<!\\)\\\[(.{1,2000}?)\\\]", re.DOTALL
)
_ITEM = re.compile(
    r"(?:(?<![^\s,;:$*{])|(?<=\\quad))(?:\\text(?:bf)?\{ ?)?"
    r"\(?([a-h]|i{1,3}|iv|vi?|[1-9])\)(?: ?\})?(?=[\s:$\\*]|(?<=\(\w\))\d)",
    re.IGNORECASE,
)
_LISTED = re.compile(r"(?:^ *|\b(?:part|question) )([a-h]|[1-9])[.:] ", re.IGNORECASE | re.MULTILINE)
_SEQUENCES = (list("abcdefgh"), list("123456789"), ["i", "ii", "iii", "iv", "v", "vi"])
_SEPARATOR = re.compile(
    r"(?<!\\);|(?<!\\),(?!\\!|\d{3}(?!\d))|\\\\|\\q?quad\b|\\text\{\s*,?\s*(?:and|or)\s*\}|\b(?:and|or)\b"
    r"|(?<![-+=*/\s]) *\n(?!\s*(?:[+=*/]|- ))|(?<!\\)&"
)
_NUMBERS = re.compile(r"-?[\d.]+(?:[ \t|]+[\d.]+)+")
_GROUPED_DIGITS = re.compile(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?")
_WIDE_PUNCTUATION = str.maketrans("\uff0c\u3001\uff1b\uff08\uff09", ",,;()")
_WORD = re.compile(r"\b(?!and\b|or\b)[a-z]{2,}\b", re.IGNORECASE)
_BRACKET = re.compile(r"([(\[{]|\\begin\b|\\langle\b)|[)\]}]|\\end\b|\\rangle\b")
_UNIT = re.compile(r"\s*(\\(text|mathrm|rm|circ|%)|\^)[^\d]*(\^\{?-?\d\}?[^\d]*)*")
_JOINING = re.compile(r"\s*(=|is|equals|[-+*/<>]|\\times|\\cdot|\\approx)\s*")


class Parts(NamedTuple):
    texts: list[str]
    ordered: bool = False


def split_parts(text: str) -> Parts:
    """Lettered or numbered parts, and those on lines of their own, have an order."""
    if items := listed_items(text):
        return Parts(items, ordered=True)
    text = text.translate(_WIDE_PUNCTUATION)
    if _NUMBERS.fullmatch(bare := text.strip()) and not _GROUPED_DIGITS.fullmatch(bare):
        return Parts(re.split(r"[ \t|]+", bare))
    formulas = list(boxes(text))
    formulas = formulas if len(formulas) > 1 else _formulas(text)
    texts = [part for formula in formulas or [text] for part in _at_top_level(formula)]
    return Parts(texts, ordered="\n" in text.strip())


def listed_items(text: str) -> list[str]:
    """Of a list that counts (a), (b), or (1), (2), or (i), (ii). A later list replaces an earlier one."""
    text = text.translate(_WIDE_PUNCTUATION)
    for pattern in (_ITEM, _LISTED):
        marks = list(pattern.finditer(text))
        names = [mark[1].lower() for mark in marks]
        for sequence in (sequence for sequence in _SEQUENCES if sequence[0] in names):
            first = len(names) - 1 - names[::-1].index(sequence[0])
            if len(names) - first > 1 and names[first:] == sequence[: len(names) - first]:
                ends = [mark.start() for mark in marks[first + 1 :]] + [len(text)]
                return [
                    _trimmed(text[mark.end() : end]) for mark, end in zip(marks[first:], ends, strict=True)
                ]
    return []


def boxes(text: str) -> Iterator[str]:
    """What each \\boxed{} holds, unless it holds another."""
    depth, start, box_depth = 0, None, 0
    for token in re.finditer(r"(\\(?:boxed|fbox) ?)?\{|\\.|\}", text):
        if token[1]:
            start, box_depth = token.end(), depth
        depth += 1 if token[1] else {"{": 1, "}": -1}.get(token[0], 0)
        if start is not None and depth == box_depth:
            yield text[start : token.start()]
            start = None


def _formulas(text: str) -> list[str]:
    """Those between delimiters. `$x$ = $5$` is one, and so is a number with its unit."""
    found: list[str] = []
    end = 0
    for match in _FORMULA.finditer(text):
        formula, between, end = match[match.lastindex or 0], text[end : match.start()], match.end()
        if found and _JOINING.fullmatch(between):
            found[-1] += re.sub("is|equals", "=", between) + formula
        elif found and not between.strip() and _UNIT.fullmatch(formula):
            found[-1] += formula
        else:
            found += [*_bare_numbers(between), formula]
    if _WORD.search(_FORMULA.sub(" ", text)):  # a sentence also names its variables: `$2^n$ for all $n$`
        found = [formula for formula in found if not re.fullmatch(r"\s*[A-Za-z]\s*", formula)] or found
    return found and [*found, *_bare_numbers(text[end:])]


def _bare_numbers(text: str) -> list[str]:
    """As in `2, $\\sqrt{3}$`."""
    return [
        part for part in _at_top_level(text) if re.fullmatch(r"-?[\d./]*\d", part) and part != text.strip()
    ]


def _at_top_level(text: str) -> list[str]:
    parts, start, depth, counted = [], 0, 0, 0
    for separator in _SEPARATOR.finditer(text):
        depth += sum(1 if one[1] else -1 for one in _BRACKET.finditer(text, counted, separator.start()))
        counted = separator.end()
        if depth == 0 and not (separator[0].endswith("quad") and _UNIT.fullmatch(text, counted)):
            parts.append(text[start : separator.start()])
            start = separator.end()
    return list(filter(None, map(_trimmed, [*parts, text[start:]])))


def _trimmed(part: str) -> str:
    part = re.sub(r"^(?:[\s:*]|\\[ ,;])+", "", part)
    while (shorter := re.sub(r"(?:\\[ ,;\\]|\\q?quad|[\s,;]|(?<!\\right)\.|\band)$", "", part)) != part:
        part = shorter
    return part
