"""One epoch as a sampler follows it: its plan, and where loops over it start."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from evenbatch._support.types import Flags
from evenbatch.planning import Plan
from evenbatch.planning._internal import Problem, filler_of, plan_epoch
from evenbatch.sampler._interface import Served
from evenbatch.sampler.epoch._state import Saved, StateWriter, fingerprint_of


@dataclass(eq=False)
class Samples:
    """What all epochs share."""

    problem: Problem

    def __len__(self) -> int:
        return len(self.problem.sizes)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.problem.sizes)

    @cached_property
    def filler(self) -> int:
        """The smallest sample that fits and is not empty, with each dimension measured against its mean."""
        sizes, over = self.problem.sizes, self.problem.over
        relative = (sizes / np.maximum(sizes.mean(axis=0, dtype=np.float64), 1e-200)).sum(axis=1)
        relative[relative == 0] = np.finfo(relative.dtype).max  # a model takes no empty row
        if over is not None and not over.all():
            relative[over] = np.inf
        return int(relative.argmin())


@dataclass(eq=False)
class EpochSchedule:
    samples: Samples
    epoch: int
    plan: Plan
    before: Flags | None = None  # the samples that the plan leaves out, because an earlier plan served them
    start: int = 0  # the plan's step at which every loop starts

    @property
    def steps(self) -> int:
        return len(self.plan) - self.start

    def batch(self, number: int) -> list[int]:
        first, end = self._bounds(number)
        return self.plan.indices[first:end].tolist() or [self._filler(number)]

    def is_real(self, number: int) -> bool:
        first, end = self._bounds(number)
        return end > first

    def state(self, steps: int) -> dict[str, Any]:
        return self._writer.state(self.start + steps)

    def served(self, steps: int) -> dict[str, Served]:
        return {}

    def facts(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "plan": self._digest, "position": self.start}

    def _filler(self, number: int) -> int:
        shared = filler_of(self.plan, *divmod(self.start * self.plan.slots + number, self.plan.slots))
        return self.samples.filler if shared is None else shared

    def _bounds(self, number: int) -> list[int]:
        batch = self.start * self.plan.slots + number
        return self.plan.offsets[batch : batch + 2].tolist()

    @cached_property
    def _writer(self) -> StateWriter:
        return StateWriter(self.plan, self.epoch, len(self.samples), self.samples.fingerprint, self.before)

    @cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256(self.plan.offsets.data)
        digest.update(self.plan.indices.data)
        return digest.hexdigest()


def planned(samples: Samples, epoch: int, before: Flags | None = None) -> EpochSchedule:
    return EpochSchedule(samples, epoch, plan_epoch(samples.problem, epoch, before), before)


def resumed(saved: Saved, current: EpochSchedule) -> EpochSchedule:
    """Carry on with the saved plan if this planner and these options make it again, or else plan the rest anew.

    Nothing about the options or the release is stored. The test is whether the first steps serve the same samples.
    """
    samples = current.samples
    is_current = current.epoch == saved.epoch and _same(current.before, saved.before)
    plan = current.plan if is_current else plan_epoch(samples.problem, saved.epoch, saved.before)
    if saved.step <= len(plan):
        served = np.zeros_like(saved.served) if saved.before is None else saved.before.copy()
        served[plan.indices[: plan.offsets[saved.step * plan.slots]]] = True
        if _same(served, saved.served):
            return EpochSchedule(samples, saved.epoch, plan, saved.before, saved.step)
    return planned(samples, saved.epoch, saved.served)


def _same(first: Flags | None, second: Flags | None) -> bool:
    return first is second if first is None or second is None else np.array_equal(first, second)
