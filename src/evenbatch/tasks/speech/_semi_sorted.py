"""Batches of a fixed count and like duration, which noise makes different in each epoch."""

import logging
from typing import Any

import numpy as np

from evenbatch._support.random import key_of
from evenbatch._support.types import Floats
from evenbatch.sampler import BatchSampler

_log = logging.getLogger("evenbatch")


def semi_sorted(
    durations: Floats, noise: float, dropped: int, seed: int, epoch: int, **options: Any
) -> list[list[int]]:
    """`noise` is a share of the durations' range. `dropped` samples are left out. `options` are the sampler's."""
    rng, samples = np.random.default_rng(key_of(seed, int(epoch))), len(durations)
    if dropped:
        _log.warning("drop_last leaves %d of %d samples out of epoch %d.", dropped, samples, epoch)
    if dropped == samples:
        return []
    kept = np.delete(np.arange(samples), rng.choice(samples, dropped, replace=False))
    # Noise from zero up gives the same order as noise around zero, and no size below zero.
    noisy = durations[kept] + rng.uniform(0, np.ptp(durations) * noise, len(kept))
    sampler = BatchSampler(noisy, seed=seed, epoch=epoch, jitter=0, empty="filler", **options)
    return [kept[batch].tolist() for batch in sampler]
