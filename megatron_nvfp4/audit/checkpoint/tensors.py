"""Checks a checkpoint's tensors against its declaration, reading only headers and scales."""

import math
import struct
from collections.abc import Mapping

from megatron_nvfp4.audit.report import Report, Severity, some
from megatron_nvfp4.audit.side import Formats, describe_linears
from megatron_nvfp4.files.tensor_headers import FileTensor
from megatron_nvfp4.formats import FORMATS
from megatron_nvfp4.models.shapes import Linear, ModelShapes

SCALE_BYTES_SCANNED = 256 * 2**20
_PACKED_TYPES = {"nvfp4": "U8", "mxfp8": "F8_E4M3"}
_FLOAT_CODES = {"F64": "<d", "F32": "<f", "F16": "<e", "BF16": "<f"}
_NAN_BYTES = {"nvfp4": (b"\x7f", b"\xff"), "mxfp8": (b"\xff",)}


class StoredTensors:
    def __init__(self, entries: Mapping[str, FileTensor]) -> None:
        self._entries = entries

    def __bool__(self) -> bool:
        return bool(self._entries)

    def has_suffix(self, *suffixes: str) -> bool:
        return any(name.endswith(suffixes) for name in self._entries)

    def check(self, formats: Formats, shapes: ModelShapes, report: Report, *, thorough: bool) -> None:
        self._check_types(formats, shapes, report)
        packed = {linear: found for linear, found in formats.items() if found in _PACKED_TYPES}
        self._check_outer_scales([linear for linear in packed if packed[linear] == "nvfp4"], report)
        self._check_block_scales(packed, report, thorough)

    def _check_types(self, formats: Formats, shapes: ModelShapes, report: Report) -> None:
        wrong: dict[str, list[Linear]] = {}
        for linear, declared in formats.items():
            entries = [self._entries.get(f"{name}.weight") for name in _names(linear)]
            types = {entry.dtype for entry in entries if entry}
            if declared in _PACKED_TYPES and None in entries:
                wrong.setdefault(f"declares {declared}, but lacks packed weights, for", []).append(linear)
            elif declared in _PACKED_TYPES and types != {_PACKED_TYPES[declared]}:
                wrong.setdefault(f"declares {declared}, but stores {min(types)}, for", []).append(linear)
            elif declared in _PACKED_TYPES and {entry.shape for entry in entries if entry} != {
                (linear.rows, linear.columns // FORMATS[declared].codes_per_byte)
            }:
                wrong.setdefault("has weights of another shape than the model's for", []).append(linear)
            elif declared == "bf16" and types & {*_PACKED_TYPES.values()}:
                wrong.setdefault("excludes from quantization, but stores packed,", []).append(linear)
            elif declared == "nvfp4" and not all(self._has_scales(name) for name in _names(linear)):
                wrong.setdefault("lacks weight_scale or weight_scale_2 for", []).append(linear)
            elif declared in FORMATS and not self._block_scales_fit(linear, FORMATS[declared].block_size):
                wrong.setdefault("has block scales of the wrong shape or type for", []).append(linear)
        for problem, linears in wrong.items():
            report.error(
                "stored-type",
                f"The checkpoint {problem} {describe_linears(linears, shapes)}. An engine will refuse it or "
                "compute garbage. Check that every file is there, correct the exclusions, or export again.",
            )

    def check_input_scales(self, linears: list[Linear], severity: Severity, report: Report) -> None:
        names = [f"{name}.input_scale" for linear in linears for name in _names(linear)]
        scales = {name: _numbers(self._entries[name]) for name in names if name in self._entries}
        problems = {
            "is missing": [name for name in names if name not in scales],
            "is zero, negative, infinite or NaN": [
                name for name, numbers in scales.items() if not all(0 < each < math.inf for each in numbers)
            ],
        }
        for problem, faulty in problems.items():
            if faulty:
                report.add(
                    severity,
                    "input-scale",
                    f"{some(faulty)} {problem}, as happens to an expert that calibration never reached. An "
                    "engine with fixed activation scales then computes garbage there. Calibrate every "
                    "expert, or serve with per-token scales.",
                )

    def _has_scales(self, name: str) -> bool:
        return f"{name}.weight_scale" in self._entries and f"{name}.weight_scale_2" in self._entries

    def _block_scales_fit(self, linear: Linear, block: int) -> bool:
        """One byte for each block."""
        shape = (linear.rows, linear.columns // block)
        scales = filter(None, (self._entries.get(f"{name}.weight_scale") for name in _names(linear)))
        return all((one.shape, one.size) == (shape, math.prod(shape)) for one in scales)

    def _check_outer_scales(self, linears: list[Linear], report: Report) -> None:
        fused: dict[tuple[str, str | None, int], dict[str, float]] = {}
        for linear in linears:
            for expert, name in enumerate(_names(linear)):
                entry = self._entries.get(f"{name}.weight_scale_2")
                for scale in _numbers(entry)[:1] if entry else ():
                    fused.setdefault((linear.engine_name, linear.module, expert), {})[name] = scale
        invalid = [
            name for scales in fused.values() for name, scale in scales.items() if not 0 <= scale < math.inf
        ]
        if invalid:
            report.error(
                "nan-scale",
                f"weight_scale_2 is NaN, infinite or negative in {some(invalid)}, which ruins every output "
                "of those modules. Export again from finite weights.",
            )
        unequal = [" and ".join(scales) for scales in fused.values() if len(set(scales.values())) > 1]
        if unequal:
            report.error(
                "fused-scales",
                f"weight_scale_2 differs between {some(unequal)}. The trainer quantizes gate and up (or q, "
                "k and v) as one tensor, and engines may apply one scale to all. Export them together.",
            )

    def _check_block_scales(self, packed: Formats, report: Report, thorough: bool) -> None:
        scales = [
            (name, self._entries[name], _NAN_BYTES[number_format])
            for linear, number_format in packed.items()
            for module in _names(linear)
            for name in (f"{module}.weight_scale", f"{module}.weight_scale_inv")
            if name in self._entries
        ]
        total = sum(entry.size for _, entry, _ in scales)
        stride = 1 if thorough else max(math.ceil(total / SCALE_BYTES_SCANNED), 1)
        if stride > 1:
            report.note(f"One in {stride} block scale tensors was scanned for NaN. --thorough scans all.")
        broken = [
            name
            for name, entry, patterns in scales[::stride]
            if any(map(entry.read_bytes().__contains__, patterns))
        ]
        if broken:
            report.error(
                "nan-scale",
                f"There are NaN scale bytes in {some(broken)}, so every token routed there becomes NaN. "
                "Export again from finite weights.",
            )


def _numbers(scale: FileTensor) -> list[float]:
    """Of a tensor of a few scales. NaN stands for anything else, which no engine takes for one."""
    if scale.dtype not in _FLOAT_CODES or not 0 < scale.size <= 1024:
        return [math.nan]
    raw = scale.read_bytes()
    if scale.dtype == "BF16":  # the upper half of a float32
        raw = b"".join(b"\0\0" + raw[start : start + 2] for start in range(0, len(raw), 2))
    return [number for (number,) in struct.iter_unpack(_FLOAT_CODES[scale.dtype], raw)]


def _names(linear: Linear) -> list[str]:
    return [linear.name_of(expert) for expert in range(linear.copies)]
