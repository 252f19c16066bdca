"""What the reader of every format is given, returns and raises."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from evenbatch._support.reading.text import Fault, shown

_NEVER_A_SIZE = re.compile(
    r"(.* )?(id|idx|index|key|label|class|speaker|channel|offset|start|end|rate|sr|year|date|timestamp)"
    r"|unnamed 0|index level 0|row|"
)
_SEQUENCE = re.compile(r"((.* )?(input|token) )?ids|(.* )?(tokens|words|phonemes|points)|input (values|features)")
_HOLDS_SIZES = re.compile(r"(.* )?(shape|size|length|duration)s?")
_MOST_LISTED = 12


@dataclass(frozen=True, eq=False)
class Table:
    """The chosen columns: the sizes, then the counts if there are any."""

    name: str | None  # of the sizes' column
    columns: list[NDArray[Any]]
    unit: str
    places: Sequence[int]  # each row's line, or number

    def where(self, row: int) -> str:
        return f"{self.unit} {self.places[row]}"


@dataclass(frozen=True)
class Choice:
    """The columns that the user named, if any."""

    column: str | None
    counts: str | None

    def among(
        self, names: Sequence[str], numeric: Sequence[int], usual: int | None = None, hint: str = ""
    ) -> list[int]:
        """Return the positions of the sizes and the counts. `usual` is where this format keeps its sizes."""
        counts = [] if self.counts is None else [_position(self.counts, names)]
        if self.column is not None:
            return [_position(self.column, names), *counts]
        if usual is not None or len(names) == 1:
            return [usual or 0, *counts]
        candidates = [at for at in numeric if at not in counts and not _NEVER_A_SIZE.fullmatch(words(names[at]))]
        if len(candidates) == 1:
            return [*candidates, *counts]
        if not candidates:
            raise Fault(f"no column looks like sizes. Choose one of {_listed(names)} with --column, or add one.")
        for at in candidates:
            if words(names[at]) in ("count", "counts", "frequency"):
                hint = f" If the file is a histogram, pass --counts {shown(names[at])}."
        listed = _listed([names[at] for at in candidates])
        raise Fault(f"the sizes could be in column {listed}. Choose one with --column.{hint}")

    def with_lists(
        self, names: Sequence[str], numeric: Sequence[int], lists: Sequence[int], usual: int | None = None
    ) -> list[int]:
        """As `among`. A list gives its length if the user names it, or if its name says that it is the sample."""
        sequences = [at for at in lists if _SEQUENCE.fullmatch(words(names[at]))]
        sizes = [at for at in numeric if not _NEVER_A_SIZE.fullmatch(words(names[at]))]
        if lists and self.column is None and usual is None and not (sizes or sequences):
            listed = _listed([names[at] for at in lists])
            raise Fault(f"no column looks like sizes. If they are the lengths of {listed}, say so with --column.")
        chosen = self.among(names, sizes or sequences, usual)
        if chosen[0] in lists and _HOLDS_SIZES.fullmatch(words(names[chosen[0]])):
            raise Fault(f"column {shown(names[chosen[0]])} holds lists of sizes. Save one number for each sample.")
        return chosen


def words(name: str) -> str:
    """A name's words in lower case, however they were joined: `speakerId` and `SPEAKER_ID` give "speaker id"."""
    return " ".join(re.findall(r"[^\W_]+|[^\w\s:_-]", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).casefold()


def numbered(count: int) -> list[str]:
    """Names for columns that have none."""
    return [str(number + 1) for number in range(count)]


def _position(wanted: str, names: Sequence[str]) -> int:
    found = [at for at, name in enumerate(names) if name == wanted]
    found = found or [at for at, name in enumerate(names) if words(name) == words(wanted)]
    found = found or [at for at, name in enumerate(numbered(len(names))) if name == wanted]
    if len(found) > 1:
        raise Fault(f"{len(found)} columns are named {shown(wanted)}. Pass a number instead, such as {found[0] + 1}.")
    if not found:
        raise Fault(f"there is no column {shown(wanted)}. Choose one of {_listed(names)}.")
    return found[0]


def _listed(names: Sequence[str]) -> str:
    listed = [shown(name) for name in names[:_MOST_LISTED]]
    if len(names) > _MOST_LISTED:
        listed.append(f"{len(names) - _MOST_LISTED:,} more")
    return " or ".join(filter(None, [", ".join(listed[:-1]), *listed[-1:]]))
