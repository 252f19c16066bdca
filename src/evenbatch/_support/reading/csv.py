"""Split CSV and TSV into rows, and into records under a header. `headers` says why no sniffer is used."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal

from evenbatch._support.reading.text import LONGEST_LINE, Fault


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


def named_rows(
    rows: Iterator[tuple[int, list[str]]], names: list[str], loose: bool = False
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row that is not empty, after its place. If `loose`, cells past the last name are ignored."""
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
