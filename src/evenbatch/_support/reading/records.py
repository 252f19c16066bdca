"""The one reader of records: JSON Lines, a JSON list, Parquet, Arrow or CSV. The content decides, not the name."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from evenbatch._support.reading.columnar import columnar_records
from evenbatch._support.reading.csv import named_rows
from evenbatch._support.reading.formats import format_of
from evenbatch._support.reading.headers import header_naming
from evenbatch._support.reading.text import BLOCK, LONGEST_LINE, Fault, Stream, blocks_of, lines_of, shown, text_of

_RECORDS = "one object a line, or one list"
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[\s\ufeff]*")
_INDENTED_OBJECT = re.compile(r'\{ *\n\s*"')
_LONGEST_WORD = 16  # of JSON's own, such as -Infinity or an escaped letter


def records_in(
    stream: Stream, columns: Sequence[str], document: re.Pattern[str] | None = None
) -> Iterator[tuple[str, Any]]:
    """Each record after its place, such as "line 3", "item 3" or "row 3".

    Parquet's lists and structs come as JSON's would, and CSV's cells as strings, under a header that names `columns`.
    A text whose start matches `document` is one JSON object, which comes as the only record, with "" for its place.
    Only that is held whole.
    """
    file_format = format_of(stream)
    if file_format.is_columnar:
        yield from ((f"row {number}", record) for number, record in enumerate(columnar_records(stream), 1))
        return
    text = text_of(stream)
    head = text.read(BLOCK)
    if document and document.match(head):
        yield "", document_of(blocks_of(text, head))
    elif file_format.may_be_json or not head.strip():
        records, unit = json_records(text, head)
        yield from ((f"{unit} {number}", record) for number, record in records)
    elif under_header := csv_records(lines_of(blocks_of(text, head)), columns):
        yield from under_header
    else:
        header, line = " and ".join(map(shown, columns)), 1 + head.removesuffix(head.lstrip()).count("\n")
        raise Fault(f"this is not valid JSON for a record, and no header names {header}. Correct it.", f"line {line}")


def csv_records(
    lines: Iterator[str], columns: Sequence[str], loose: bool = False
) -> Iterator[tuple[str, dict[str, str]]] | None:
    """The rows under the first line that names all `columns`, by their names in lower case. None if no line does.

    `loose` suits Common Voice: tabs are quoted only if the header is, and cells past the header's last are ignored.
    """
    if (header := header_naming(lines, [columns], loose)) is None:
        return None
    return named_rows(header.dialect.rows(lines, header.line + 1), header.names, loose)


def json_records(text: io.TextIOWrapper, head: str = "") -> tuple[Iterator[tuple[int, Any]], str]:
    """The numbered records of JSON Lines or of one JSON list, and whether a number is a "line" or an "item".

    `head` is what has been read of the text already.
    """
    head += text.read(BLOCK)
    if head.lstrip().startswith("[") and not _is_lines_of_lists(head):
        return enumerate(_JsonList(text, head), 1), "item"
    if _INDENTED_OBJECT.match(head):
        return enumerate([document_of(blocks_of(text, head))], 1), "line"
    lines = enumerate(lines_of(blocks_of(text, head)), 1)
    return ((number, _parsed(line, number)) for number, line in lines if not line.isspace()), "line"


class _JsonList:
    """Gives a list's items one at a time, each parsed by the `json` module, and holds little more than one."""

    def __init__(self, text: io.TextIOWrapper, head: str) -> None:
        self._text, self._buffer = text, head
        self._place = head.index("[") + 1
        self._lines_dropped = 0

    def __iter__(self) -> Iterator[Any]:
        if not self._takes("]"):
            yield self._item()
            while self._takes(","):
                yield self._item()
            if not self._takes("]"):
                raise self._invalid("Expecting ',' delimiter", self._place)
        if self._next_letter():
            raise self._invalid("Extra data", self._place)

    def _item(self) -> Any:
        self._next_letter()
        while True:
            try:
                item, end = _DECODER.raw_decode(self._buffer, self._place)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or self._is_near_the_end(error.pos)
                if may_be_cut and self._read_more():
                    continue
                raise self._invalid(error.msg, error.pos) from None
            except (RecursionError, ValueError):
                raise _too_complex(self._line_of(self._place)) from None
            if not (self._is_near_the_end(end) and self._read_more()):  # a number may go on
                self._place = end
                return item

    def _takes(self, letter: str) -> bool:
        is_next = self._next_letter() == letter
        self._place += is_next
        return is_next

    def _next_letter(self) -> str:
        """Skip white space. It is "" at the end of the text."""
        while True:
            self._place = _SPACE.match(self._buffer, self._place).end()  # type: ignore[union-attr]
            if self._place < len(self._buffer) or not self._read_more():
                return self._buffer[self._place : self._place + 1]

    def _is_near_the_end(self, place: int) -> bool:
        return place > len(self._buffer) - _LONGEST_WORD

    def _read_more(self) -> bool:
        """What is held of a long item doubles each time, so parsing it again takes linear time in all."""
        unread = len(self._buffer) - self._place
        if unread > LONGEST_LINE:
            where = f"line {self._line_of(self._place)}"
            raise Fault(f"an item may have {LONGEST_LINE:,} characters. Split this one up.", where)
        if more := self._text.read(max(BLOCK, unread)):
            self._lines_dropped += self._buffer.count("\n", 0, self._place)
            self._buffer, self._place = self._buffer[self._place :] + more, 0
        return bool(more)

    def _line_of(self, place: int) -> int:
        return 1 + self._lines_dropped + self._buffer.count("\n", 0, place)

    def _invalid(self, reason: str, place: int) -> Fault:
        rest = self._buffer[place : place + 30].partition("\n")[0]
        return _not_json(f"{reason} at {shown(rest) if rest else 'the end'}", self._line_of(place), _RECORDS)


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
        raise _not_json(f"{error.msg} at character {error.colno}", line + error.lineno - 1, shape) from None
    except (RecursionError, ValueError):
        raise _too_complex(line) from None


def _not_json(reason: str, line: int, shape: str) -> Fault:
    return Fault(f"this is not valid JSON ({reason}). Correct it: the file must hold {shape}.", f"line {line}")


def _too_complex(line: int) -> Fault:
    return Fault("this is nested too deeply, or has too long a number. Simplify it.", f"line {line}")
