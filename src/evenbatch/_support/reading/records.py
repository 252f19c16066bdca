"""The one reader of records: JSON Lines, a JSON list, Parquet, Arrow or CSV. The content decides, not the name."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from evenbatch._support.reading.columnar import columnar_records, is_columnar
from evenbatch._support.reading.csv import csv_records
from evenbatch._support.reading.text import LONGEST_LINE, Fault, Stream, blocks_of, lines_of, shown, text_of

_RECORDS = "one object a line, or one list"


def records_in(
    stream: Stream, columns: Sequence[str], document: re.Pattern[str] | None = None
) -> Iterator[tuple[str, Any]]:
    """Each record after its place, such as "line 3", "item 3" or "row 3". Only a JSON document is held whole.

    Parquet's lists and structs come as JSON's would, and CSV's cells as strings, under a header that names `columns`.
    A text whose start matches `document` is one JSON object, which comes as the only record, with "" for its place.
    """
    if is_columnar(stream):
        yield from ((f"row {number}", record) for number, record in enumerate(columnar_records(stream), 1))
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
    head = "".join(islice(blocks, 2))  # two, as the first line may fill a block
    blocks = chain([head], blocks)
    if head.lstrip().startswith("[") and not _is_lines_of_lists(head):
        return enumerate(document_of(blocks), 1), "item"
    return ((line, _parsed(text, line)) for line, text in enumerate(lines_of(blocks), 1) if not text.isspace()), "line"


def _is_lines_of_lists(head: str) -> bool:
    """Whether the first line is a whole list, and more follows it."""
    first, _, rest = head.strip().partition("\n")
    try:
        return bool(rest) and isinstance(json.loads(first), list)
    except (ValueError, RecursionError):
        return False


def document_of(blocks: Iterator[str], shape: str = _RECORDS) -> Any:
    parts, length = [], 0
    for block in blocks:
        parts.append(block)
        if (length := length + len(block)) > LONGEST_LINE:
            raise Fault(f"a JSON document may have {LONGEST_LINE:,} characters. Save this one as JSON Lines.")
    return _parsed("".join(parts), 1, shape)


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
