"""Follow the loops over an epoch or a mixture: how far the latest has come, and whether it was only a peek.

A *route* is the batches that a loop yields, from its first: the rest of an epoch, or of a mixture. A *peek* is a loop
that took no more than one step. It neither moves the sampler on to another route, nor takes back an earlier position.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, Protocol, Self, TypeVar

from evenbatch._support.checks import whole
from evenbatch.sampler._draws import Draws
from evenbatch.sampler._ranks import Place
from evenbatch.sampler._recent_targets import RecentTargets
from evenbatch.sampler._steps import Batch

Route = TypeVar("Route")
_MOST_PEEKS = 16  # in a row. More are a program that takes each batch with next(iter(loader)).
_MOST_AHEAD = 1024  # steps that a loader draws before training


@dataclass(eq=False)
class Loop(Generic[Route]):
    route: Route
    length: int  # batches
    peek: int  # the most batches that it may take and still be a peek
    draws: Draws = field(default_factory=Draws)
    by_steps: bool = False  # `steps` runs it, and its draws are the batches that were handed out

    @property
    def is_peek(self) -> bool:
        return self.draws.taken <= self.peek and not self.draws.ended


class Loops(Generic[Route]):
    """Those since the sampler was built, was loaded, or was given another epoch."""

    def __init__(self, accumulate: int) -> None:
        self.accumulate = accumulate
        self.stepping: Loop[Route] | None = None  # while `steps` runs, other loops do not count
        self._newest: Loop[Route] | None = None
        self._earlier: Loop[Route] | None = None  # the last before it that was no peek
        self._peeks = 0
        self._drawn_ahead: deque[tuple[int, dict[str, Any]]] = deque(maxlen=_MOST_AHEAD)  # see `keep_current`

    @property
    def last(self) -> Loop[Route] | None:
        """The last loop that was no peek."""
        return self._newest if self._newest and not self._newest.is_peek else self._earlier

    def begin(self, route: Route, length: int) -> Loop[Route]:
        if not self.stepping and self._newest and (taken := self._newest.draws.taken):
            self._peeks = self._peeks + 1 if taken <= self.accumulate else 0
        loop = Loop(route, length, self.accumulate if self._peeks < _MOST_PEEKS else 0)
        self.note(loop)
        return loop

    def note(self, loop: Loop[Route]) -> None:
        """This loop is the one that runs now."""
        if loop is not self._newest and not self.stepping:
            self._earlier, self._newest = self.last, loop

    def route(self, route: Route) -> Route:
        """The route that is being trained on, or else the sampler's own."""
        return loop.route if (loop := self._counted(None)) else route

    def position(self, route: Route, length: int, consumed: int | None) -> tuple[Route, int]:
        """The route that is being trained on, and its finished steps. `route` and `length` are the sampler's."""
        loop = self._counted(consumed) or Loop(route, length, 0)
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
        return loop.route, int(consumed) // self.accumulate

    def _counted(self, consumed: int | None) -> Loop[Route] | None:
        """A loop at its first step looks like a peek. It is none if it is still open, or if `steps` ran it."""
        newest, last = self._newest, self.last
        if newest is None or last is None or newest is self.stepping:
            return newest
        if newest.route is last.route:
            return last
        draws = newest.draws
        if consumed is not None and not draws.drawn:
            return newest
        return newest if (newest.by_steps or draws.is_open) and (draws.taken or consumed is not None) else last

    def steps(self, batches: Iterator[Batch], route: Route, length: int) -> Iterator[list[Batch]]:
        """Group a route's batches. A step is finished once it is handed out."""
        self.stepping = loop = self.begin(route, length)
        loop.by_steps = True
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


class _Sampler(Protocol):
    _loops: Loops[Any]
    _place: Place

    @property
    def _sample_count(self) -> int: ...
    def _begin_loop(self) -> Loop[Any]: ...
    def _indices(self, route: Any, turn: int) -> list[int]: ...
    def _check_may_go_on(self, loop: Loop[Any]) -> None: ...
    def _state(self, route: Any, steps: int) -> dict[str, Any]: ...
    def _load_for_loader(self, state: Mapping[str, Any]) -> None: ...


class Indices:
    """A sampler's iterator. It has a state of its own for torchdata's `StatefulDataLoader`, which pairs each batch with
    the state at the moment that it was drawn.
    """

    def __init__(self, sampler: _Sampler) -> None:
        self._sampler = sampler
        self._begin()

    def _begin(self) -> None:
        self._loop, self._loops, self._checked = self._sampler._begin_loop(), self._sampler._loops, False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[int]:
        sampler, loop, draws = self._sampler, self._loop, self._loop.draws
        if not (draws.drawn or draws.exhausted):
            draws.find_loader(sampler, self)
            if draws.dataset_length not in (None, sampler._sample_count):
                raise ValueError(
                    f"There are {sampler._sample_count:,} sizes for the loader's {draws.dataset_length:,} samples. "
                    "Give each sample a size, in the dataset's order. To serve some, use torch.utils.data.Subset."
                )
        draws.exhausted = draws.drawn == loop.length
        self._loops.note(loop)
        if not (self._checked or loop.is_peek or self._loops.stepping):
            self._checked = True
            sampler._check_may_go_on(loop)
        if draws.exhausted:
            raise StopIteration
        draws.drawn += 1
        return sampler._indices(loop.route, draws.drawn - 1)

    def state_dict(self) -> dict[str, Any]:
        steps = self._loop.draws.drawn // self._loops.accumulate
        return self._loops.keep_current(steps, self._sampler._state(self._loop.route, steps))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sampler._load_for_loader(state)
        self._begin()
        self._loop.draws.exhausted = not self._loop.length  # the loader drops such a loop, and begins the next


def _other_loader(how_many: str, length: int) -> RuntimeError:
    return RuntimeError(
        f"The loader gave {how_many} than the sampler's {length:,} batches. Build it with batch_sampler=sampler, "
        "and do not shard it again, as accelerator.prepare does."
    )
