"""The position of an epoch or a mixture: how far the latest loop over it has come, and whether that was only a peek.

A *peek* is a loop that took no more than one step. It neither moves the sampler on to another schedule, nor takes back
an earlier position.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, Protocol, TypeVar

from evenbatch._support.checks import whole
from evenbatch.sampler._draws import Draws
from evenbatch.sampler._interface import Served
from evenbatch.sampler._recent_targets import RecentTargets
from evenbatch.sampler._steps import Batch

_MOST_PEEKS = 16  # in a row. More are a program that takes each batch with next(iter(loader)).
_MOST_AHEAD = 1024  # steps that a loader draws before training


class Schedule(Protocol):
    """All ranks' batches from a position on: the rest of an epoch, or of a mixture. Numbers count from there."""

    epoch: int

    @property
    def steps(self) -> int: ...

    def batch(self, number: int) -> list[int]:
        """Its indices, which are a filler's if the slot is empty."""

    def is_real(self, number: int) -> bool: ...

    def state(self, steps: int) -> dict[str, Any]: ...

    def served(self, steps: int) -> dict[str, Served]: ...

    def facts(self) -> dict[str, Any]:
        """What must be the same on every rank."""


AnySchedule = TypeVar("AnySchedule", bound=Schedule)


@dataclass(eq=False)
class Loop(Generic[AnySchedule]):
    schedule: AnySchedule
    length: int  # batches
    peek: int  # the most batches that it may take and still be a peek
    draws: Draws = field(default_factory=Draws)
    by_steps: bool = False  # `steps` runs it, and its draws are the batches that were handed out

    @property
    def is_peek(self) -> bool:
        return self.draws.taken <= self.peek and not self.draws.ended


class Loops(Generic[AnySchedule]):
    """Those since the sampler was built, was loaded, or was given another epoch."""

    def __init__(self, accumulate: int) -> None:
        self.accumulate = accumulate
        self.stepping: Loop[AnySchedule] | None = None  # while `steps` runs, other loops do not count
        self._newest: Loop[AnySchedule] | None = None
        self._earlier: Loop[AnySchedule] | None = None  # the last before it that was no peek
        self._peeks = 0
        self._drawn_ahead: deque[tuple[int, dict[str, Any]]] = deque(maxlen=_MOST_AHEAD)  # see `keep_current`

    @property
    def last(self) -> Loop[AnySchedule] | None:
        """The last loop that was no peek."""
        return self._newest if self._newest and not self._newest.is_peek else self._earlier

    def begin(self, schedule: AnySchedule) -> Loop[AnySchedule]:
        if not self.stepping and self._newest and (taken := self._newest.draws.taken):
            self._peeks = self._peeks + 1 if taken <= self.accumulate else 0
        loop = Loop(schedule, schedule.steps * self.accumulate, self.accumulate if self._peeks < _MOST_PEEKS else 0)
        self.note(loop)
        return loop

    def note(self, loop: Loop[AnySchedule]) -> None:
        """This loop is the one that runs now."""
        if loop is not self._newest and not self.stepping:
            self._earlier, self._newest = self.last, loop

    def schedule(self, schedule: AnySchedule) -> AnySchedule:
        """The schedule that is being trained on, or else the sampler's own."""
        return loop.schedule if (loop := self._counted(None)) else schedule

    def position(self, schedule: AnySchedule, consumed: int | None) -> tuple[AnySchedule, int]:
        """The schedule that is being trained on, and its finished steps. `schedule` is the sampler's."""
        loop = self._counted(consumed) or Loop(schedule, schedule.steps * self.accumulate, 0)
        if consumed is None:
            if not loop.draws.is_exact:
                raise RuntimeError(
                    "The loop's batches are drawn ahead, on another thread or out of order, so the sampler cannot tell "
                    "which were trained on. Loop over sampler.steps(loader), or pass consumed=, the number of batches "
                    "that this rank has trained on, in order, since the loop began."
                )
            consumed = loop.draws.taken
        elif whole("consumed", consumed, least=0) > loop.length:
            raise ValueError(
                f"consumed is {consumed}, but this pass has only {loop.length} batches. Count this rank's batches "
                "since the pass began, not since the epoch or the run did."
            )
        return loop.schedule, int(consumed) // self.accumulate

    def _counted(self, consumed: int | None) -> Loop[AnySchedule] | None:
        """A loop at its first step looks like a peek. It is none if it is still open, or if `steps` ran it."""
        newest, last = self._newest, self.last
        if newest is None or last is None or newest is self.stepping:
            return newest
        if newest.schedule is last.schedule:
            return last
        draws = newest.draws
        if consumed is not None and not draws.drawn:
            return newest
        return newest if (newest.by_steps or draws.is_open) and (draws.taken or consumed is not None) else last

    def steps(self, batches: Iterator[Batch], schedule: AnySchedule) -> Iterator[list[Batch]]:
        """Group a schedule's batches. A step is finished once it is handed out."""
        self.stepping = loop = self.begin(schedule)
        loop.by_steps, length = True, loop.length
        try:
            for _ in range(length // self.accumulate):
                if len(taken := list(islice(batches, self.accumulate))) < self.accumulate:
                    raise _other_loader("fewer", length)
                loop.draws.drawn += self.accumulate
                yield taken
            for _ in batches:
                raise _other_loader("more", length)
            loop.draws.exhausted = True
        finally:
            if self.stepping is loop:
                self.stepping = None
                self._drawn_ahead.clear()

    def keep_current(self, step: int, state: dict[str, Any]) -> dict[str, Any]:
        """A `StatefulDataLoader` takes a step's state as its workers draw it, before its targets are known."""
        self._drawn_ahead.append((step, state["recent_targets"]))
        return state

    def add_targets(self, recent: RecentTargets, targets: float) -> float:
        """Add the current step to `recent`, and to the states that were taken ahead of it."""
        mean = recent.add(targets)
        if self._drawn_ahead and self.stepping:
            now, finished = recent.state(), self.stepping.draws.drawn // self.accumulate
            self._drawn_ahead = deque((entry for entry in self._drawn_ahead if entry[0] >= finished), _MOST_AHEAD)
            for _, saved in self._drawn_ahead:
                saved.update(now)
        return mean


def _other_loader(how_many: str, length: int) -> RuntimeError:
    return RuntimeError(
        f"The loader gave {how_many} than the sampler's {length:,} batches. Build it with batch_sampler=sampler, "
        "and do not shard it again, as accelerator.prepare does."
    )
