"""What the reader of every format returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Table:
    """The chosen columns: the sizes, then the counts if there are any."""

    name: str | None  # of the sizes' column
    columns: list[NDArray[Any]]
    unit: str
    places: Sequence[int]  # each row's line, or number

    def where(self, row: int) -> str:
        return f"{self.unit} {self.places[row]}"
