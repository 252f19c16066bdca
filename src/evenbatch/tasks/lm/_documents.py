"""Read a file of text or of records, as documents."""

import io
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from evenbatch._support.reading.columnar import is_columnar
from evenbatch._support.reading.records import csv_records, records_in
from evenbatch._support.reading.text import (
    BLOCK,
    Fault,
    Stream,
    blocks_of,
    checked_text,
    lines_of,
    opened,
    placed,
    shown,
    text_of,
    uncompressed_name,
)
from evenbatch.tasks.lm._fields import decoded
from evenbatch.tasks.lm._messages import is_message
from evenbatch.tasks.lm._records import KINDS, Passage, Records
from evenbatch.tasks.lm._token_records import Tokenized

_PASSAGE = 1 << 15  # characters. The tokenizer needs some hundred bytes for each.
_LAST_WORD_GAP = re.compile(r".*\w(?= \w)|.*\w(?=[\n\u3002\uff0c])", re.DOTALL)  # or, with no spaces, of a clause
_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)$", re.IGNORECASE)
_TABLE_NAME = re.compile(r"\.[ct]sv$", re.IGNORECASE)
_HEADER = re.compile(rb'(?:\xef\xbb\xbf)?("?\w*"?(?:[,;\t]"?\w+"?)+)\r?\n')


def passages_in(path: Path, records: Records, separator: str | None) -> Iterator[Passage | Tokenized]:
    with opened(path) as stream:
        if (placed_records := _records_in(stream, uncompressed_name(path.name), records.column)) is None:
            yield from _in_text(_chunks(text_of(stream)), separator)
            return
        for where, record in _with_bare_chat(placed_records):
            with placed(where):
                for document in records.documents(record):
                    if isinstance(document, Passage):
                        checked_text(document.text, 0)
                    plain = isinstance(document, Passage) and document.targets is None
                    yield from _in_text(iter([document.text]), None) if plain else [document]  # type: ignore[union-attr]


def _records_in(stream: Stream, name: str, column: str | None) -> Iterator[tuple[str, Any]] | None:
    """None for a file of plain text."""
    start = stream.peek(256)
    if is_columnar(stream):
        return records_in(stream, [])
    if column or re.match(rb'\W{0,8}\{\s*"\w+"\s*:', start) or _JSON_NAME.search(name):
        return records_in(stream, [column or "text"])
    names = set(re.findall(r"\w+", header[1].decode().lower())) if (header := _HEADER.match(start)) else set()
    return _rows(stream) if _TABLE_NAME.search(name) or any(map(names.issuperset, KINDS)) else None


def _with_bare_chat(records: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """A file that is one list of messages is one conversation."""
    for where, record in records:
        if where == "item 1" and is_message(record):
            yield "line 1", [record, *(message for _, message in records)]
        else:
            yield where, record


def _rows(stream: Stream) -> Iterator[tuple[str, dict[str, Any]]]:
    head = next(blocks := blocks_of(text_of(stream)), "")
    kind = next((kind for kind in KINDS if csv_records(io.StringIO(head), kind)), None)
    if kind is None and head.strip():
        header = shown(head.strip().splitlines()[0])
        raise Fault(f'no column is "text", "messages" or another that is known, in {header}. Name one with --column.')
    for where, row in csv_records(lines_of(chain([head], blocks)), kind or ["text"]) or ():
        for name in ("prompt", "completion", "chosen"):  # each may be text, or messages as JSON
            if re.match(r'\[?\s*\{\s*"(role|content|from)"', row.get(name, "")):
                row[name] = decoded(row[name])
        yield where, row


def _chunks(text: io.TextIOWrapper) -> Iterator[str]:
    line = 1
    while chunk := text.read(BLOCK):
        if line == 1 and "\0" in chunk[:1024]:
            raise Fault("it is not text. Pass text files, or JSON Lines.")
        yield checked_text(chunk, line, "lines")
        line += chunk.count("\n")


def _in_text(chunks: Iterator[str], separator: str | None) -> Iterator[Passage]:
    """Split at each separator. A long document is cut between words, where that does not change its tokens."""
    held, first, margin = "", True, len(separator or "")
    for chunk in chain(chunks, [None]):
        *ended, held = (held + (chunk or "")).split(separator) if separator else [held + (chunk or "")]
        for number, text in enumerate([*ended, held]):
            last, start = number < len(ended) or chunk is None, 0
            while len(text) - start > _PASSAGE + margin:
                gap = _LAST_WORD_GAP.match(text, start, start + _PASSAGE)
                end = gap.end() if gap else start + _PASSAGE
                yield Passage(text[start:end], first, last=False)
                start, first = end, False
            held = text[start:]
            if last:
                if held.strip() or not first or not separator:  # blank text between separators is no document
                    yield Passage(held, first)
                held, first = "", True
