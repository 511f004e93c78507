"""The `math` reward: Math-Verify on a response's final answer, with numbers compared at their own scale."""

import re
from decimal import Decimal
from typing import Any

from math_verify import parse, verify
from math_verify.errors import TimeoutException
from math_verify.utils import timeout
from sympy import Expr, Float, Rational

_THINKING = re.compile(r"<(/?)think(?:ing)?>|\[(/?)THINK\]", re.IGNORECASE)
_ANSWER_LINE = re.compile(r"[#* ]*(?:final )?answer[* ]*:(.*\w.*)", re.IGNORECASE)
_RESTATED_QUESTION = re.compile(r"answer (?:to|for) (?:(?!\\boxed|\. ).){1,200}? is\b", re.IGNORECASE)
_EXPONENT_FORM = re.compile(r"(?<![\w.])([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]{1,3}(?![\w^]|\.[0-9])")
_DECIMALS, _SIGNIFICANT_DIGITS, _PRECISION = 6, 4, 15
_MOST_ZEROS = 1000


def same_answer(response: str, label: str, truncated: bool = False) -> float:
    answer = None if truncated else _after_thinking(response)
    if not answer or not answer.strip():
        return 0.0
    if line := _ANSWER_LINE.fullmatch(answer.strip().rpartition("\n")[2]):  # as DAPO's prompts ask for
        stated = line[1].strip("*. ")
        is_bare_latex = re.search(r"[\\^]", stated) and not re.search(r"\$|\\boxed|\\[(\[]", stated)
        answer = f"${stated}$" if is_bare_latex or stated == label.strip() else line[0]
    answer = _RESTATED_QUESTION.sub("answer is", answer)  # or its first number would be taken
    if _is_echo(answer, label):
        return 1.0
    label = _in_decimals(" ".join(label.split()))
    is_delimited = "$" in label.replace(r"\$", "")
    gold, given = parse(label if is_delimited else f"${label}$"), parse(_in_decimals(answer))
    try:
        return float(_same_value(gold, given))
    except TimeoutException:
        return 0.0


def _after_thinking(response: str) -> str | None:
    """None while a thought is open. A chat template may have opened the first in the prompt."""
    markers = list(_THINKING.finditer(response))
    if not markers:
        return response
    return response[markers[-1].end() :] if any(markers[-1].groups()) else None


def _is_echo(answer: str, label: str) -> bool:
    """Labels that are no valid LaTeX can still be repeated, alone or in the only box."""
    answer, label = (" ".join(text.split()).strip("$ ") for text in (answer, label))
    box = rf"\\boxed ?\{{ ?{re.escape(label)} ?\}}"
    return answer == label or (answer.count(r"\boxed") == 1 and re.search(box, answer) is not None)


def _in_decimals(text: str) -> str:
    """LaTeX would read the e of 2.5e-9 as Euler's number."""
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
