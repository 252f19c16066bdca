"""A cost from the clock."""

import time
from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from evenbatch._support.checks import array_of, checked_sizes, number, whole
from evenbatch._support.types import Floats
from evenbatch.distributed._internal import rank_and_ranks, summed
from evenbatch.planning import Cost

_SHARES = (0.02, 0.1, 0.25, 0.45, 0.65, 0.8, 0.92, 1.0)  # of the work, from the smallest samples up


def calibrate(
    step: Callable[[list[int]], object],
    sizes: ArrayLike,
    budget: float | None = None,
    *,
    max_samples: int = 1024,
    rounds: int = 3,
    group: Any = None,
) -> Cost:
    """Time `step` on a few batches, and return the cost that fits best, in seconds.

    Each batch holds samples of one size, repeated if need be, so the cost holds for both layouts. In a process group,
    every rank must call this, and all get the same cost.

    Args:
        step: Runs the forward and backward pass for a list of sample indices. It should not update the model.
        sizes: One number for each sample.
        budget: The batches fill it. Pass the plan's, so that a step's fixed time is shared out as it will be. By
            default 8 × the mean size, or the largest size if that is more. Samples over it are not run.
        max_samples: The most samples in a batch.
        rounds: How often each batch is timed, after one run that is not. The shortest time counts, since other work
            on the machine only ever adds to it.
        group: The data-parallel process group, when that is not the whole world.
    """
    table = checked_sizes(array_of(sizes))
    if table.shape[1] != 1:
        raise ValueError(f"sizes has {table.shape[1]} dimensions. Calibrate each on its own, with a step for its part.")
    flat, most = table[:, 0].astype(float), whole("max_samples", max_samples, least=1)
    usual = max(8 * flat.sum() / max(len(flat), 1), flat.max(initial=1e-200))
    limit = usual if budget is None else number("budget", budget, "Pass a number above zero.", least=1e-200)
    ordered = np.sort(flat[(flat > 0) & (flat <= limit)])
    if not len(ordered):
        raise ValueError("No size is above zero and within the budget. Pass the samples' sizes, or a larger budget.")
    work = ordered.cumsum()
    chosen = np.unique(ordered[np.searchsorted(work, work[-1] * np.array(_SHARES))])
    counts = np.minimum(limit // chosen, most)
    batches = [np.resize(np.flatnonzero(flat == size), int(count)) for size, count in zip(chosen, counts, strict=True)]

    times = [[_seconds(step, batch.tolist()) for batch in batches] for _ in range(1 + whole("rounds", rounds, least=1))]
    seconds = np.array(summed(np.min(times[1:], axis=0).tolist(), group)) / rank_and_ranks(group)[1]
    per_sample, linear, quadratic = _fitted(counts[:, None] * chosen[:, None] ** [0, 1, 2], seconds)
    return Cost(per_sample=per_sample, linear=linear, quadratic=quadratic)


def _seconds(step: Callable[[list[int]], object], batch: list[int]) -> float:
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    step(batch)
    return max(now() - start, 1e-9)


def _fitted(terms: Floats, seconds: Floats) -> Floats:
    """The least relative error with no weight below zero. It is the plain fit of some subset of the three terms."""
    shares = terms / seconds[:, None]
    scales, best, least = shares.max(axis=0), np.zeros(3), np.inf
    for subset in (list(chosen) for count in (1, 2, 3) for chosen in combinations((1, 2, 0), count)):
        weights = np.zeros(3)
        weights[subset] = np.linalg.lstsq((shares / scales)[:, subset], np.ones(len(shares)))[0] / scales[subset]
        error = float(np.square(shares @ weights - 1).sum())
        if weights.min() >= 0 and error < least - 1e-12:
            best, least = weights, error
    return best
