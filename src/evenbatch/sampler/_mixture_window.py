"""Draw a window of samples from a mixture's sources, and plan it.

Each source gives its next samples until it has its share of the window's *amount*: the summed size, or the count. What
rounding to whole samples leaves over is owed in the next window. The amount is chosen to fill whole steps, so nothing
is carried over. A window is a function of the settings and the progress at its start.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.types import Floats, Ints
from evenbatch.planning import Plan
from evenbatch.planning._internal import Batcher, Options, Problem, plan_epoch, problem_of, with_even_shares
from evenbatch.sampler._mixture_state import Cursor, Progress
from evenbatch.sampler._shuffle import shuffled
from evenbatch.sampler._sources import Source
from evenbatch.sampler._weights import Stages

MOST_IN_WINDOW = 1 << 24  # samples
_USUAL = 1 << 18  # samples in a window
_ENOUGH, _MOST = 32, 4096  # steps in a default window
_FILLS = (0.997, 0.97, 0.9, 0.75)  # to try, of what a trial found that the steps can hold


class _Drawn(NamedTuple):
    """One source's next samples."""

    positions: Ints  # those that were dropped too
    kept: Ints  # places among those
    indices: Ints
    sizes: NDArray[Any]
    amounts: Floats
    due: Floats  # the window's amount at which each is drawn

    def first(self, count: int) -> "_Drawn":
        parts: list[Any] = [one[:count] for one in self[1:]]
        return _Drawn(self.positions[: self.kept[count - 1] + 1 if count else 0], *parts)


@dataclass(frozen=True, eq=False)
class Window:
    start: Progress
    steps: int  # fewer than the plan's, if a stage ends first
    plan: Plan
    problem: Problem
    indices: Ints  # of the plan's samples, among the sources laid end to end
    drawn: list[_Drawn]

    def batch(self, number: int) -> list[int]:
        return self.indices[self.plan.offsets[number] : self.plan.offsets[number + 1]].tolist()

    def after(self, steps: int) -> Progress:
        if not steps:
            return self.start
        cursors, amounts = [], []
        for number, (cursor, drawn) in enumerate(zip(self.start.cursors, self.drawn, strict=True)):
            sizes, got, positions = drawn.sizes[:, 0], drawn.amounts, drawn.positions
            if steps < len(self.plan):
                served, passed = self._served_at[number] < steps, np.ones(len(positions), bool)
                passed[drawn.kept] = served
                sizes, got, positions = sizes[served], got[served], positions[passed]
            size = cursor.size + float(sizes.sum(dtype=np.float64))
            cursors.append(replace(cursor.past(positions), samples=cursor.samples + len(sizes), size=size))
            amounts.append(float(got.sum()))
        total = math.fsum(amounts)
        owing = zip(cursors, amounts, strict=True)
        return Progress(self.start.step + steps, [replace(c, owed=c.owed + c.share * total - got) for c, got in owing])

    @cached_property
    def _served_at(self) -> list[Ints]:
        plan, steps = self.plan, np.empty(len(self.indices), np.int64)
        steps[plan.indices] = np.repeat(np.arange(len(plan)), np.diff(plan.offsets[:: plan.slots]))
        return np.split(steps, np.cumsum([len(drawn.kept) for drawn in self.drawn])[:-1])


class Mixer:
    def __init__(self, sources: list[Source], options: Options, stages: Stages, by: str, window: int | None) -> None:
        self.sources, self.options, self.stages, self.by, self._window = sources, options, stages, by, window
        self._planned = replace(options, oversize="alone")  # what is dropped never reaches the planner
        self._rooms = np.array([one.room for one in problem_of(sources[0].sizes[:1], self._planned).dimensions])
        self._totals = np.array([source.totals[0] if by == "size" else source.kept for source in sources], float)
        self._extents: dict[tuple[float, ...], tuple[int, float]] = {}
        for shares in stages.shares:
            for source, total in zip(sources, self._totals, strict=True):
                if shares[source.name] and not total:
                    raise ValueError(
                        f"{source.name!r} has a weight, but all its samples are dropped or of size 0. Give it a "
                        'weight of 0, raise the budget, or pass by="samples".'
                    )
            self._estimate(list(shares.values()))

    def window(self, start: Progress) -> Window:
        named, left = self.stages.at(start.step)
        shares = tuple(named.values())
        if not np.allclose([cursor.share for cursor in start.cursors], shares, rtol=1e-12, atol=0):
            start = Progress(
                start.step, [replace(c, share=s, owed=0.0) for c, s in zip(start.cursors, shares, strict=True)]
            )
        if shares not in self._extents:
            self._extents[shares] = self._extent(shares)
        steps, amount = self._extents[shares]
        for fill in _FILLS:  # one step too many would leave all the steps of a short window part-full
            drawn = self._draw(start.cursors, amount * fill, self.options.slots)
            plan, problem = self._plan(drawn, start.step)
            if len(plan) <= steps * (2 - fill) or steps >= _ENOUGH:
                break
        if len(plan.indices) < len(plan) * plan.slots:
            drawn = self._draw(start.cursors, amount * fill, len(plan) * plan.slots)
            plan, problem = self._plan(drawn, start.step)
        owners = np.repeat(np.arange(len(drawn)), [len(one.kept) for one in drawn])
        plan = with_even_shares(plan, problem, owners, np.concatenate([one.amounts for one in drawn]))
        indices = np.concatenate([source.start + one.indices for source, one in zip(self.sources, drawn, strict=True)])
        return Window(start, int(min(len(plan), left)), plan, problem, indices[plan.indices], drawn)

    def _plan(self, drawn: list[_Drawn], step: int) -> tuple[Plan, Problem]:
        problem = problem_of(np.concatenate([one.sizes for one in drawn]), self._planned)
        return plan_epoch(problem, step), problem

    def _estimate(self, shares: Sequence[float]) -> tuple[int, float]:
        """The steps in a window, and the amount in a batch, from the sources' totals."""
        passes = np.array(shares) / np.maximum(self._totals, 1e-200)  # for each unit of amount
        samples = float((passes * [source.kept for source in self.sources]).sum())
        sizes = (passes[:, None] * [source.totals for source in self.sources]).sum(axis=0)
        batches = float((sizes / np.maximum(self._rooms, 1e-200)).max())
        batches = min(max(batches, samples / (self.options.max_samples or math.inf), 1e-200), samples)
        in_step = samples / batches * self.options.slots
        steps = self._window or self._usual_steps(shares, batches / self.options.slots, in_step)
        if steps * in_step > MOST_IN_WINDOW:
            raise ValueError(
                f"A window of {steps:,} steps would hold {steps * in_step:.3g} samples, and the limit is "
                f"{MOST_IN_WINDOW:,}. Pass a smaller window, budget or max_samples."
            )
        return steps, 1 / batches

    def _usual_steps(self, shares: Sequence[float], steps_an_amount: float, in_step: float) -> int:
        """A window holds at most one pass over a source, unless a minor source would make it too short to plan well."""
        drawn = [
            (total / share * steps_an_amount, share) for total, share in zip(self._totals, shares, strict=True) if share
        ]
        lasts, weights = np.array(sorted(drawn)).T
        major = lasts[np.searchsorted(np.cumsum(weights), 0.25)]
        usual = min(max(_USUAL / in_step, min(_ENOUGH, 8 * _USUAL / in_step)), _MOST)
        return max(1, int(min(usual, max(lasts[0], min(major, _ENOUGH)))))

    def _extent(self, shares: Sequence[float]) -> tuple[int, float]:
        """The steps in a window, and its amount. A trial shows how much of a batch is lost to padding or gaps."""
        steps, in_batch = self._estimate(shares)
        batches = steps * self.options.slots
        drawn = self._draw([Cursor(share=share) for share in shares], max(batches, 64) * in_batch, 1)
        alone = replace(self._planned, ranks=1, accumulate=1)
        needed = Batcher(problem_of(np.concatenate([one.sizes for one in drawn]), alone)).count
        return steps, batches * max(batches, 64) * in_batch / needed

    def _draw(self, cursors: list[Cursor], amount: float, least: int) -> list[_Drawn]:
        """The samples that are due within `amount`, or else the `least` that are due first."""
        reach = amount
        while True:
            drawn = [self._next(number, cursor, reach) for number, cursor in enumerate(cursors)]
            counts = [len(one.kept) for one in drawn]
            if sum(counts) >= least:
                break
            reach *= 2
        if reach == amount:
            return drawn
        soonest = np.argsort(np.concatenate([one.due for one in drawn]), kind="stable")[:least]
        taken = np.bincount(np.repeat(np.arange(len(drawn)), counts)[soonest], minlength=len(drawn))
        return [one.first(count) for one, count in zip(drawn, taken.tolist(), strict=True)]

    def _next(self, number: int, cursor: Cursor, amount: float) -> _Drawn:
        source, wanted = self.sources[number], max(cursor.share * amount + cursor.owed, 0)
        count = int(1.03 * wanted / self._totals[number] * len(source.sizes)) + 16 if cursor.share else 0
        while True:
            positions = cursor.next_positions(count)
            indices = shuffled(self.options.seed, source.name, len(source.sizes), positions)
            sizes, kept = np.column_stack([column[indices] for column in source.sizes.T]), np.arange(count)
            if source.kept < len(source.sizes):
                kept = np.flatnonzero((sizes <= self._rooms).all(axis=1))
                indices, sizes = indices[kept], sizes[kept]
            amounts = sizes[:, 0].astype(np.float64) if self.by == "size" else np.ones(len(kept))
            due = (np.cumsum(amounts) - amounts / 2 - cursor.owed) / max(cursor.share, 1e-200)
            if (taken := int(np.searchsorted(due, amount, side="right"))) < len(kept) or not count:
                return _Drawn(positions, kept, indices, sizes, amounts, due).first(taken)
            count *= 2
