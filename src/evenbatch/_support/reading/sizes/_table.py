"""What the reader of every format returns, and the names of its columns."""

import re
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


def words(name: str) -> str:
    """A name's words in lower case, however they were joined: `speakerId` and `SPEAKER_ID` give "speaker id"."""
    return " ".join(re.findall(r"[^\W_]+|[^\w\s:_-]", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).casefold()


def numbered(count: int) -> list[str]:
    """Names for columns that have none."""
    return [str(number + 1) for number in range(count)]
