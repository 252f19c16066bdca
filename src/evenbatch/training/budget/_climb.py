"""Find the highest rung of a ladder that fits, by running only those that the ones before predict to fit.

Bisection would run out of memory on purpose, which can leave the other ranks waiting in a collective.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from evenbatch.training.budget._ladders import Ladder

_NEAR = 1.08  # a prediction this near to a batch that fitted is believed
_LEAST_GROWTH, _MOST_GROWTH = 1.5, 8.0
_MOST_PROBES = 24


@dataclass(frozen=True)
class Room:
    """In bytes. A search aims at `target`, and accepts up to `limit`."""

    idle: float  # what is taken with no batch
    target: float
    limit: float


@dataclass(frozen=True, order=True)
class Probe:
    occupied: float
    peak: float  # infinite if the device ran out


class Climb:
    """`anchor` stands in for the probe before the first. By default memory grows in proportion to the batch."""

    def __init__(
        self, ladder: Ladder, peak_of: Callable[[list[int]], float], room: Room, anchor: Probe | None = None
    ) -> None:
        self.ladder, self._peak_of, self._room = ladder, peak_of, room
        self._anchor = anchor or Probe(0, room.idle)
        self.peaks: dict[int, float] = {}  # for each rung that has been run

    def largest_budget(self, rung: int, most: float) -> float:
        """Start at `rung`, and look no higher than `most`."""
        for _ in range(_MOST_PROBES):
            self.peak(rung)
            fitting, failing = self._probes()
            reached = fitting[-1].occupied if fitting else 0
            estimate = max(reached, min(self._estimate(fitting, failing), most))
            if estimate <= _NEAR * reached:
                return estimate
            allowed = estimate if failing else min(estimate, reached * self._growth(fitting))
            rung = max(self.ladder.rung_within(allowed), self.ladder.rung_within(reached) + 1)
            if rung > self.ladder.rung_within(estimate):
                return estimate
        return reached

    def budget_past_top(self, of_others: float) -> float:
        """If the top rung fitted, its batch and as many other samples as still fit. Those alone allow `of_others`."""
        spare = self._room.target - self.peaks.get(len(self.ladder.occupied) - 1, math.inf)
        if spare <= 0:
            return 0
        return float(self.ladder.occupied[-1]) + of_others * spare / (self._room.target - self._room.idle)

    def peak(self, rung: int) -> float:
        if rung not in self.peaks:
            self.peaks[rung] = self._peak_of(self.ladder.batch(rung))
        return self.peaks[rung]

    def predicted_peak(self, occupied: float) -> float:
        """By the line through the last two probes that ran to their end."""
        measured = [probe for probe in self._in_order() if probe.peak < math.inf]
        if not measured:
            return math.inf
        before, last = [self._anchor, *measured][-2:]
        return last.peak + max(_slope(before, last), 0) * (occupied - last.occupied)

    def anchor_for_more_samples(self) -> Probe | None:
        """The probe before the last, if it shows that part of the last one's memory is the same for any batch."""
        *earlier, last = self._in_order()
        if earlier and _slope(earlier[-1], last) < _slope(self._anchor, last):
            return earlier[-1]
        return None

    def _in_order(self) -> list[Probe]:
        return sorted(Probe(float(self.ladder.occupied[rung]), peak) for rung, peak in self.peaks.items())

    def _probes(self) -> tuple[list[Probe], Probe | None]:
        """Those up to the first that did not fit, and that one."""
        probes = self._in_order()
        for count, probe in enumerate(probes):
            if probe.peak > self._room.limit:
                return probes[:count], probe
        return probes, None

    def _estimate(self, fitting: list[Probe], failing: Probe | None) -> float:
        """The budget at which the peak reaches the target."""
        last = fitting[-1] if fitting else Probe(0, self._room.idle)
        spare = self._room.target - last.peak
        if spare <= 0:
            return last.occupied
        if failing and failing.peak == math.inf:
            return (last.occupied + failing.occupied) / 2
        if failing:
            return last.occupied + spare / _slope(last, failing)
        before = fitting[-2] if len(fitting) > 1 else self._anchor
        slope, bend = _slope(before, last), 0.0
        if len(fitting) > 2:  # a parabola through the last three, if it bends upwards
            bend = max(slope - _slope(fitting[-3], before), 0) / (last.occupied - fitting[-3].occupied)
        slope = max(slope + bend * (last.occupied - before.occupied), 0)
        mean_slope = (slope + math.sqrt(slope**2 + 4 * bend * spare)) / 2
        return last.occupied + spare / mean_slope if mean_slope else math.inf

    def _growth(self, fitting: list[Probe]) -> float:
        """Small batches can hide how memory grows. Until there are three, allow for it to be quadratic."""
        ratio = (self._room.target - self._room.idle) / max(fitting[-1].peak - self._room.idle, 1)
        return max(_LEAST_GROWTH, math.sqrt(ratio), min(ratio, _MOST_GROWTH) if len(fitting) > 2 else 0)


def _slope(lower: Probe, higher: Probe) -> float:
    return (higher.peak - lower.peak) / (higher.occupied - lower.occupied)
