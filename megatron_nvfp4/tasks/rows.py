"""The rows of a file of prompts or of a data set, each with its place for messages."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.hub import HUB_PREFIX, hub_data_set, prompts_file
from megatron_nvfp4.files.text import read_text
from megatron_nvfp4.tasks.data_sets import open_split
from megatron_nvfp4.tasks.tables import Rows, Size, parquet_rows, parquet_size, table_rows

MAX_BYTES = 2**30
EXAMPLE = 'Each row is one object, such as {"prompt": "What is 2 + 3?", "label": "5"}.'

_ARROW = b"ARROW1", b"\xff\xff\xff\xff"
_NOT_BLANK = re.compile(r"\S")


class WrittenFloat(float):
    """Remembers its spelling, so that the labels 0.10 and "0.10" are the same."""

    def __init__(self, text: str) -> None:
        self.text = text


def read_rows(source: str, subset: str | None, splits: Sequence[str]) -> Rows:
    """Of a data set, the first of `splits` that it has; with several to choose from, else its only one."""
    if hub_data_set(source) or Path(source).expanduser().is_dir():
        name, split = open_split(source, subset, splits)
        return _file_rows(name, split) if isinstance(split, list) else table_rows(name, split)
    path = prompts_file(source)
    if not path.exists() and not path.suffix and source.count("/") == 1:
        raise InputError(f"There is no file {path}. For a data set on the hub, write {HUB_PREFIX}{source}.")
    return _file_rows(str(path), [path])


def _file_rows(source: str, paths: list[Path]) -> Rows:
    """All files are measured before the first row is parsed."""
    size, texts = Size(source), {}
    for path in paths:
        if path.is_file() and path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of 1 GiB. Use a part of it.")
        if _is_parquet(path, start := _first_bytes(path)):
            parquet_size(path, size)
        elif start.startswith(b"PK\x03\x04"):
            raise InputError(
                f"{path} is a compressed ZIP archive or a spreadsheet. Unpack it, or save it as CSV."
            )
        elif start.startswith(_ARROW):
            raise InputError(f"{path} is an Arrow file. Name its data set's folder, or save it as Parquet.")
        else:
            opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), open)
            texts[path] = text = read_text(path, MAX_BYTES, opener)
            size.add(0 if _is_csv(path) else text.count("}\n{"), len(text))
    for path in paths:
        if path not in texts:
            yield from parquet_rows(path)
        else:
            yield from (_csv_rows if _is_csv(path) else _json_rows)(path, texts.pop(path))


def _open_zstd(path: Path, mode: str) -> Any:
    from pyarrow import input_stream

    return input_stream(path, "zstd")


_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
}


def _first_bytes(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_file():  # a pipe can be read only once
            with path.open("rb") as file:
                return file.read(8)
    return b"{"


def _is_csv(path: Path) -> bool:
    return re.search(r"\.[ct]sv(\.(gz|bz2|xz|zst))?$", path.name.lower()) is not None


def _is_parquet(path: Path, start: bytes) -> bool:
    return start.startswith(b"PAR1") or (path.suffix.lower() == ".parquet" and not start.startswith(b"{"))


def _json_rows(path: Path, text: str) -> Rows:
    for line, value in _json_values(path, text):
        if isinstance(value, dict):
            yield f"{path}:{line}", value
        elif isinstance(value, list) and all(isinstance(row, dict) for row in value):
            yield from ((f"{path}:{line}, row {number}", row) for number, row in enumerate(value, start=1))
        else:
            raise InputError(f"{path}:{line}: this line is not a JSON object. {EXAMPLE}")


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each with the line that it starts on. It may go on over several."""
    decoder = json.JSONDecoder(parse_float=WrittenFloat, parse_int=_integer, object_pairs_hook=_object)
    line, start, end = 1, 0, 0
    while found := _NOT_BLANK.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = "too deep" if isinstance(error, RecursionError) else error
            raise InputError(f"{path}:{line}: this line is not valid JSON ({cause}). {EXAMPLE}") from None
        yield line, value


def _integer(text: str) -> int | str:
    return int(text) if len(text) < 4000 else text  # Python refuses to convert longer ones


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        for key in (key for key, value in pairs if value is not found[key] and value != found[key]):
            raise ValueError(f"the key {key!r} has two values")
    return found


def _csv_rows(path: Path, text: str) -> Rows:
    """Every cell stays text."""
    csv.field_size_limit(MAX_BYTES)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    records = (cells for cells in reader if "".join(cells).strip())
    try:
        columns = [name.strip() for name in next(records, [])]
        if len(set(filter(None, columns))) < len(list(filter(None, columns))):
            raise csv.Error("two columns have the same name")
        for cells in records:
            if len(cells) != len(columns):
                raise csv.Error(f"it has {len(cells)} cells, and the first line names {len(columns)} columns")
            yield f"{path}:{reader.line_num}", dict(zip(columns, cells, strict=True))
    except csv.Error as error:
        raise InputError(
            f"{path}:{reader.line_num}: this line is not valid CSV: {error}. Start with the columns' names, "
            "and quote each cell that holds the separator."
        ) from None
