"""Turn a column's cells into numbers, as people and spreadsheets write them."""

import re
from array import array
from collections.abc import Sequence

import numpy as np

from evenbatch._support.reading.csv import bare
from evenbatch._support.reading.text import Fault, shown
from evenbatch._support.types import Floats

_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_COULD_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_NO_THOUSANDS_POINT = re.compile(r"\.(?!\d{3}\b)|\b0\.|\d{4}")
_GROUPED = re.compile(r"\d{1,3}([,.' \u00a0\u202f]\d{3})+([,.]\d+)?")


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
    """Collects a column. A comma is a decimal mark only where the column shows that it cannot separate thousands.

    A point is one, unless the column is like 1.844, 957, 2.975. `typed` says that the format has settled that.
    """

    def __init__(self, unit: str, typed: bool = False) -> None:
        self._unit, self._point_is_decimal = unit, typed
        self._point: tuple[str, int] | None = None
        self._values = array("d")
        self._comma: tuple[str, int] | None = None  # the first cell with a comma, and its place
        self._comma_is_decimal = False

    def extend(self, cells: Sequence[str], places: Sequence[int]) -> None:
        text = " ".join(cells)
        if not self._point and "." in text:
            self._point = next((cell, place) for cell, place in zip(cells, places, strict=True) if "." in cell)
        self._point_is_decimal = self._point_is_decimal or bool(_NO_THOUSANDS_POINT.search(text))
        try:
            self._values.fromlist(list(map(float, cells)))
        except ValueError:
            self._values.fromlist(list(map(self._parsed, map(bare, cells), places)))

    def finished(self) -> Floats:
        if self._comma and (self._point or not self._comma_is_decimal):
            raise self._ambiguous(*self._comma)
        values = np.frombuffer(self._values, np.float64)
        if self._point and not self._point_is_decimal:
            whole = values == np.floor(values)
            if values[whole].max(initial=0) > 2 * values[~whole].max(initial=0) > 0:
                raise self._ambiguous(*self._point)
        return values

    def _parsed(self, cell: str, place: int) -> float:
        if _DECIMAL_COMMA.fullmatch(cell):
            self._comma = self._comma or (cell, place)
            self._comma_is_decimal |= not _COULD_BE_THOUSANDS.fullmatch(cell)
            return float(cell.replace(",", "."))
        try:
            return float(cell)
        except ValueError:
            if _GROUPED.fullmatch(cell):
                raise self._ambiguous(cell, place) from None
            raise not_a_size(cell, f"{self._unit} {place}") from None

    def _ambiguous(self, cell: str, place: int) -> Fault:
        return Fault(
            f"{shown(cell)} can be read in more than one way. Write the sizes with no thousands separator, and "
            "fractions with a decimal point and not exactly three decimals.",
            f"{self._unit} {place}",
        )
