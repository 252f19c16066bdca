"""Read a file of plain text as passages, and any other as its records."""

import re
from collections.abc import Generator, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from evenbatch._support.reading.csv import named_rows
from evenbatch._support.reading.documents._fields import decoded
from evenbatch._support.reading.documents._messages import is_message
from evenbatch._support.reading.documents._passages import Passage, passages_of
from evenbatch._support.reading.documents._records import KINDS, Record
from evenbatch._support.reading.formats import Format, format_of
from evenbatch._support.reading.headers import header_naming
from evenbatch._support.reading.records import records_in
from evenbatch._support.reading.text import (
    BLOCK,
    Fault,
    Stream,
    blocks_of,
    checked_text,
    head_of,
    lines_of,
    opened,
    shown,
    text_of,
    uncompressed_name,
)

_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)$", re.IGNORECASE)
_TABLE_NAME = re.compile(r"\.[ct]sv$", re.IGNORECASE)
_COLUMN_NAME = re.compile(r"\w*")

Item = Passage | Record


def items_in(path: Path, column: str | None, separator: str | None) -> Generator[Item, None, None]:
    with opened(path) as stream:
        if (records := _records_in(stream, path, column)) is None:
            yield from passages_of(_chunks(stream), separator)
        else:
            yield from (Record(path, where, value) for where, value in _with_bare_chat(records))


def holds_records(path: Path, column: str | None) -> bool:
    with opened(path) as stream:
        return _records_in(stream, path, column) is not None


def _records_in(stream: Stream, path: Path, column: str | None) -> Iterator[tuple[str, Any]] | None:
    """None for plain text. Prose can begin like a list or a table, so there the file's name has a say."""
    file_format, name = format_of(stream), uncompressed_name(path.name)
    if column or file_format.is_columnar or file_format is Format.JSON or _JSON_NAME.search(name):
        return records_in(stream, [column or "text"])
    return _rows(stream) if _TABLE_NAME.search(name) or _begins_with_a_header(stream) else None


def _begins_with_a_header(stream: Stream) -> bool:
    header = header_naming(head_of(stream), KINDS)
    if header is None or header.line > 1 or len(header.names) < 2 or header.dialect.spaced:
        return False
    return all(map(_COLUMN_NAME.fullmatch, header.names))


def _with_bare_chat(records: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """A file that is one list of messages is one conversation."""
    for where, record in records:
        if where == "item 1" and is_message(record):
            yield "line 1", [record, *(message for _, message in records)]
        else:
            yield where, record


def _rows(stream: Stream) -> Iterator[tuple[str, dict[str, Any]]]:
    blocks = blocks_of(text_of(stream))
    if not (head := next(blocks, "")).strip():
        return
    lines = lines_of(chain([head], blocks))
    if (header := header_naming(lines, KINDS)) is None:
        first = shown(head.strip().splitlines()[0])
        raise Fault(f'no column is "text", "messages" or another that is known, in {first}. Name one with --column.')
    for where, row in named_rows(header.dialect.rows(lines, header.line + 1), header.names):
        for name in ("prompt", "completion", "chosen"):  # each may be text, or messages as JSON
            if re.match(r'\[?\s*\{\s*"(role|content|from)"', row.get(name, "")):
                row[name] = decoded(row[name])
        yield where, row


def _chunks(stream: Stream) -> Iterator[str]:
    if not format_of(stream).is_text:
        raise Fault("it is not text. Pass text files, or JSON Lines.")
    line, text = 1, text_of(stream)
    while chunk := text.read(BLOCK):
        yield checked_text(chunk, line, "lines")
        line += chunk.count("\n")
