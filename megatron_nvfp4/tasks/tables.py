"""The rows of Parquet files and Arrow tables, and how much they unpack to."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_nvfp4.errors import InputError

MAX_UNPACKED_BYTES = 4 * 2**30
MAX_ROWS = 5_000_000

Rows = Iterator[tuple[str, dict[str, Any]]]


@dataclass
class Size:
    """Of a source so far. It refuses to pass the limits."""

    source: str
    rows: int = 0
    unpacked_bytes: int = 0

    def add(self, rows: int, unpacked_bytes: int) -> None:
        self.rows, self.unpacked_bytes = self.rows + rows, self.unpacked_bytes + unpacked_bytes
        if self.rows > MAX_ROWS or self.unpacked_bytes > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{self.source} passes the limit of {MAX_ROWS:,} rows or 4 GiB unpacked. Use a part of it."
            )


def table_rows(source: str, data_set: Any) -> Rows:
    Size(source).add(len(data_set), data_set.data.nbytes)
    return _numbered(source, data_set.with_format("arrow").iter(1024))


def parquet_rows(path: Path) -> Rows:
    with _parquet_file(path) as file:
        yield from _numbered(str(path), file.iter_batches(1024))


def parquet_size(path: Path, size: Size) -> None:
    """The file's own figures count a repeated value once, so texts are measured by reading their indices."""
    texts = []
    with _parquet_file(path) as file:
        size.add(file.metadata.num_rows, 0)
        for group in range(file.num_row_groups):
            for number, column in enumerate(file.schema):
                chunk = file.metadata.row_group(group).column(number)
                size.add(0, max(chunk.total_uncompressed_size, chunk.num_values * max(column.length, 4)))
                if column.physical_type == "BYTE_ARRAY":
                    texts.append((group, number, chunk))
    indexed = {number for _, number, chunk in texts if chunk.has_dictionary_page}
    prefixed = {number for _, number, chunk in texts if "DELTA_BYTE_ARRAY" in chunk.encodings}
    with _parquet_file(path, read_dictionary=sorted(indexed - prefixed)) as file:
        for group, number, chunk in texts:
            if number in indexed | prefixed:
                size.add(0, -chunk.total_uncompressed_size)
                rows = 16 if number in prefixed else 65536  # shared prefixes are written out as they are read
                for batch in file.reader.iter_batches(rows, [group], [number]):
                    size.add(0, _text_bytes(batch.column(0)))


def _text_bytes(array: Any) -> int:
    from pyarrow import compute, types

    if types.is_dictionary(array.type):
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if types.is_struct(array.type):
        return sum(map(_text_bytes, array.flatten()))
    return _text_bytes(array.values) if types.is_nested(array.type) else array.nbytes


@contextmanager
def _parquet_file(path: Path, **options: Any) -> Iterator[Any]:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path, **options) as file:
            yield file
    except (ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is no readable Parquet file: {error}\nDownload or write it again."
        ) from None


def _numbered(source: str, batches: Iterable[Any]) -> Rows:
    rows = (
        dict(zip(batch.schema.names, cells, strict=True))
        for batch in batches
        for cells in zip(*map(_values, batch.columns), strict=True)
    )
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, start=1))


def _values(column: Any) -> list[Any]:
    """A float32 keeps its shortest spelling, and a time that Python cannot hold stays a number."""
    import pyarrow
    from pyarrow import types

    if (spelled := _retyped(column.type, types.is_float32, lambda _: pyarrow.string())) != column.type:
        column = column.cast(spelled).cast(
            _retyped(column.type, types.is_float32, lambda _: pyarrow.float64())
        )
    try:
        return column.to_pylist()
    except (OverflowError, ValueError):
        whole = {32: pyarrow.int32(), 64: pyarrow.int64()}
        return column.cast(
            _retyped(column.type, types.is_temporal, lambda kind: whole[kind.bit_width])
        ).to_pylist()


def _retyped(kind: Any, applies: Callable[[Any], bool], new: Callable[[Any], Any]) -> Any:
    import pyarrow

    def inner(field: Any) -> Any:
        return field.with_type(_retyped(field.type, applies, new))

    if pyarrow.types.is_struct(kind):
        return pyarrow.struct(map(inner, kind))
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(inner(kind.value_field))
    if pyarrow.types.is_large_list(kind):
        return pyarrow.large_list(inner(kind.value_field))
    return new(kind) if applies(kind) else kind
