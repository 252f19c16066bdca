"""A step as the user gets it, with its loss scale."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, SupportsFloat, TypeVar

from evenbatch.sampler._ranks import RankGroup

Batch = TypeVar("Batch")


class StepWeight:
    """One step's loss scale. The step enters the mean once, however often its scale is asked for."""

    def __init__(self, group: RankGroup, add: Callable[[float], float]) -> None:
        self._group, self._add = group, add
        self._targets: float | None = None
        self._scale = 0.0

    def scale(self, targets: float, summed: bool) -> float:
        if self._targets is None:
            mean = self._add(targets if summed else self._group.summed(targets))
            self._targets, self._scale = targets, self._group.ranks / mean if mean else 0.0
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
