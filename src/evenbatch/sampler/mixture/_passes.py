"""`max_passes`: where each source ends, and what the shares are once some have ended."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from evenbatch._support.checks import number
from evenbatch._support.types import Floats
from evenbatch.sampler._weights import Stages
from evenbatch.sampler.mixture._sources import Source

MaxPasses = float | Mapping[str, float | None] | None


def ends_of(max_passes: Any, sources: Sequence[Source]) -> list[float]:
    """The position at which each source drops out, which is infinite if it has no limit."""
    names = [source.name for source in sources]
    by_name = max_passes if isinstance(max_passes, Mapping) else dict.fromkeys(names, max_passes)
    if unknown := sorted(by_name.keys() - set(names), key=str):
        raise ValueError(f"max_passes names {unknown}, and the sources are {names}. Name only those.")

    def end(source: Source) -> float:
        if (passes := by_name.get(source.name)) is None or passes == math.inf:
            return math.inf
        label = f"max_passes[{source.name!r}]" if by_name is max_passes else "max_passes"
        passes = number(label, passes, "Pass a number above zero, or None for no limit.", least=1e-200)
        return max(round(min(passes * len(source.sizes), 2.0**62)), 1)

    return list(map(end, sources))


def among(shares: Sequence[float], has_samples: Sequence[bool] | Any) -> tuple[float, ...]:
    """The shares of the sources that have samples left, in the same ratios. They are all 0 if none has."""
    kept = np.where(has_samples, shares, 0.0)
    if np.array_equal(kept, shares) or not kept.any():
        return tuple(kept.tolist())
    return tuple((kept / math.fsum(kept)).tolist())


def steps_until_empty(stages: Stages, amounts: Floats, in_step: Callable[[Floats], float]) -> float:
    """How long sources with these amounts last, if a step takes `in_step(shares)` of them in all."""
    step, left = 0.0, amounts.copy()
    while True:
        named_shares, steps_in_stage = stages.at(step)
        shares = np.array(among(list(named_shares.values()), left > 0))
        if not shares.any():
            return step
        rates = shares * in_step(shares)
        lasting = np.divide(left, rates, out=np.full(len(left), np.inf), where=rates > 0)
        if (steps := min(float(lasting.min()), steps_in_stage)) == math.inf:
            return math.inf
        left = np.where(lasting <= steps, 0.0, left - rates * steps)
        step = round(step + steps) if steps == steps_in_stage else step + steps
