"""Train twice on the same samples, to time a plan against shuffled, padded batches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from evenbatch.distributed._internal import gathered
from evenbatch.planning import Cost
from evenbatch.training._cost import cost_of
from evenbatch.training._loop import fit
from evenbatch.training._settings import Settings
from evenbatch.training._task import Task


@dataclass(frozen=True)
class Lap:
    """One epoch. `seconds` is the slowest rank's, and `cost` is that of all batches, with their padding."""

    task: Task
    steps: int
    seconds: float
    cost: float


def race(new_task: Callable[[bool], Task], batch_size: int, warm_up: int = 0, **settings: Any) -> tuple[Lap, Lap]:
    """Return the plan's lap and the shuffle's. Both take the same mean size of step.

    Args:
        new_task: Makes a task with a new model. Given True, the task must pad its batches.
        batch_size: The samples in a shuffled batch.
        warm_up: Steps to take first, which are not timed.
        settings: For both runs.
    """
    planned = new_task(False)
    sizes = np.asarray(planned.sizes, float)
    budget = max(1.01 * batch_size * sizes.mean(), sizes.max())
    cost = cost_of(planned)
    costs = cost(sizes) if isinstance(cost, Cost) else sizes
    planned_lap = Lap(planned, *_timed(planned, Settings(budget=budget, **settings), warm_up), float(costs.sum()))

    padded = new_task(True)
    shuffled = _SizesHidden(padded)
    steps, seconds = _timed(shuffled, Settings(max_samples=batch_size, fair=False, **settings), warm_up)
    rank_cost = sum(len(batch) * float(costs[batch].max()) for batch in shuffled.batches[-steps:])
    return planned_lap, Lap(padded, steps, seconds, sum(gathered(rank_cost)))


def _timed(task: Task, settings: Settings, warm_up: int) -> tuple[int, float]:
    if warm_up:
        fit(task, replace(settings, steps=warm_up))
    result = fit(task, settings)
    return result.steps, max(gathered(result.seconds))


class _SizesHidden(Task):
    """With equal sizes, a plan is a plain shuffle."""

    def __init__(self, task: Task) -> None:
        self._task, self.model, self.sizes = task, task.model, np.ones(len(task.sizes))
        self.batches: list[list[int]] = []  # those that were run

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> Any:
        return self._task.batch(indices, rng), indices

    def loss(self, batch: Any) -> tuple[Tensor, float | Tensor]:
        tensors, indices = batch
        self.batches.append(indices)
        return self._task.loss(tensors)
