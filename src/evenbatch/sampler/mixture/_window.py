"""A mixture's planned window, and how far each source has come after any of its steps."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.types import Floats, Ints
from evenbatch.planning import Plan
from evenbatch.sampler.mixture._state import Cursor, Progress


class Drawn(NamedTuple):
    """One source's next samples."""

    positions: Ints  # those that were dropped too
    kept: Ints  # places among those
    indices: Ints
    sizes: NDArray[Any]
    amounts: Floats
    due: Floats  # the window's amount at which each is drawn
    ends: bool = False  # they are all that `max_passes` leaves of the source

    def first(self, count: int) -> "Drawn":
        if self.ends and count == len(self.kept):
            return self
        parts: list[Any] = [column[:count] for column in (self.kept, self.indices, self.sizes, self.amounts, self.due)]
        return Drawn(self.positions[: self.kept[count - 1] + 1 if count else 0], *parts)


@dataclass(frozen=True, eq=False)
class MixtureWindow:
    start: Progress
    steps: int  # fewer than the plan's, if a stage ends first
    plan: Plan
    indices: Ints  # of the plan's samples, among the sources laid end to end
    drawn: list[Drawn]
    _latest: dict[int, tuple[int, Cursor, float]] = field(default_factory=dict)  # by source: see `_taken`

    def batch(self, number: int) -> list[int]:
        return self.indices[self.plan.offsets[number] : self.plan.offsets[number + 1]].tolist()

    def after(self, steps: int) -> Progress:
        if not steps:
            return self.start
        counts = np.bincount(self._sources[: self.plan.offsets[steps * self.plan.slots]], minlength=len(self.drawn))
        taken = [self._taken(source, count, steps) for source, count in enumerate(counts.tolist())]
        total = math.fsum(amount for _, amount in taken)
        cursors = [cursor.owing(cursor.owed + cursor.share * total - amount) for cursor, amount in taken]
        return Progress(self.start.step + steps, cursors)

    def _taken(self, source: int, count: int, steps: int) -> tuple[Cursor, float]:
        """A source's cursor and amount after the steps, which hold `count` of it. Most steps leave most sources be."""
        cursor, drawn = self.start.cursors[source], self.drawn[source]
        if not count and len(drawn.positions) == len(drawn.kept):
            return cursor, 0.0
        if source not in self._latest or self._latest[source][0] != count:
            served, passed = self._served_at[source] < steps, np.ones(len(drawn.positions), bool)
            passed[drawn.kept] = served
            size = cursor.size + float(drawn.sizes[served, 0].sum(dtype=np.float64))
            moved = replace(cursor.past(drawn.positions[passed]), samples=cursor.samples + count, size=size)
            self._latest[source] = count, moved, float(drawn.amounts[served].sum())
        return self._latest[source][1:]

    @cached_property
    def _sources(self) -> Ints:
        """Of the samples, in the order of serving."""
        return np.repeat(np.arange(len(self.drawn)), [len(drawn.kept) for drawn in self.drawn])[self.plan.indices]

    @cached_property
    def _served_at(self) -> list[Ints]:
        plan, steps = self.plan, np.empty(len(self.indices), np.int64)
        steps[plan.indices] = np.repeat(np.arange(len(plan)), np.diff(plan.offsets[:: plan.slots]))
        return np.split(steps, np.cumsum([len(drawn.kept) for drawn in self.drawn])[:-1])
