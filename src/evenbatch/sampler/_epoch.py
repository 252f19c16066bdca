"""One epoch as a sampler follows it: its plan, and where loops over it start."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenbatch._support.types import Flags
from evenbatch.planning import Plan
from evenbatch.planning._internal import Problem, plan_epoch
from evenbatch.sampler._state import Ledger, Saved


@dataclass(eq=False)
class Epoch:
    number: int
    plan: Plan
    before: Flags | None = None  # the samples that the plan leaves out, because an earlier plan served them
    start: int = 0  # the step at which every pass starts
    ledger: Ledger | None = None

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(self.plan.offsets.data)
        digest.update(self.plan.indices.data)
        return digest.hexdigest()


def resumed(problem: Problem, saved: Saved, current: Epoch) -> Epoch:
    """Carry on with the saved plan if this planner and these options make it again, or else plan the rest anew.

    Nothing about the options or the release is stored. The test is whether the first steps serve the same samples.
    """
    if current.number == saved.epoch and _same(current.before, saved.before):
        plan = current.plan
    else:
        plan = plan_epoch(problem, saved.epoch, saved.before)
    if saved.step <= len(plan):
        served = np.zeros_like(saved.served) if saved.before is None else saved.before.copy()
        served[plan.indices[: plan.offsets[saved.step * plan.slots]]] = True
        if _same(served, saved.served):
            return Epoch(saved.epoch, plan, saved.before, saved.step)
    return Epoch(saved.epoch, plan_epoch(problem, saved.epoch, saved.served), saved.served)


def _same(one: Flags | None, other: Flags | None) -> bool:
    return one is other if one is None or other is None else np.array_equal(one, other)
