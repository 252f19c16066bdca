"""Work out, from the top of a text table, what separates its cells, and where its header and its samples are.

`header_naming` is for a reader that knows its columns' names. `shape_of` is for one that knows only that it wants
numbers, in a table that may have no header.

A row is left out only if it is the header, stands above the header, or is a comment above the samples. No library
reads the same files. These kept the sizes whole, of the 13 tables and lists in tests/test_sizes.py, and of 95 copies of
three files as people save them:

- `csv.Sniffer` (Python 3.11), 7 and 85. It fails on a plain list of numbers, and takes "5" to separate 1.5, 20.5, 3.25.
- CleverCSV 0.8, 10 and 95. It cuts a list's quoted "1,5" in two, and makes empty cells of the spaces that align
  columns. It would replace only the choice of separator, not the search for the header.
"""

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from evenbatch._support.reading.csv import Dialect, bare, long_cells
from evenbatch._support.reading.numbers import is_number
from evenbatch._support.reading.text import Fault

_ROWS = 200
_ABOVE_HEADER = 20  # lines
_SIZE_WORD = re.compile(r"size|len|dur|sec|token|frame|count|word|char|patch|point", re.IGNORECASE)
_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "missing", "-", "?"}


# In order of preference. Most tab-separated files have no quoting, and stray quotation marks in their text.
_DIALECTS = (Dialect("\t"), Dialect("\t", True), Dialect(";", True), Dialect("|"), Dialect(",", True))


@dataclass(frozen=True)
class Header:
    dialect: Dialect
    names: list[str]  # in lower case
    kind: Sequence[str]  # the columns that it was known by
    line: int


@dataclass(frozen=True)
class Shape:
    dialect: Dialect
    names: list[str]
    headed: bool
    numeric: list[int]  # the columns that hold mostly numbers
    first_line: int  # of the samples
    fit: float  # the share of the samples' rows that are as wide as the table
    has_prose: bool = False  # most rows have a cell of several words
    is_numbers: bool = True  # half of the rows, or more, have a number


def words(name: str) -> str:
    """A name's words in lower case, however they were joined: `speakerId` and `SPEAKER_ID` give "speaker id"."""
    return " ".join(re.findall(r"[^\W_]+|[^\w\s:_-]", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).casefold()


def numbered(count: int) -> list[str]:
    """Names for columns that have none."""
    return [str(number + 1) for number in range(count)]


def header_naming(head: str | Iterable[str], kinds: Sequence[Sequence[str]], loose: bool = False) -> Header | None:
    """The first line that names all the columns of one of `kinds`. Of an iterator, no later line is read.

    `loose` suits Common Voice, whose tab-separated cells are quoted only if the header is.
    """
    lines = io.StringIO(head) if isinstance(head, str) else head
    for number, line in enumerate(islice(lines, _ABOVE_HEADER), 1):
        for separator in ",\t;":
            with long_cells():
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = [bare(cell).casefold() for cell in cells]
            if kind := next((kind for kind in kinds if all(column.casefold() in names for column in kind)), None):
                quoted = not loose or separator != "\t" or '"' in line
                return Header(Dialect(separator, quoted, spaced=loose or f"{separator} " in line), names, kind, number)
    return None


def shape_of(head: str, wanted: str | None) -> Shape:
    shapes = [shape for dialect in _DIALECTS if (shape := _shape(dialect, head, wanted))]
    if with_numbers := [shape for shape in shapes if shape.numeric]:
        return max(with_numbers, key=lambda shape: (shape.fit, shape.headed))
    spaced = _shape(Dialect(None), head, wanted)
    if spaced and spaced.numeric and not any(len(shape.names) > 1 and shape.fit == 1 for shape in shapes):
        return spaced
    return max(shapes, key=lambda shape: len(shape.names), default=Shape(_DIALECTS[-1], ["1"], False, [], 1, 1.0))


def _shape(dialect: Dialect, head: str, wanted: str | None) -> Shape | None:
    rows: list[tuple[int, list[str]]] = []
    with contextlib.suppress(Fault):  # `head` may end inside a quoted cell. A real fault is met again when reading.
        filled = ((line, [bare(cell) for cell in row]) for line, row in dialect.rows(io.StringIO(head)))
        rows.extend(islice(((line, row) for line, row in filled if any(row)), _ROWS))
    if not rows:
        return None
    with_numbers = [row for _, row in rows if any(map(is_number, row))]
    typical = with_numbers or [row for _, row in rows]
    width = Counter(map(len, typical)).most_common(1)[0][0]
    if width == 1 and dialect.separator != ",":
        return None
    full = [row for row in typical if len(row) == width]
    numeric = [column for column in range(width) if _mostly_numbers([row[column] for row in full])]

    def is_sample(row: list[str]) -> bool:
        unnamed_series = row == ["", "0"]  # the header that pandas writes for one
        return len(row) == width and not unnamed_series and any(is_number(row[column]) for column in numeric)

    above = rows[: next((at for at, (_, row) in enumerate(rows) if is_sample(row)), 1)]
    header = _header(above, width, numeric, wanted, sure=dialect.separator is None)
    if header:
        first_line, names = header[0] + 1, [header[1][0].removeprefix("# "), *header[1][1:]]
        names += numbered(width)[len(names) :]
    else:
        first_line, names = 1 + max((line for line, row in above if _is_comment(row)), default=0), numbered(width)
    widths = [len(row) for line, row in rows if line >= first_line]
    fit = widths.count(width) / max(len(widths), 1)
    has_prose = 2 * sum(any(len(cell.split()) > 2 and "/" not in cell for cell in row) for row in full) > len(full)
    is_numbers = 2 * len(with_numbers) >= sum(not _is_comment(row) for _, row in rows) - bool(header)
    return Shape(dialect, names, bool(header), numeric, first_line, fit, has_prose, is_numbers)


def _mostly_numbers(cells: list[str]) -> bool:
    given = [cell for cell in cells if cell.casefold() not in _MISSING]
    return bool(given) and 2 * sum(map(is_number, given)) >= len(given)


def _header(
    above: list[tuple[int, list[str]]], width: int, numeric: list[int], wanted: str | None, sure: bool
) -> tuple[int, list[str]] | None:
    """Of the rows above the first sample, the last that names a size. Unless we must be `sure`, else the first."""
    possible, naming = [], []
    for line, row in above:
        named = [row[column] for column in numeric if column < len(row) and (column or row[0] or width == 1)]
        fits = max(numeric, default=width - 1) < len(row) and (len(row) > 1 or width == 1)
        if not fits or (row != ["", "0"] and any(name.casefold() in _MISSING or name[0].isdigit() for name in named)):
            continue
        if any(_SIZE_WORD.search(name) or (wanted and words(name) == words(wanted)) for name in named):
            naming.append((line, row))
        elif len(row) >= width and not _is_comment(row):
            possible.append((line, row))
    if naming and not (_is_comment(naming[-1][1]) and possible):
        return naming[-1]
    return possible[0] if possible and not sure else None


def _is_comment(row: list[str]) -> bool:
    return row[0] == "#" or row[0].startswith("# ")
