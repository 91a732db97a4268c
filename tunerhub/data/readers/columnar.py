"""Parquet and Arrow files."""

from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from tunerhub.data.readers.request import Request
from tunerhub.data.rows import Row
from tunerhub.errors import UserError, cause
from tunerhub.textfile import open_bytes


def read_parquet(request: Request) -> Iterator[Row]:
    import pyarrow.parquet  # Slow to import, and most runs don't need it.

    return _rows(request, lambda file: pyarrow.parquet.ParquetFile(file).iter_batches(1024))


def read_arrow(request: Request) -> Iterator[Row]:
    import pyarrow.ipc

    def batches(file: IO[bytes]) -> Iterable[Any]:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            return pyarrow.ipc.open_stream(file)
        reader = pyarrow.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))

    return _rows(request, batches)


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


def _rows(request: Request, batches: Callable[[IO[bytes]], Iterable[Any]]) -> Iterator[Row]:
    import pyarrow

    try:
        with open_bytes(request.path) as file:
            records = (record for batch in batches(file) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield Row(request.place(number, "row"), plain_row(record))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{request.label} is damaged or cut short ({cause(error)}).") from error
