"""What a batch's loss is a mean over, and how many of those the batch holds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from evenbatch._support.checks import one_of

IGNORED = -100  # as in `tensors._internal`, which needs transformers
Targets = Literal["tokens", "samples", "sum"] | Callable[[Any], Any] | None


@dataclass(frozen=True)
class TargetCounter:
    """Counts a batch's targets.

    Attributes:
        targets: As the user gives it. None is "tokens" for a batch with integer labels, and otherwise "samples".
        shifted: Whether the model predicts each label from the token before it, so that a row's first is no target.
    """

    targets: Targets = None
    shifted: bool = False

    def __post_init__(self) -> None:
        if self.targets is not None and not callable(self.targets):
            one_of("targets", self.targets, ("tokens", "samples", "sum"))

    def count(self, batch: Any, samples: int) -> float:
        """`samples` is the batch's count of them. A filler has none, and so has no targets."""
        if not samples:
            return 0
        if callable(self.targets):
            return _checked_count(self.targets(batch))
        if self.targets in ("samples", "sum"):
            return samples
        labels = labels_in(batch)
        if self.targets is None and (labels is None or labels.is_floating_point()):
            return samples
        if labels is None:
            raise ValueError(
                'targets is "tokens", but the batch has no tensor of labels. Pass a function of a batch that gives '
                "its count of targets."
            )
        if self.shifted and labels.ndim > 1 and batch.get("shift_labels") is None:
            labels = labels[..., 1:]
        return int((labels != IGNORED).sum())

    def weight(self, count: float, mean_count: float, ranks: int) -> float:
        """What to multiply a batch's loss by, before DDP averages the ranks' gradients.

        `count` is the batch's. `mean_count` is that of the recent steps over all ranks, or the step's own for a log.
        """
        if not count:
            return 0.0
        return float(ranks) if self.targets == "sum" else count * ranks / mean_count


def labels_in(batch: Any) -> Tensor | None:
    if not isinstance(batch, Mapping):
        return None
    labels = batch.get("labels") if batch.get("shift_labels") is None else batch["shift_labels"]
    return labels if isinstance(labels, Tensor) else None


def _checked_count(value: Any) -> float:
    try:
        count = float(value)
    except (TypeError, ValueError, RuntimeError):
        count = math.nan
    if not 0 <= count < math.inf:
        raise ValueError(f"targets returned {value!r}. Return one number, zero or more: the batch's count of targets.")
    return count
