"""Checks a checkpoint's tensors against its declaration, reading only headers and scales."""

import json
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from megatron_nvfp4.audit.report import Report
from megatron_nvfp4.audit.side import Formats, describe_linears
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.text import MAX_JSON_BYTES
from megatron_nvfp4.models.shapes import Linear, ModelShapes

SCALE_BYTES_SCANNED = 256 * 2**20
_PACKED_TYPES = {"nvfp4": "U8", "mxfp8": "F8_E4M3"}
_NAN_BYTES = {"nvfp4": (b"\x7f", b"\xff"), "mxfp8": (b"\xff",)}


@dataclass(frozen=True)
class _Entry:
    path: Path
    dtype: str
    start: int
    size: int

    def read(self) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.start)
            return file.read(self.size)


class StoredTensors:
    """safetensors' own reader needs torch to hand out 8-bit floats, and the header is only JSON."""

    def __init__(self, folder: Path) -> None:
        self._entries = {
            name: entry for path in sorted(folder.glob("*.safetensors")) for name, entry in _index(path)
        }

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
            elif declared == "bf16" and types & {*_PACKED_TYPES.values()}:
                wrong.setdefault("excludes from quantization, but stores packed,", []).append(linear)
            elif declared == "nvfp4" and not all(self._has_scales(name) for name in _names(linear)):
                wrong.setdefault("lacks weight_scale or weight_scale_2 for", []).append(linear)
        for problem, linears in wrong.items():
            report.error(
                "stored-type",
                f"The checkpoint {problem} {describe_linears(linears, shapes)}. An engine will refuse it or "
                "compute garbage. Check that every file is there, correct the exclusions, or export again.",
            )

    def _has_scales(self, name: str) -> bool:
        return f"{name}.weight_scale" in self._entries and f"{name}.weight_scale_2" in self._entries

    def _check_outer_scales(self, linears: list[Linear], report: Report) -> None:
        fused: dict[tuple[str, str | None, int], dict[str, float]] = {}
        for linear in linears:
            for expert, name in enumerate(_names(linear)):
                entry = self._entries.get(f"{name}.weight_scale_2")
                if entry and (entry.dtype, entry.size) == ("F32", 4):
                    (scale,) = struct.unpack("<f", entry.read())
                    fused.setdefault((linear.engine_name, linear.module, expert), {})[name] = scale
        invalid = [
            name for scales in fused.values() for name, scale in scales.items() if not 0 <= scale < math.inf
        ]
        if invalid:
            report.error(
                "nan-scale",
                f"weight_scale_2 is NaN, infinite or negative in {_some(invalid)}, which ruins every output "
                "of those modules. Export again from finite weights.",
            )
        unequal = [" and ".join(scales) for scales in fused.values() if len(set(scales.values())) > 1]
        if unequal:
            report.error(
                "fused-scales",
                f"weight_scale_2 differs between {_some(unequal)}. The trainer quantizes gate and up (or q, "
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
            if any(map(entry.read().__contains__, patterns))
        ]
        if broken:
            report.error(
                "nan-scale",
                f"There are NaN scale bytes in {_some(broken)}, so every token routed there becomes NaN. "
                "Export again from finite weights.",
            )


def _names(linear: Linear) -> list[str]:
    return [linear.name_of(expert) for expert in range(linear.copies)]


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1:,} more)"


def _index(path: Path) -> Iterator[tuple[str, _Entry]]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, MAX_JSON_BYTES)))
        room = path.stat().st_size - 8 - length
        header.pop("__metadata__", None)
        for name, tensor in header.items():
            start, stop = tensor["data_offsets"]
            if not 0 <= start <= stop <= room:
                raise ValueError(f"{name} ends after the file does")
            yield name, _Entry(path, tensor["dtype"], 8 + length + start, stop - start)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}). Download or export it again, or pass only "
            "the JSON files as --checkpoint."
        ) from None
