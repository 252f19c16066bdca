"""The one reader of records: JSON Lines, a JSON list, Parquet or CSV. The content decides, since names mislead."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from evenbatch._support.reading.csv import csv_records
from evenbatch._support.reading.parquet import is_parquet, parquet_database
from evenbatch._support.reading.text import LONGEST_LINE, Fault, Stream, blocks_of, lines_of, shown, text_of

_RECORDS = "one object a line, or one list"


def records_in(
    stream: Stream, columns: Sequence[str], document: re.Pattern[str] | None = None
) -> Iterator[tuple[str, Any]]:
    """Each record after its place, such as "line 3", "item 3" or "row 3". Only a JSON document is held whole.

    Parquet's lists and structs come as JSON's would, and CSV's cells as strings, under a header that names `columns`.
    A text whose start matches `document` is one JSON object, which comes as the only record, with "" for its place.
    """
    if is_parquet(stream):
        with parquet_database(stream) as database:
            names = [name for name, *_ in database.execute("FROM stored").description]
            rows = iter(database.fetchone, None)
            yield from ((f"row {at}", dict(zip(names, row, strict=True))) for at, row in enumerate(rows, 1))
        return
    head = next(blocks := blocks_of(text_of(stream)), "")
    blocks = chain([head], blocks)
    if document and document.match(head):
        yield "", document_of(blocks)
    elif not head.strip() or re.match(r"[\s\ufeff]*[\[{]", head):
        records, unit = json_records(blocks)
        yield from ((f"{unit} {number}", record) for number, record in records)
    elif under_header := csv_records(lines_of(blocks), columns):
        yield from under_header
    else:
        header, line = " and ".join(map(shown, columns)), 1 + head.removesuffix(head.lstrip()).count("\n")
        raise Fault(f"this is not valid JSON for a record, and no header names {header}. Correct it.", f"line {line}")


def json_records(blocks: Iterator[str]) -> tuple[Iterator[tuple[int, Any]], str]:
    """The numbered records of JSON Lines or of one JSON list, and whether a number is a "line" or an "item"."""
    head = next(blocks, "")
    blocks = chain([head], blocks)
    if head.lstrip().startswith("["):
        return enumerate(document_of(blocks), 1), "item"
    return ((line, _parsed(text, line)) for line, text in enumerate(lines_of(blocks), 1) if not text.isspace()), "line"


def document_of(blocks: Iterator[str], shape: str = _RECORDS) -> Any:
    held, length = [], 0
    for block in blocks:
        held.append(block)
        if (length := length + len(block)) > LONGEST_LINE:
            raise Fault(f"a JSON document may have {LONGEST_LINE:,} characters. Save this one as JSON Lines.")
    return _parsed("".join(held), 1, shape)


def _parsed(text: str, line: int, shape: str = _RECORDS) -> Any:
    try:
        return json.loads(text.rstrip().lstrip("\ufeff"))  # files joined with `cat` each bring a byte-order mark
    except json.JSONDecodeError as error:
        raise Fault(
            f"this is not valid JSON ({error.msg} at character {error.colno}). Correct it: the file must hold {shape}.",
            f"line {line + error.lineno - 1}",
        ) from None
    except (RecursionError, ValueError):
        raise Fault("this is nested too deeply, or has too long a number. Simplify it.", f"line {line}") from None
