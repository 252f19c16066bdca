"""Keep the validation samples out of training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from evenbatch.distributed._internal import gathered, raise_on_all_ranks, rank_and_ranks
from evenbatch.training._task import Task


def overlap_of(task: Task, validation: Task | None) -> list[int]:
    """The task's samples that are validation samples too. Every rank calls it, and each looks at a share."""
    if validation is None:
        return []
    rank, ranks = rank_and_ranks()

    def search() -> list[int]:
        keys = set(map(validation.sample_key, range(len(validation.sizes)))) - {None}
        return (
            [index for index in range(rank, len(task.sizes), ranks) if task.sample_key(index) in keys] if keys else []
        )

    return sorted(index for share in gathered(raise_on_all_ranks(search)) for index in share)


def without(task: Task, held_out: Sequence[int]) -> Task:
    if len(held_out) == len(task.sizes):
        raise ValueError(
            "Every training sample is a validation sample too, so none is left to train on. Validate on other data. "
            "To score a model on its training data, evaluate it after training."
        )
    task.hold_out(held_out)
    return _Subset(task, np.delete(np.arange(len(task.sizes)), list(held_out)).tolist()) if held_out else task


class _Subset(Task):
    """The samples `kept` of a task, to train on."""

    def __init__(self, task: Task, kept: list[int]) -> None:
        self._task, self._kept = task, kept
        self.model, self.sizes = task.model, np.asarray(task.sizes)[kept]
        self.layout, self.cost, self.unit = task.layout, task.cost, task.unit
        if task.sources:
            ends = np.searchsorted(kept, np.cumsum(list(task.sources.values())))
            self.sources = dict(zip(task.sources, np.diff(ends, prepend=0).tolist(), strict=True))

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> Any:
        return self._task.batch([self._kept[index] for index in indices], rng)

    def loss(self, batch: Any) -> tuple[Tensor, float | Tensor]:
        loss = self._task.loss(batch)
        self.sample_losses = self._task.sample_losses
        return loss

    def blocks(self) -> list[nn.Module]:
        return self._task.blocks()

    def export(self, folder: Path) -> None:
        self._task.export(folder)
