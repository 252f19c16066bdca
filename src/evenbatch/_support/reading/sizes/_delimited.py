"""Read a list of numbers, CSV, TSV or a speech toolkit's table."""

import re
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from evenbatch._support.reading.csv import Dialect, long_cells, too_wide
from evenbatch._support.reading.headers import Shape, numbered, shape_of
from evenbatch._support.reading.numbers import Numbers, is_number
from evenbatch._support.reading.sizes._choice import Choice, is_size_name, no_sizes
from evenbatch._support.reading.sizes._table import Table
from evenbatch._support.reading.sizes._toolkits import has_fairseq_root, read_toolkit_table
from evenbatch._support.reading.text import Fault, uncompressed_name
from evenbatch._support.types import Floats

_KALDI = re.compile(r"(.*[._-])?(utt2dur|utt2num_frames|reco2dur)(\.txt)?", re.IGNORECASE)
_TOTAL = re.compile(r"\W*(grand |sub)?(total|sum)s?\W*", re.IGNORECASE)
_COMMAS = " If the commas are decimal marks or separate thousands, write the numbers without them."
_SEGMENTS = " If these are the start and end in Kaldi's segments, name the file segments."
_KALDI_TABLE = Shape(Dialect(None), numbered(2), False, [1], 1, 1.0)
_FAIRSEQ = Shape(Dialect("\t"), numbered(2), False, [1], 2, 1.0)
_CHUNK = 1 << 14


def read_delimited(head: str, lines: Iterator[str], path: Path, choice: Choice) -> Table:
    """Read `lines`, whose text starts with `head`."""
    with long_cells():
        kaldi = bool(_KALDI.fullmatch(uncompressed_name(path.name)))
        if not kaldi and (table := read_toolkit_table(head, lines, path, choice)):
            return table
        shape = _KALDI_TABLE if kaldi else _FAIRSEQ if has_fairseq_root(head) else shape_of(head, choice.column)
        if not choice.column and _is_running_text(shape):
            raise no_sizes(may_be_text=True)
        lines = islice(lines, shape.first_line - 1, None)
        if len(shape.names) == 1:  # so that only a line of "", as pandas writes a missing value, has one empty cell
            lines = map(str.lstrip, lines)
        rows = shape.dialect.rows(lines, shape.first_line)
        if not (kaldi or shape.headed or choice.column or choice.counts or "\n" in head.strip()):
            line, row = next(((line, row) for line, row in rows if any(row)), (1, []))
            if next(filter(any, (row for _, row in rows)), None):
                raise Fault("it is too long for a row of a table. Give each sample a line.", f"line {line}")
            cells = [cell for cell in row if cell]
            rows = iter([(line, row)])
            if len(cells) > 1 and is_number(cells[0]):  # a list, typed on one line
                return _read(((line, [cell]) for cell in cells), Shape(shape.dialect, ["1"], False, [0], 1, 1), [0])
        hint = _COMMAS if shape.dialect.separator == "," and not shape.headed else ""
        hint = _SEGMENTS if shape.dialect.separator is None and shape.names == numbered(4) else hint
        chosen = choice.among(shape.names, shape.numeric, 1 if kaldi else None, hint, shape.has_prose)
        return _read(rows, shape, chosen)


def _is_running_text(shape: Shape) -> bool:
    """Prose has a number here and there, but not in one column of most of its lines."""
    names_sizes = shape.headed and any(is_size_name(name) and len(name.split()) < 4 for name in shape.names)
    if names_sizes and (len(shape.names) > 1 or shape.is_numbers):
        return False
    return not (shape.numeric and shape.is_numbers) or (shape.fit < 0.5 and len(shape.names) > 1)


def _read(rows: Iterator[tuple[int, list[str]]], shape: Shape, chosen: list[int]) -> Table:
    width, first, last = len(shape.names), chosen[0], chosen[-1]
    columns, places = [Numbers("line") for _ in chosen], array("q")
    final: list[str] = []
    ended = False
    while not ended:
        sizes, counts, lines, ended = [], [], [], True
        for line, row in islice(rows, _CHUNK):
            ended = False
            if len(row) != width or not row[first] or row[first].isspace():
                if not "".join(row).strip() and not (width == 1 and row == [""]):
                    continue
                if "".join(row[width:]).strip():
                    raise too_wide(row, width, line, _COMMAS * (shape.dialect.separator == ","))
                row += [""] * (width - len(row))
            sizes.append(row[first])
            counts.append(row[last])
            lines.append(line)
            final = row
        for numbers, cells in zip(columns, (sizes, counts), strict=False):
            numbers.extend(cells, lines)
        places.fromlist(lines)

    values = [numbers.finished() for numbers in columns]
    if final and _is_total(final, values[-1]):
        raise Fault("this row is a total, not a sample. Remove it.", f"line {places[-1]}")
    return Table(shape.names[first] if shape.headed or width > 1 else None, values, "line", places)


def _is_total(row: list[str], column: Floats) -> bool:
    """A spreadsheet names its total in the first cell, and `wc` in the last."""
    if _TOTAL.fullmatch(row[0]):
        return bool(column[-1] >= column.max())
    return bool(_TOTAL.fullmatch(row[-1]) and len(column) > 2 and column[-1] == column[:-1].sum())
