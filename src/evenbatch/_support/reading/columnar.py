"""Read Parquet and Arrow with pyarrow, and give back the JSON that their rows were made from."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

from evenbatch._support.reading.formats import Format, format_of, stored_format
from evenbatch._support.reading.text import Fault, Stream, named

_BATCH_ROWS, _BATCH_BYTES = 256, 1 << 22
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')


@dataclass(frozen=True)
class Columnar:
    """An open file. `batches` may be called once, with the names of the columns to read, or None for all."""

    schema: Any
    batches: Callable[[list[str] | None], Iterator[Any]]


@contextmanager
def open_columnar(stream: Stream) -> Iterator[Columnar]:
    """pyarrow's errors inside the block become a `Fault`."""
    file_format = format_of(stream)
    with ExitStack() as stack:
        file: IO[bytes] = stream
        if not (stream.seekable() or file_format is Format.ARROW_STREAM):  # the other two are read from their ends
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file)
        yield stack.enter_context(_columns_of(file, file_format))


@contextmanager
def mapped_arrow(path: Path) -> Iterator[Columnar]:
    """An Arrow file whose batches point into the mapped file, and outlive the block. A `Fault` names the file."""
    import pyarrow

    with named(path), _columns_of(pyarrow.memory_map(str(path)), stored_format(path)) as columns:
        yield columns


@contextmanager
def _columns_of(file: Any, file_format: Format) -> Iterator[Columnar]:
    import pyarrow  # slow to import, and only these formats need it
    import pyarrow.parquet

    try:
        if file_format is Format.PARQUET:
            parquet = pyarrow.parquet.ParquetFile(
                file, arrow_extensions_enabled=True, pre_buffer=False, buffer_size=_BATCH_BYTES // 4
            )
            yield Columnar(parquet.schema_arrow, lambda names: _parquet_batches(parquet, names))
        elif file_format is Format.ARROW:
            arrow = pyarrow.ipc.open_file(file)
            batches = map(arrow.get_batch, range(arrow.num_record_batches))
            yield Columnar(arrow.schema, lambda names: _arrow_batches(batches, names))
        else:
            streamed = pyarrow.ipc.open_stream(file)
            yield Columnar(streamed.schema, lambda names: _arrow_batches(streamed, names))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
        kind = "Parquet" if file_format is Format.PARQUET else "Arrow"
        reason = str(error).partition("\n")[0].rstrip(".")
        raise Fault(f"the {kind} data is damaged ({reason}). Copy or save it again.") from None


def _parquet_batches(parquet: Any, names: list[str] | None) -> Iterator[Any]:
    stored = sum(parquet.metadata.row_group(group).total_byte_size for group in range(parquet.num_row_groups))
    rows = _rows_at_a_time(parquet.metadata.num_rows, stored) * (1 if names is None else 16)
    for batch in parquet.iter_batches(rows, columns=names, use_threads=False):
        yield batch if names is None else batch.select(names)


def _rows_at_a_time(rows: int, size: int) -> int:
    """Fewer where rows are large, as they are with audio."""
    return min(max(_BATCH_BYTES * rows // max(size, 1), 1), _BATCH_ROWS)


def _arrow_batches(batches: Iterator[Any], names: list[str] | None) -> Iterator[Any]:
    for batch in batches:
        batch.validate(full=True)  # Arrow's offsets are used as they are stored
        yield batch if names is None else batch.select(names)


def columnar_records(stream: Stream) -> Iterator[dict[str, Any]]:
    with open_columnar(stream) as file:
        restorer = _Restorer(file.schema)
        for batch in file.batches(None):
            rows = _rows_at_a_time(len(batch), batch.nbytes)
            for start in range(0, len(batch), rows):
                for row in batch.slice(start, rows).to_pylist():
                    yield {field.name: restorer.restored(row[field.name], field.type) for field in file.schema}


class _Restorer:
    """Undoes what JSON goes through on its way into columns.

    Objects with different keys are stored either as JSON text, in the type `arrow.json`, or as one struct that has the
    keys of all, with nulls for those that an object lacks. In a file with the first, a null is one that was written.
    """

    def __init__(self, schema: Any) -> None:
        import pyarrow

        self._types = pyarrow.types
        self._nulls_are_written = any(_has_json(field.type) for field in schema)
        self._from_datasets = b"huggingface" in (schema.metadata or {})

    def restored(self, value: Any, kind: Any, in_object: bool = False) -> Any:
        if value is None:
            return None
        if _is_json(kind):
            return self._parsed(value)
        if self._types.is_struct(kind):
            fields = (field for field in kind if value[field.name] is not None or self._is_written_null(field.type))
            return {field.name: self.restored(value[field.name], field.type, True) for field in fields}
        if self._types.is_map(kind):
            return {key: self.restored(item, kind.item_type, True) for key, item in value}
        if isinstance(value, list) and hasattr(kind, "value_type"):
            if self._types.is_integer(kind.value_type):  # such as tokens, which are many
                return value
            return [self.restored(item, kind.value_type, in_object) for item in value]
        return _scalar(value, in_object)

    def _is_written_null(self, kind: Any) -> bool:
        return self._nulls_are_written or self._types.is_null(kind)

    def _parsed(self, text: str) -> Any:
        """`datasets` writes JSON with no white space, but stores a string that is itself valid JSON as it is."""
        if self._from_datasets and re.search(r"\s", _JSON_STRING.sub("", text)):
            return text
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return text


def _scalar(value: Any, in_object: bool) -> Any:
    """A reader of JSON turns 3 into 3.0 if another row has 2.5 there, and a date's text into a timestamp."""
    if isinstance(value, Decimal):
        value = float(value)
    if isinstance(value, float) and in_object and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return value.isoformat() if isinstance(value, date) else value


def is_numeric(kind: Any) -> bool:
    from pyarrow import types

    return types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)


def is_list(kind: Any) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def is_list_of_numbers(kind: Any) -> bool:
    return is_list(kind) and is_numeric(kind.value_type)


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _has_json(kind: Any) -> bool:
    return _is_json(kind) or any(_has_json(kind.field(at).type) for at in range(kind.num_fields))
