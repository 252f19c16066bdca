"""Train on a task's sources as a mixture, and account for each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evenbatch.sampler._internal import IndexSampler
from evenbatch.training._task import Task


def sizes_by_source(task: Task) -> dict[str, Any]:
    if not task.sources or sum(task.sources.values()) != len(task.sizes):
        raise ValueError(
            f"weights is set, and the task's sources are {task.sources}. Set them to each source's name and its number "
            f"of samples, which must add up to {len(task.sizes):,}."
        )
    for name in (name for name, count in task.sources.items() if not count):
        raise ValueError(
            f"The source {name!r} has no samples to train on, once any validation samples are left out. Remove it, or "
            "validate on other data."
        )
    return dict(zip(task.sources, np.split(np.asarray(task.sizes), _ends(task)[:-1]), strict=True))


def source_tallies(task: Task, batches: Sequence[list[int]], losses: Sequence[Tensor | None]) -> list[float]:
    """This rank's summed loss for each source, and then its count of targets for each."""
    ends = _ends(task)
    sums = np.zeros((len(ends), 2))
    for indices, table in zip(batches, losses, strict=True):
        if table is not None:
            np.add.at(
                sums, np.searchsorted(ends, indices, side="right"), table.detach().to("cpu", torch.float64).numpy()
            )
    return sums.T.ravel().tolist()


def source_metrics(sampler: IndexSampler[Any], sums: Sequence[float]) -> dict[str, dict[str, float | None]]:
    """Each source's share and passes so far, and its mean loss in this step, from all ranks' tallies."""
    served = sampler.served()
    return {
        name: {"share": source.share, "passes": source.passes, "loss": loss / targets if targets else None}
        for (name, source), loss, targets in zip(served.items(), sums, sums[len(served) :], strict=False)
    }


def _ends(task: Task) -> list[int]:
    return np.cumsum(list((task.sources or {}).values())).tolist()
