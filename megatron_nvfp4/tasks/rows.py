"""The rows of a JSONL file, a Parquet file or a Hugging Face data set, each with its place for messages."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_nvfp4.errors import InputError, suggest
from megatron_nvfp4.files.hub import HUB_PREFIX, hub_data_set, prompts_file
from megatron_nvfp4.files.text import read_text

MAX_BYTES = 2**30
MAX_UNPACKED_BYTES = 4 * 2**30
MAX_ROWS = 5_000_000
EXAMPLE = 'Each row is one object, such as {"prompt": "What is 2 + 3?", "label": "5"}.'

Rows = Iterator[tuple[str, dict[str, Any]]]


class WrittenFloat(float):
    """Remembers its spelling, so that the labels 0.10 and "0.10" are the same."""

    def __init__(self, text: str) -> None:
        self.text = text


def read_rows(source: str, subset: str | None, splits: Sequence[str]) -> Rows:
    """Of a data set, the first of `splits` that it has; with several to choose from, else its only one."""
    name = hub_data_set(source)
    if name or Path(source).expanduser().is_dir():
        return _data_set_rows(source, name, subset, splits)
    path = prompts_file(source)
    if not path.exists() and not path.suffix and source.count("/") == 1:
        raise InputError(f"There is no file {path}. For a data set on the hub, write {HUB_PREFIX}{source}.")
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 GiB. Use a part of it.")
    return _parquet_rows(path) if _is_parquet(path) else _json_rows(path)


def _is_parquet(path: Path) -> bool:
    try:
        if not path.is_file():  # a pipe can be read only once
            return False
        with path.open("rb") as file:
            start = file.read(4)
    except OSError:
        return False
    return start == b"PAR1" or (path.suffix.lower() == ".parquet" and not start.startswith(b"{"))


def _json_rows(path: Path) -> Rows:
    text = read_text(path, MAX_BYTES)
    if re.match(r"\s*\[\s*\{", text):
        raise InputError(
            f"{path} is one JSON array, and each row needs a line of its own. Convert it with: jq -c '.[]'"
        )
    # Not splitlines(): JSON strings may hold the other characters that it breaks at.
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line, parse_float=WrittenFloat, parse_int=_integer)
        except (json.JSONDecodeError, RecursionError) as error:
            cause = getattr(error, "msg", "too deep")
            raise InputError(f"{path}:{number}: this line is not valid JSON ({cause}). {EXAMPLE}") from None
        if not isinstance(row, dict):
            raise InputError(f"{path}:{number}: this line is not a JSON object. {EXAMPLE}")
        yield f"{path}:{number}", row


def _integer(text: str) -> int | str:
    return int(text) if len(text) < 4000 else text  # Python refuses to convert longer ones


def _parquet_rows(path: Path) -> Rows:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            _require_size(str(path), file.metadata.num_rows, sum(group.total_byte_size for group in groups))
            yield from _numbered(str(path), file.iter_batches(1024))
    except (ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is no readable Parquet file: {error}\nDownload or write it again."
        ) from None


def _data_set_rows(source: str, name: str | None, subset: str | None, splits: Sequence[str]) -> Rows:
    import datasets

    folder = Path(source).expanduser()
    try:
        if not name and any((folder / mark).exists() for mark in ("state.json", "dataset_dict.json")):
            found = datasets.load_from_disk(str(folder))
        else:
            found = datasets.load_dataset(name or str(folder.resolve()), subset)
    except Exception as error:  # it passes on the exceptions of many libraries
        reason = " ".join(str(error.__cause__ or error).split())[:400]
        raise InputError(f"Cannot load the data set {source}: {reason}\nCheck its name and subset.") from None
    if isinstance(found, dict):
        only = list(found) if len(found) == 1 and len(splits) > 1 else []
        split = next((split for split in (*splits, *only) if split in found), None)
        if split is None:
            raise InputError(f"{source} has no split '{splits[0]}'. {suggest(splits[0], map(str, found))}")
        source, found = f"{source} ({split})", found[split]
    _require_size(source, len(found), found.data.nbytes)
    return _numbered(source, found.with_format("arrow").iter(1024))


def _require_size(source: str, rows: int, size: int) -> None:
    if rows > MAX_ROWS or size > MAX_UNPACKED_BYTES:
        raise InputError(f"{source} passes the limit of {MAX_ROWS:,} rows or 4 GiB. Use a part of it.")


def _numbered(source: str, batches: Iterable[Any]) -> Rows:
    rows = (row for batch in batches for row in batch.to_pylist())
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, start=1))
