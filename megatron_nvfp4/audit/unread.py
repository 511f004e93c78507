"""Names the settings that look as if they change the numbers, and that no check reads."""

import re
from collections.abc import Collection

from megatron_nvfp4.audit.launch import OTHER_ENGINE, Launch, flag_name
from megatron_nvfp4.audit.report import Report
from megatron_nvfp4.audit.variables import KNOWN

_CHANGES_NUMBERS = re.compile(
    r"quant(?!ile)|fp[48]|int[48]|(?<![a-z])qat|torchao|modelopt|kitchen|mixed.precision|kv.cache.dtype"
    r"|moe.(runner.)?backend|NVTE_",
    re.IGNORECASE,
)
_LIBRARY_VARIABLE = re.compile(r"(NVTE|SGLANG|VLLM|FLASHINFER|TRTLLM|OPEN_TRAINING)_\w*(FP4|INT4|QUANT|QAT)")
_OFF = ("", "0", "false", "none", "null", "no", "off", "[]", "{}")
_NAMED = 8


def report_unread(launch: Launch, read: Collection[str], report: Report) -> None:
    """`read` has the flags that this side's checks understand."""
    for engine in filter(OTHER_ENGINE.fullmatch, launch.words[:3]):
        report.warning(
            "unread",
            f"{launch.source} starts {engine}, and audit reads only SGLang's and vLLM's settings. Compare "
            "that engine with the trainer yourself.",
        )
    names = [
        name
        for name, value in (launch.env or {}).items()
        if _LIBRARY_VARIABLE.match(name) and name not in KNOWN and value.lower() not in _OFF
    ]
    for word, following in zip(launch.words, [*launch.words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if not (word.startswith("--") or (equals and re.fullmatch(r"\+*[a-z][\w.]*", name))):
            continue
        if flag_name(name.partition(".")[0]) in read or re.match(r"--(no|sglang|speculative)[-_]", word):
            continue
        value = value if equals else "on" if following[:1] in ("", "-") else following
        keys_inside = " ".join(re.findall(r"""\b(\w++)["']?:""", value)) if value.startswith("{") else ""
        if _CHANGES_NUMBERS.search(f"{name} {keys_inside}") and value.lower() not in _OFF:
            names.append(name.lstrip("+"))
    if names := list(dict.fromkeys(names)):
        more = f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)
        report.warning(
            "unread",
            f"{launch.source} sets {', '.join(names[:_NAMED])}{more}, which audit does not read. That may "
            "change what this side computes, so compare it with the other side yourself.",
        )
