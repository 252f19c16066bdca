"""The mean targets of the recent steps, by which a step's summed loss is divided.

Dividing by the step's own count would make a target in a small step count for more than one in a large step.
"""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from evenbatch.planning._internal import Options
from evenbatch.sampler._codec import check_checksum, checksum_of, decoding

RECENT_STEPS = 100


class RecentTargets:
    """A moving average of the steps' targets on all ranks. A step with none makes no update, and is left out."""

    def __init__(self, options: Options) -> None:
        self._step_size = _step_size(options)
        self._counts: deque[float] = deque(maxlen=RECENT_STEPS)

    @property
    def mean(self) -> float:
        return math.fsum(self._counts) / len(self._counts) if self._counts else 0.0

    def mean_with(self, targets: float) -> float:
        """The mean if the next step has this many targets, or 0 if it has none."""
        if not 0 <= targets < math.inf:
            raise ValueError(f"targets add up to {targets}. Pass this rank's count of targets in the step.")
        counts = [*self._counts, float(targets)][-RECENT_STEPS:]
        return math.fsum(counts) / len(counts) if targets else 0.0

    def add(self, targets: float) -> float:
        """Record a step, and return its `mean_with`."""
        mean = self.mean_with(targets)
        if targets:
            self._counts.append(float(targets))
        return mean

    def state(self) -> dict[str, Any]:
        fields = {"step_size": self._step_size, "counts": list(self._counts)}
        return fields | {"checksum": checksum_of(fields)}

    def load(self, state: Mapping[str, Any]) -> None:
        """From a sampler's state. Steps of another size say nothing of these, so their counts are left out."""
        counts: list[float] = []
        if state["format"] > 1:
            with decoding():
                check_checksum(saved := state["recent_targets"])
            counts = saved["counts"] if saved["step_size"] == self._step_size else []
        self._counts = deque(counts, maxlen=RECENT_STEPS)


def _step_size(options: Options) -> str:
    """The limits on a whole step, which are the same however it is divided among the ranks."""
    limits = [*np.ravel(np.array(options.batch_budget, object)), options.max_samples]
    in_step = ["-" if limit is None else f"{float(limit) * options.slots:.12g}" for limit in limits]
    return " ".join([*np.ravel(options.layout), *in_step])
