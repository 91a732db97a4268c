"""Parquet and Arrow files."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from tunerhub import libraries
from tunerhub.data.readers.request import Request
from tunerhub.data.rows import MAX_ROW_BYTES, Mark, Number, Place, Row, too_long
from tunerhub.errors import UserError, cause
from tunerhub.textfile import open_bytes, unique_keys

_MOST_BYTES = 2 * MAX_ROW_BYTES  # A token id may take eight bytes.
_BUFFER_BYTES = 1 << 16

_Batch = tuple[Any, int | None]
"""A batch of rows, and if reading can start with it, the index to start from."""


def read_parquet(request: Request) -> Iterator[Row]:
    parquet = libraries.require("pyarrow.parquet", f"reading {request.path}")

    def batches(file: IO[bytes]) -> Iterator[_Batch]:
        # Unbuffered, it would hold a whole group, which may be the whole file.
        reader = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        first_group, first = _start(request)
        for index in range(first_group, reader.num_row_groups):
            group = reader.metadata.row_group(index)
            # Parquet states its unpacked sizes, so a group whose average row is too long need not be unpacked.
            values = sum(group.column(column).num_values for column in range(group.num_columns))
            if group.num_rows and max(group.total_byte_size, 4 * values) > group.num_rows * _MOST_BYTES:
                raise too_long(request.place(first, "row"))
            for count, batch in enumerate(reader.iter_batches(256, row_groups=[index])):
                yield batch, None if count else index
            first += group.num_rows

    return _rows(request, batches)


def read_arrow(request: Request) -> Iterator[Row]:
    ipc = libraries.require("pyarrow.ipc", f"reading {request.path}")

    def batches(file: IO[bytes]) -> Iterable[_Batch]:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            return ((batch, None) for batch in ipc.open_stream(file))
        reader = ipc.open_file(file)
        return ((reader.get_batch(index), index) for index in range(_start(request)[0], reader.num_record_batches))

    return _rows(request, batches)


def _start(request: Request) -> Mark:
    """The index of a group of rows, and the number of its first."""
    return request.start or (0, 1)


def plain_row(record: dict[str, Any]) -> dict[str, Any]:
    return {column: _without_filler(value) for column, value in record.items()}


def _without_filler(value: Any) -> Any:
    """A column's objects all get the same keys, with null in those they lacked. Give each its own keys back."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _without_filler(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | str):
        return [_without_filler(item) for item in value]
    return value


def _small_parts(batch: Any) -> Iterator[Any]:
    """Slices of a batch that are either small or one row."""
    if batch.nbytes <= _MOST_BYTES or len(batch) <= 1:
        yield batch
    else:
        yield from _small_parts(batch.slice(0, len(batch) // 2))
        yield from _small_parts(batch.slice(len(batch) // 2))


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores values of mixed types, such as tool calls' arguments, as text of Arrow's JSON type."""
    if value is None:
        return None
    if getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value, parse_float=Number, object_pairs_hook=unique_keys)
    if isinstance(value, dict):
        return {key: _decoded(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    return value


def _row(record: dict[str, Any], with_json: dict[str, Any], place: Place) -> Row:
    try:
        decoded = {column: _decoded(record[column], kind) for column, kind in with_json.items()}
    except (ValueError, RecursionError) as error:
        return Row(place, {}, f"a value of the JSON type can't be read ({error})")
    return Row(place, plain_row(record) | decoded)


def _batch_rows(batch: Any, request: Request, number: int) -> Iterator[Row]:
    for part in _small_parts(batch):
        if part.nbytes > _MOST_BYTES:
            raise too_long(request.place(number, "row"))
        with_json = {field.name: field.type for field in part.schema if "arrow.json" in str(field.type)}
        for record in part.to_pylist():
            yield _row(record, with_json, request.place(number, "row"))
            number += 1


def _rows(request: Request, batches: Callable[[IO[bytes]], Iterable[_Batch]]) -> Iterator[Row]:
    import pyarrow

    try:
        with open_bytes(request.path) as file:
            _, number = _start(request)
            for batch, index in batches(file):
                for count, row in enumerate(_batch_rows(batch, request, number)):
                    yield row if count or index is None else row._replace(mark=(index, number))
                number += len(batch)
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{request.label} is damaged or cut short ({cause(error)}).") from error
