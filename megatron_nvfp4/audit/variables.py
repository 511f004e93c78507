"""Reads variables as the libraries do, and reports those that they would misread or never read."""

import difflib
from collections.abc import Collection, Mapping

from megatron_nvfp4.audit.launch import RELEVANT_VARIABLE
from megatron_nvfp4.audit.report import Report
from megatron_nvfp4.targets import flashinfer, sglang, transformer_engine

KNOWN = (
    *transformer_engine.FIELD_VARIABLES.values(),
    transformer_engine.FAST_MATH,
    transformer_engine.FAST_ERROR,
    flashinfer.FOUR_OVER_SIX,
    flashinfer.USE_256,
    flashinfer.ERROR_MODE,
    flashinfer.FAST_ERROR,
    flashinfer.NO_FAST_MATH,
    flashinfer.NO_FAST_MATH_CUDA_ONLY,
    sglang.PER_TOKEN,
    sglang.WEIGHTS_ONLY,
    sglang.ONLINE_IGNORED,
    sglang.ONLINE_DENSE,
)
_YES = ("1", "true", "yes", "y", "on")
_NO = ("0", "false", "no", "n", "off")


class Variables:
    def __init__(self, env: Mapping[str, str], report: Report) -> None:
        self._env = env
        self._report = report

    def origin(self, name: str) -> str:
        return f"{name}={self._env[name]}" if name in self._env else f"{name} is unset"

    def exactly_one(self, name: str, reader: str) -> bool:
        """TransformerEngine's and FlashInfer's switches."""
        value = self._env.get(name, "0")
        if value != "1" and value.lower() not in (*_NO, ""):
            self._report.error(
                "variable-value",
                f"{self.origin(name)}: {reader} accepts only 1, so this does not switch it on. Set {name}=1.",
            )
        return value == "1"

    def sglang_switch(self, name: str) -> bool:
        value = self._env.get(name, "0").lower()
        if value not in (*_YES, *_NO):
            self._report.error(
                "variable-value", f"{self.origin(name)}: SGLang stops at this value. Use 1 or 0."
            )
        return value in _YES

    def one_of(self, name: str, choices: Collection[str], default: str, reader: str) -> str:
        """Choices in capitals are matched in any case, as the libraries do with the error mode."""
        if name not in self._env:
            return default
        value = self._env[name]
        meant = next((choice for choice in choices if choice.lower() == value.lower()), None)
        if meant is None or (meant != value and not meant.isupper()):
            self._report.error(
                "variable-value",
                f"{self.origin(name)}: {reader} stops at this value. Use exactly one of "
                f"{', '.join(choices)}.",
            )
        return meant or default

    def report_misspellings(self) -> None:
        for name in self._env:
            if name in KNOWN or not name.upper().startswith(("NVTE", "FLASHINFER", "SGLANG", "TRTLLM")):
                continue
            nearest = difflib.get_close_matches(name.upper(), KNOWN, n=1, cutoff=0.9)
            if nearest and nearest[0] not in self._env:
                self._report.warning(
                    "variable-name",
                    f"{name} looks like a misspelling of {nearest[0]}, which is unset. Rename it.",
                )


def mentions_nvfp4(env: Mapping[str, str] | None) -> bool:
    return any(
        "FP4" in name.removeprefix("MEGATRON_NVFP4")
        for name in env or {}
        if RELEVANT_VARIABLE.fullmatch(name)
    )
