"""Parse JSON Lines, or one JSON document, naming the line of a fault."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

from evenbatch._support.reading.text import LONGEST_LINE, Fault, lines_of

_RECORDS = "one object a line, or one list"


def records_of(blocks: Iterator[str]) -> tuple[Iterator[tuple[int, Any]], str]:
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
