"""Group a loader's batches into steps, and count those that are finished."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, SupportsFloat, TypeVar

from evenbatch._support.checks import whole
from evenbatch.sampler._ranks import Place
from evenbatch.sampler._recent_targets import RecentTargets

Batch = TypeVar("Batch")
_MOST_AHEAD = 1024  # batches that a loader draws before the first step


class StepWeight:
    """One step's loss scale. The step enters the mean once, however often its scale is asked for."""

    def __init__(self, place: Place, add: Callable[[float], float]) -> None:
        self._place, self._add = place, add
        self._targets: float | None = None
        self._scale = 0.0

    def scale(self, targets: float, summed: bool) -> float:
        if self._targets is None:
            mean = self._add(targets if summed else self._place.summed(targets))
            self._targets, self._scale = targets, self._place.ranks / mean if mean else 0.0
        elif targets != self._targets:
            raise ValueError(
                f"targets is {targets:g}, and was {self._targets:g} for this step. Call loss_scale once a step, with "
                "the targets of all its batches."
            )
        return self._scale


@dataclass(frozen=True)
class Step(Generic[Batch]):
    """This rank's part of one optimiser update.

    Attributes:
        batches: The `accumulate` batches to run before the update.
        real: False for each batch that is a filler, whose loss must be multiplied by zero.
    """

    batches: list[Batch]
    real: list[bool]
    _weight: StepWeight | None = field(default=None, repr=False, compare=False)

    def loss_scale(self, targets: SupportsFloat, *, summed: bool = False) -> float:
        """What to multiply each batch's summed loss by, so that under DDP every target of the run counts the same.

        It is ranks ÷ the mean targets of the last 100 steps, this one included. It is 0 if no rank has a target: skip
        that update. Every rank must call it, once a step.

        Args:
            targets: This rank's count of targets, over all its batches in the step. A filler has none.
            summed: Whether `targets` is already the sum over all ranks. They then do not communicate.
        """
        if self._weight is None:
            raise ValueError("This step is not a sampler's, so it has no recent steps. Take it from steps().")
        return self._weight.scale(float(targets), summed)


def in_order(loader: Iterable[Batch]) -> Iterator[Batch]:
    """Call it before reading the sampler's position, because a `StatefulDataLoader` loads its state here."""
    if not getattr(loader, "in_order", True):
        raise ValueError("The loader has in_order=False, which mixes up the steps. Build it with in_order=True.")
    return iter(loader)


class Tally:
    """How far the latest pass over a sampler has come: by `steps` if it runs the pass, as loader workers draw ahead."""

    def __init__(self) -> None:
        self.drawn = 0  # batches
        self._stepped: int | None = None  # what `steps` has handed out, if the latest pass is its own
        self._stepping = False
        self._drawn_ahead: deque[tuple[int, dict[str, Any]]] = deque()  # a step, and the recent targets in its state

    def begin_pass(self) -> None:
        self.drawn = 0
        if not self._stepping:
            self._stepped = None
            self._drawn_ahead.clear()

    def steps(self, batches: Iterator[Batch], remaining: int, accumulate: int) -> Iterator[list[Batch]]:
        """Group the `remaining` batches of a pass. A step is finished once it is handed out."""
        self._stepped, self._stepping = 0, True
        try:
            for step in range(remaining // accumulate):
                if len(taken := list(islice(batches, accumulate))) < accumulate:
                    raise _other_loader("fewer", remaining)
                self._stepped = step + 1
                yield taken
            for _ in batches:
                raise _other_loader("more", remaining)
        finally:
            self._stepping = False

    def keep_current(self, step: int, state: dict[str, Any]) -> dict[str, Any]:
        """A `StatefulDataLoader` takes a step's state as its workers draw it, before its targets are known."""
        while self._drawn_ahead and self._drawn_ahead[0][0] < (self._stepped or 0):
            self._drawn_ahead.popleft()
        self._drawn_ahead.append((step, state["recent_targets"]))
        if self._stepped is None and len(self._drawn_ahead) > _MOST_AHEAD:
            self._drawn_ahead.popleft()
        return state

    def add_targets(self, recent: RecentTargets, targets: float) -> float:
        """Add the current step to `recent`, and to the states that were taken ahead of it."""
        mean = recent.add(targets)
        if self._drawn_ahead:
            now = recent.state()
            for step, saved in self._drawn_ahead:
                if step >= (self._stepped or 0):
                    saved.update(now)
        return mean

    def finished(self, consumed: int | None, remaining: int, accumulate: int) -> int:
        """The whole steps of this pass, by the caller's count of `consumed` batches if there is one."""
        if consumed is None:
            return self.drawn // accumulate if self._stepped is None else self._stepped
        if whole("consumed", consumed, least=0) > remaining:
            raise ValueError(
                f"consumed is {consumed}, but this pass has only {remaining} batches. Count this rank's batches since "
                "the pass began, not since the epoch or the run did."
            )
        return int(consumed) // accumulate


def _other_loader(how_many: str, remaining: int) -> RuntimeError:
    return RuntimeError(
        f"The loader gave {how_many} than the sampler's {remaining:,} batches. Build it with batch_sampler=sampler, "
        "and do not shard it again, as accelerator.prepare does."
    )
