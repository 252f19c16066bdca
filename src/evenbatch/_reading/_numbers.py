"""Turn a column's cells into numbers, as people and spreadsheets write them."""

import re
from array import array
from collections.abc import Sequence

import numpy as np

from evenbatch._reading._table import Fault, shown
from evenbatch.planning._kernel import Floats

_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_COULD_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"\d{1,3}([,.' \u00a0\u202f]\d{3})+([,.]\d+)?")


def bare(cell: str) -> str:
    return cell.strip().strip('"').strip()


def is_number(cell: str) -> bool:
    """Whether the cell is meant as a number, even one that `Numbers` refuses as ambiguous."""
    try:
        float(bare(cell))
    except ValueError:
        return bool(_DECIMAL_COMMA.fullmatch(bare(cell)) or _GROUPED.fullmatch(bare(cell)))
    return True


def not_a_size(value: object, where: str) -> Fault:
    if value is None or value == "":
        return Fault("the size is missing. Fill it in, or remove the sample.", where)
    return Fault(f"{shown(value)} is not a number. Replace it with the sample's size, or remove the sample.", where)


class Numbers:
    """Collects a column. A comma is a decimal mark only where the column shows that it cannot separate thousands."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._values = array("d")
        self._comma: tuple[str, int] | None = None  # the first cell with a comma, and its place
        self._surely_decimal = self._points = False

    def extend(self, cells: Sequence[str], places: Sequence[int]) -> None:
        self._points = self._points or "." in "".join(cells)
        try:
            self._values.fromlist(list(map(float, cells)))
        except ValueError:
            self._values.fromlist(list(map(self._one, map(bare, cells), places)))

    def finished(self) -> Floats:
        if self._comma and (self._points or not self._surely_decimal):
            raise self._ambiguous(*self._comma)
        return np.frombuffer(self._values, np.float64)

    def _one(self, cell: str, place: int) -> float:
        if _DECIMAL_COMMA.fullmatch(cell):
            self._comma = self._comma or (cell, place)
            self._surely_decimal |= not _COULD_BE_THOUSANDS.fullmatch(cell)
            return float(cell.replace(",", "."))
        try:
            return float(cell)
        except ValueError:
            if _GROUPED.fullmatch(cell):
                raise self._ambiguous(cell, place) from None
            raise not_a_size(cell, f"{self._unit} {place}") from None

    def _ambiguous(self, cell: str, place: int) -> Fault:
        return Fault(
            f"{shown(cell)} can be read in more than one way. Write the sizes with a decimal point and no thousands "
            "separator.",
            f"{self._unit} {place}",
        )
