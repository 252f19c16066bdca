"""Split CSV and TSV into rows, and into records under a header. `sizes/_shape.py` says why no sniffer is used."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from evenbatch._support.reading.text import LONGEST_LINE, Fault

_ABOVE_HEADER = 20  # lines


@dataclass(frozen=True)
class Dialect:
    separator: str | None  # None for runs of white space
    quoted: bool = False
    spaced: bool = True  # spaces after a separator are no part of the cell

    def rows(self, lines: Iterable[str], first_line: int = 1) -> Iterator[tuple[int, list[str]]]:
        """Each row with the line that it starts on."""
        if self.separator is None:
            yield from enumerate(map(str.split, lines), first_line)
            return
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        reader = csv.reader(lines, delimiter=self.separator, quoting=quoting, skipinitialspace=self.spaced, strict=True)
        line = first_line
        try:
            for row in reader:
                yield line, row
                line = first_line + reader.line_num
        except csv.Error as error:
            remedy = 'Close the quotation mark, and write one inside a cell as "".'
            raise Fault(f"the row's quoting is broken ({error}). {remedy}", f"line {line}") from None


def csv_records(
    lines: Iterator[str], columns: Sequence[str], loose: bool = False
) -> Iterator[tuple[str, dict[str, str]]] | None:
    """The rows under the first line that names all `columns`, by their names in lower case. None if no line does.

    `loose` suits Common Voice: tabs are quoted only if the header is, and cells past the header's last are ignored.
    """
    for number, line in enumerate(islice(lines, _ABOVE_HEADER), 1):
        for separator in ",\t;":
            with long_cells():
                header = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = [bare(name).casefold() for name in header]
            if all(column.casefold() in names for column in columns):
                quoted = not loose or separator != "\t" or '"' in line
                dialect = Dialect(separator, quoted, spaced=loose or f"{separator} " in line)
                return _records(dialect.rows(lines, number + 1), names, loose)
    return None


def _records(
    rows: Iterator[tuple[int, list[str]]], names: list[str], loose: bool
) -> Iterator[tuple[str, dict[str, str]]]:
    columns = {name: names.index(name) for name in names}
    for line, row in iter(long_cells()(lambda: next(rows, None)), None):  # the limit is never left raised at a yield
        if not loose and "".join(row[len(names) :]).strip():
            raise too_wide(row, len(names), line)
        if loose and len(row) > len(names):  # a spreadsheet quotes a cell that holds a tab
            with suppress(csv.Error):
                joined = next(csv.reader(["\t".join(row)], delimiter="\t", strict=True))
                row = joined if len(joined) == len(names) else row
        if "".join(row).strip():
            yield f"line {line}", {name: row[at] for name, at in columns.items() if at < len(row)}


def too_wide(row: list[str], width: int, line: int, hint: str = "") -> Fault:
    remedy = f"Put a cell that holds the separator in quotation marks, or give each sample a line.{hint}"
    return Fault(f"the row has {len(row)} cells, and the table {width}. {remedy}", f"line {line}")


@contextmanager
def long_cells() -> Iterator[None]:
    """Raise the `csv` module's limit on a cell, which the whole process shares."""
    usual = csv.field_size_limit(LONGEST_LINE)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def bare(cell: str) -> str:
    return cell.strip().strip('"').strip()
