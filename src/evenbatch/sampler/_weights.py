"""The shares in which several sources are drawn, at each step."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evenbatch._support.checks import number, whole

Weights = Mapping[str, float] | Mapping[int, Mapping[str, float]] | None
MOST_SOURCES = 10_000


@dataclass(frozen=True)
class Stages:
    firsts: list[int]  # each stage's first step
    shares: list[dict[str, float]]  # that add up to 1

    def at(self, step: float) -> tuple[dict[str, float], float]:
        """The shares at a step, and the number of steps for which they still hold."""
        stage = bisect_right(self.firsts, step)
        return self.shares[stage - 1], self.firsts[stage] - step if stage < len(self.firsts) else math.inf


def check_names(argument: str, sources: Mapping[Any, Any]) -> None:
    if not 0 < len(sources) <= MOST_SOURCES:
        raise ValueError(f"{argument} has {len(sources):,} sources. Pass from 1 to {MOST_SOURCES:,}.")
    for name in sources:
        if not isinstance(name, str):
            raise TypeError(f"{argument} has the key {name!r}. Name each source with a string.")


def stages_of(weights: Any, names: Sequence[str]) -> Stages:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights is {weights!r}. Pass a dict with a weight for each of {list(names)}.")
    if not any(isinstance(value, Mapping) for value in weights.values()):
        return Stages([0], [_shares("weights", weights, names)])
    stages = {  # JSON and some config files turn a number that is a key into a string
        whole("A stage's first step", int(key) if isinstance(key, str) and key.isdecimal() else key, least=0): stage
        for key, stage in weights.items()
    }
    if 0 not in stages or len(stages) < len(weights):
        raise ValueError(f"The stages of weights begin at {list(weights)}. Begin one at step 0, and no two together.")
    firsts = sorted(stages)
    return Stages(firsts, [_shares(f"weights[{first}]", stages[first], names) for first in firsts])


def _shares(label: str, weights: Any, names: Sequence[str]) -> dict[str, float]:
    if not isinstance(weights, Mapping):
        raise TypeError(f"{label} is {weights!r}. Give each stage a dict of weights.")
    if set(weights) != set(names):
        raise ValueError(
            f"{label} names {list(weights)}, and the sources are {list(names)}. Give each source a weight. It may be 0."
        )
    remedy = "Pass a finite number, zero or more."
    values = {name: number(f"{label}[{name!r}]", weights[name], remedy, least=0) for name in names}
    if not (largest := max(values.values())):
        raise ValueError(f"{label} are all 0. Give a source a weight above zero.")
    total = math.fsum(value / largest for value in values.values())
    return {name: value / largest / total for name, value in values.items()}
