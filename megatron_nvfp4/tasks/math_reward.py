"""The `math` reward: Math-Verify on a response's final answer, with numbers compared at their own scale."""

import re
import threading
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from math_verify import parse, verify
from math_verify.errors import TimeoutException
from math_verify.utils import timeout
from sympy import Expr, Float, Rational, Set, Tuple

from megatron_nvfp4.tasks.answer_parts import Parts, boxes, listed_items, split_parts
from megatron_nvfp4.tasks.math_process import compare_in_helper
from megatron_nvfp4.tasks.thoughts import after_thinking

_ANSWER_LINE = re.compile(r"[#* ]*(?:final )?answer[* ]*:(.*\w.*)", re.IGNORECASE)
_RESTATED_QUESTION = re.compile(r"answer (?:to|for) (?:(?!\\boxed|\. ).){1,200}? is\b", re.IGNORECASE)
_EXPONENT_FORM = re.compile(r"(?<![\w.])([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]{1,3}(?![\w^]|\.[0-9])")
_DECIMALS, _SIGNIFICANT_DIGITS, _PRECISION = 6, 4, 15
_MOST_ZEROS = 1000
_GROUPED_DIGITS = re.compile(r"(?<![\d.^_])\d{1,3}(?:(?: |\\,)\d{3})+(?!\d)")


def same_answer(response: str, label: str, truncated: bool = False, in_thought: bool = False) -> float:
    answer = None if truncated else after_thinking(response, in_thought)
    if not answer or not answer.strip():
        return 0.0
    in_main_thread = threading.current_thread() is threading.main_thread()
    return float((is_right if in_main_thread else compare_in_helper)(answer, label))


def is_right(answer: str, label: str) -> bool:
    """Only for the main thread."""
    if line := _ANSWER_LINE.fullmatch(answer.strip().rpartition("\n")[2]):  # as DAPO's prompts ask for
        stated = line[1].strip("*. ")
        is_bare_latex = re.search(r"[\\^]", stated) and not re.search(r"\$|\\boxed|\\[(\[]", stated)
        answer = f"${stated}$" if is_bare_latex or stated == label.strip() else line[0]
    answer = _RESTATED_QUESTION.sub("answer is", answer)  # or its first number would be taken
    if _is_echo(answer, label):
        return True
    wanted = split_parts(label)
    if len(wanted.texts) < 2:
        joined = wanted.texts[0] if wanted.texts and label.count("$") >= 4 else label  # as of `$x$ = $5$`
        return not _lists_numbers(answer) and _is_equal(answer, joined)
    if any(_has_parts(given, wanted) for given in _readings(answer)):
        return True
    # Math-Verify compares sets, in which it also knows forms such as \pm 2.
    is_set = not wanted.ordered and len(set(wanted.texts)) == len(wanted.texts)
    return is_set and _is_equal(answer, ", ".join(wanted.texts), sets_only=True)


def _lists_numbers(answer: str) -> bool:
    """Math-Verify would add up the numbers of `4 9`, and take the last of `4 \\\\ 9`."""
    parts = split_parts(["", *boxes(answer)][-1]).texts
    return len(set(parts)) > 1 and all(re.fullmatch(r"-?[\d.]+", part) for part in parts)


def _readings(answer: str) -> Iterator[list[str]]:
    """The ways to take the answer as several parts, each a text that Math-Verify finds a value in."""
    boxed = list(boxes(answer))
    if items := listed_items(answer):
        yield [item if "$" in item or "boxed" in item or " " in item else f"${item}$" for item in items]
    stated = re.split(r"(?i)answers?(?: is| are|[* ]*:)\**", answer)[-1]
    for texts in (boxed[-1:], dict.fromkeys(boxed), boxed) if boxed else ([stated],):
        yield [f"${part}$" for text in texts for part in split_parts(text).texts]
    if boxed and re.fullmatch(r"[\d,]+", boxed[-1]):  # commas that could also group digits
        yield [f"${part}$" for part in boxed[-1].split(",")]


def _has_parts(given: list[str], wanted: Parts) -> bool:
    if len(given) != len(wanted.texts):
        return False
    left = list(given)
    for label in wanted.texts:
        choices = left[:1] if wanted.ordered else left
        match = next((part for part in choices if _is_echo(part, label) or _is_equal(part, label)), None)
        if match is None:
            return False
        left.remove(match)
    return True


def _is_equal(answer: str, label: str, sets_only: bool = False) -> bool:
    label = _in_decimals(" ".join(label.split()))
    is_delimited = "$" in label.replace(r"\$", "")
    gold, given = parse(label if is_delimited else f"${label}$"), parse(_in_decimals(answer))
    if sets_only and not (gold and isinstance(gold[0], Set | Tuple)):
        return False
    try:
        return _same_value(gold, given)
    except TimeoutException:
        return False


def _is_echo(answer: str, label: str) -> bool:
    """Labels that are no valid LaTeX can still be repeated, alone or in the only box."""
    answer, label = (" ".join(text.split()).strip("$ ") for text in (answer, label))
    box = rf"\\boxed ?\{{ ?{re.escape(label)} ?\}}"
    return answer == label or (answer.count(r"\boxed") == 1 and re.search(box, answer) is not None)


def _in_decimals(text: str) -> str:
    """LaTeX would read the e of 2.5e-9 as Euler's number, and 1 000 as a product."""
    text = _GROUPED_DIGITS.sub(lambda match: re.sub(r"\D", "", match[0]), text)
    return _EXPONENT_FORM.sub(lambda match: f"{Decimal(match[0]):f}", text)


def _same_value(gold: list[Any], given: list[Any]) -> bool:
    """Math-Verify rounds to a fixed number of decimals, which makes all small numbers equal."""
    zeros = _leading_zeros([*gold, *given])
    rounding = {"float_rounding": max(_DECIMALS, zeros + _SIGNIFICANT_DIGITS)}
    options = rounding | {"numeric_precision": _PRECISION + 2 * zeros}
    if verify(gold, given, **options):
        return True
    exact = _as_fractions(gold), _as_fractions(given)  # in binary, 6.1 * 10^24 is not 61 * 10^23
    return exact != (gold, given) and verify(*exact, **options)


@timeout(5)
def _leading_zeros(parsed: list[Any]) -> int:
    """After the decimal point of the smallest number that occurs, other than 0."""
    zeros = 0
    for part in (part for one in parsed if hasattr(one, "atoms") for part in one.atoms(Expr)):
        try:
            size = abs(part.evalf(_PRECISION)) if part.is_number else None
            if size is not None and size.is_Float and 0 < size < 1:
                zeros = max(zeros, -Decimal(str(size)).adjusted() - 1)
        except Exception:  # SymPy raises nearly anything for an expression that has no value
            continue
    return min(zeros, _MOST_ZEROS)


@timeout(5)
def _as_fractions(parsed: list[Any]) -> list[Any]:
    try:
        return [
            one.xreplace({x: Rational(str(x)) for x in one.atoms(Float)}) if hasattr(one, "atoms") else one
            for one in parsed
        ]
    except Exception:  # as above
        return parsed
