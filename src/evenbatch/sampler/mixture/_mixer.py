"""Draw a window of samples from a mixture's sources, and plan it.

Each source gives its next samples until it has its share of the window's *amount*: the summed size, or the count. What
rounding to whole samples leaves over is owed in the next window. The amount is chosen to fill whole steps, so nothing
is carried over. A window is a function of the settings and the progress at its start.

A window is served in any order, so one that held the end of a source's pass would mix it with the next pass. It
therefore stops short of that end, and the next window, which crosses it, is as short as we can afford. The same
goes for the point at which a source reaches `max_passes`.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evenbatch._support.types import Floats
from evenbatch.planning import Plan
from evenbatch.planning._internal import Batcher, Options, Problem, plan_epoch, problem_of, with_even_shares
from evenbatch.sampler._weights import Stages
from evenbatch.sampler.mixture._passes import among, steps_until_empty
from evenbatch.sampler.mixture._shuffle import shuffled
from evenbatch.sampler.mixture._sources import Source
from evenbatch.sampler.mixture._state import Cursor, Progress
from evenbatch.sampler.mixture._window import Drawn, MixtureWindow

_log = logging.getLogger("evenbatch")
MOST_IN_WINDOW = 1 << 24  # samples
_USUAL = 1 << 18  # samples in a window
_ENOUGH, _MOST = 32, 4096  # steps in a default window
_PADDED_STEPS, _PADDED_BATCHES = 8, 256  # the least in a default window, for batches of like sizes
_BETWEEN_PASS_ENDS = {"padded": 48, "packed": 16}  # the fewest batches that pay for stopping at each end
_SURE_SHARE = 0.99  # of the steps that the sources' totals would last
_FILLS = (0.997, 0.97, 0.9, 0.75)  # to try, of what a trial found that the steps can hold


class _Extent(NamedTuple):
    """The windows under one set of shares."""

    steps: int
    amount: float  # in that many steps
    kept_apart: list[int]  # the sources whose passes last long enough to end a window
    crossing: int  # the steps of a window that holds the end of such a pass
    in_step: int  # the samples that fill a step exactly, if they have one size. Otherwise 0


class Mixer:
    def __init__(
        self, sources: list[Source], options: Options, stages: Stages, by: str, window: int | None, ends: list[float]
    ) -> None:
        self.ends = ends  # the position at which each source drops out
        self._announced: set[str] = set()  # the sources that have
        self.sources, self.options, self.stages, self.by, self._window = sources, options, stages, by, window
        self._planned = replace(options, oversize="alone")  # what is dropped never reaches the planner
        dimensions = problem_of(sources[0].sizes[:1], self._planned).dimensions
        self._rooms = np.array([dimension.room for dimension in dimensions])
        self._largest = np.array([dimension.largest for dimension in dimensions])
        self._layout = "padded" if any(dimension.padded for dimension in dimensions) else "packed"
        self._totals = np.array([source.amount(by) for source in sources])
        self._kept = np.array([source.kept for source in sources])
        self._summed_sizes = np.array([source.totals for source in sources])
        self._extents: dict[tuple[float, ...], _Extent] = {}  # for the last two sets of shares
        for shares in stages.shares:
            for source, total in zip(sources, self._totals, strict=True):
                if shares[source.name] and not total:
                    raise ValueError(
                        f"{source.name!r} has a weight, but all its samples are dropped or of size 0. Give it a "
                        'weight of 0, raise the budget, or pass by="samples".'
                    )
            self._estimate(list(shares.values()))

    def window(self, start: Progress) -> MixtureWindow:
        named_shares, steps_in_stage = self.stages.at(start.step)
        shares = self._shares_left(start, list(named_shares.values()))
        start = _at_shares(start, shares)
        if shares not in self._extents:
            self._extents = dict(list(self._extents.items())[-1:]) | {shares: self._extent(shares)}
        drawn, plan, problem = self._whole_steps(start, self._extents[shares])
        owners = np.repeat(np.arange(len(drawn)), [len(part.kept) for part in drawn])
        plan = with_even_shares(plan, problem, owners, np.concatenate([part.amounts for part in drawn]))
        indices = [source.start + part.indices for source, part in zip(self.sources, drawn, strict=True)]
        steps = int(min(len(plan), steps_in_stage))
        return MixtureWindow(start, steps, plan, np.concatenate(indices)[plan.indices], drawn)

    def most_steps(self) -> float:
        """The steps that `max_passes` is sure to leave samples for. No step holds more than full batches."""
        passes = np.array(self.ends, float) / [len(source.sizes) for source in self.sources]
        if all(np.isinf(passes[np.flatnonzero(list(shares.values()))]).any() for shares in self.stages.shares):
            return math.inf
        amounts = np.multiply(passes, self._totals, out=np.zeros(len(passes)), where=self._totals > 0)
        steps = steps_until_empty(self.stages, amounts, lambda shares: self.options.slots / self._in_amount(shares)[1])
        return steps if steps == math.inf else int(steps * _SURE_SHARE)

    def _shares_left(self, start: Progress, shares: list[float]) -> tuple[float, ...]:
        has_samples = [cursor.first < end for cursor, end in zip(start.cursors, self.ends, strict=True)]
        for source, share, goes_on in zip(self.sources, shares, has_samples, strict=True):
            if share and not goes_on and source.name not in self._announced:
                self._announced.add(source.name)
                _log.warning(
                    "%r has reached max_passes by step %d, and drops out of the mixture.", source.name, start.step
                )
        if not any(left := among(shares, has_samples)):
            raise _used_up()
        return left

    def _whole_steps(self, start: Progress, extent: _Extent) -> tuple[list[Drawn], Plan, Problem]:
        """Draw and plan as much as fills a window's steps, with a sample for every slot."""
        fills = (1.0, *_FILLS) if extent.in_step else _FILLS
        drawn = self._draw_steps(start.cursors, extent, extent.steps, fills[0])
        steps = self._steps_within_passes(extent, start.cursors, drawn)
        for fill in fills:  # one step too many would leave all the steps of a short window part-full
            if (steps, fill) != (extent.steps, fills[0]):
                drawn = self._draw_steps(start.cursors, extent, steps, fill)
            if fill != 1:
                drawn = self._made_up(start.cursors, drawn, extent.amount * steps / extent.steps * fill)
            plan, problem = self._plan(drawn, start.step)
            if len(plan) <= steps * (2 - fill) or steps >= _ENOUGH:
                break
        if len(plan.indices) < len(plan) * plan.slots:
            drawn = self._draw(start.cursors, extent.amount * steps / extent.steps * fill, len(plan) * plan.slots)
            plan, problem = self._plan(drawn, start.step)
        if len(plan.indices) < max(len(plan), 1) * plan.slots and all(
            part.ends or not len(part.kept) for part in drawn
        ):
            raise _used_up()
        return drawn, plan, problem

    def _draw_steps(self, cursors: list[Cursor], extent: _Extent, steps: int, fill: float) -> list[Drawn]:
        amount = extent.amount * steps / extent.steps
        if fill == 1:  # by count, since each source's rounding would miss it
            return self._soonest(cursors, amount, steps * extent.in_step)
        return self._draw(cursors, amount * fill, self.options.slots)

    def _made_up(self, cursors: list[Cursor], drawn: list[Drawn], amount: float) -> list[Drawn]:
        """Where sources have ended, the others give what that leaves of the amount."""
        ended = 0
        while ended < (ended := sum(part.ends for part in drawn)):
            going_on = math.fsum(cursor.share for cursor, part in zip(cursors, drawn, strict=True) if not part.ends)
            given = math.fsum(part.amounts.sum() for part in drawn if part.ends)
            if going_on:
                drawn = self._draw(cursors, max((amount - given) / going_on, amount), self.options.slots)
        return drawn

    def _steps_within_passes(self, extent: _Extent, cursors: list[Cursor], drawn: list[Drawn]) -> int:
        """The whole steps before a source begins its next pass, or else those of a window that crosses into it."""
        steps = extent.steps
        for source in extent.kept_apart:
            samples, upcoming = len(self.sources[source].sizes), drawn[source]
            next_pass = (cursors[source].first // samples + 1) * samples
            if len(upcoming.kept) and upcoming.positions[-1] >= next_pass:
                due = upcoming.due[np.searchsorted(upcoming.positions[upcoming.kept], next_pass)]
                steps = min(steps, int(due / extent.amount * extent.steps))
        for upcoming in drawn:
            if upcoming.ends:
                steps = min(steps, int(upcoming.due.max(initial=0) / extent.amount * extent.steps))
        return max(steps, min(extent.crossing, extent.steps))

    def _plan(self, drawn: list[Drawn], step: int) -> tuple[Plan, Problem]:
        problem = problem_of(np.concatenate([part.sizes for part in drawn]), self._planned)
        return plan_epoch(problem, step), problem

    def _in_amount(self, shares: Sequence[float] | Floats) -> tuple[float, float]:
        """The samples in each unit of amount, and the fewest batches that hold them, from the sources' totals."""
        passes = np.array(shares) / np.maximum(self._totals, 1e-200)
        samples = float((passes * self._kept).sum())
        sizes = (passes[:, None] * self._summed_sizes).sum(axis=0)
        batches = float((sizes / np.maximum(self._rooms, 1e-200)).max())
        return samples, min(max(batches, samples / (self.options.max_samples or math.inf), 1e-200), samples)

    def _estimate(self, shares: Sequence[float]) -> tuple[int, float]:
        """The steps in a window, and the amount in a batch."""
        samples, batches = self._in_amount(shares)
        in_step = samples / batches * self.options.slots
        steps = self._window or self._usual_steps(shares, batches / self.options.slots, in_step)
        if steps * in_step > MOST_IN_WINDOW:
            raise ValueError(
                f"A window of {steps:,} steps would hold {steps * in_step:.3g} samples, and the limit is "
                f"{MOST_IN_WINDOW:,}. Pass a smaller window, budget or max_samples."
            )
        return steps, 1 / batches

    def _pass_lengths(self, shares: Sequence[float], in_step: float) -> Floats:
        """The steps that a pass over each source lasts, if a step holds that amount."""
        drawn = np.array(shares) * in_step
        return np.divide(self._totals, drawn, out=np.full(len(drawn), np.inf), where=drawn > 0)

    @property
    def _least_pass(self) -> float:
        """The steps that a pass must last for windows to stop at its end."""
        return max(_BETWEEN_PASS_ENDS[self._layout] / self.options.slots, 2)

    def _usual_steps(self, shares: Sequence[float], steps_an_amount: float, in_step: float) -> int:
        """Passes that are too short to end a window mix within one, so it is then no longer than it must be."""
        lengths = self._pass_lengths(shares, 1 / steps_an_amount)
        usual = min(max(_USUAL / in_step, min(_ENOUGH, 8 * _USUAL / in_step)), _MOST)
        if lengths.min() >= 2 * self._least_pass:  # padding makes them longer than this, and seldom shorter
            return max(1, int(usual))
        order = np.argsort(lengths, kind="stable")
        major = lengths[order][np.searchsorted(np.cumsum(np.array(shares)[order]), 0.25)]
        enough = max(lengths.min(), min(major, _ENOUGH))
        if self._layout == "padded":
            enough = max(enough, _PADDED_STEPS, _PADDED_BATCHES / self.options.slots)
        return max(1, int(min(usual, enough)))

    def _extent(self, shares: Sequence[float]) -> _Extent:
        """A trial shows how much of a batch is lost to padding or gaps."""
        steps, in_batch = self._estimate(shares)
        batches = steps * self.options.slots
        drawn = self._draw([Cursor(share=share) for share in shares], max(batches, 64) * in_batch, 1, endless=True)
        alone = replace(self._planned, ranks=1, accumulate=1)
        trial = problem_of(np.concatenate([source.sizes for source in drawn]), alone)
        if in_step := _equal_in_batch(trial) * self.options.slots:
            amount = steps * in_step * (float(trial.sizes[0, 0]) if self.by == "size" else 1.0)
        else:
            amount = batches * max(batches, 64) * in_batch / Batcher(trial).count
        lengths = self._pass_lengths(shares, amount / steps)
        kept_apart = np.flatnonzero((self._least_pass <= lengths) & (lengths < np.inf))
        crossing = 1
        if (1 / lengths[kept_apart]).sum() > 2 / self._least_pass:  # many sources, whose ends follow each other closely
            crossing = int(max(self._least_pass, lengths[kept_apart].min() / _ENOUGH))
        return _Extent(steps, amount, kept_apart.tolist(), crossing, in_step)

    def _draw(self, cursors: list[Cursor], amount: float, least: int, endless: bool = False) -> list[Drawn]:
        """The samples that are due within `amount`, or else the `least` that are due first."""
        drawn = [self._next(number, cursor, amount, endless) for number, cursor in enumerate(cursors)]
        return drawn if sum(len(part.kept) for part in drawn) >= least else self._soonest(cursors, amount, least)

    def _soonest(self, cursors: list[Cursor], amount: float, count: int) -> list[Drawn]:
        """The `count` samples that are due first, or all that are left. `amount` is a guess at when the last is."""
        counts: list[int] = []
        while sum(counts) < count:
            amount *= 2
            drawn = [self._next(number, cursor, amount) for number, cursor in enumerate(cursors)]
            counts = [len(part.kept) for part in drawn]
            if all(part.ends or not cursor.share for part, cursor in zip(drawn, cursors, strict=True)):
                break
        soonest = np.argsort(np.concatenate([source.due for source in drawn]), kind="stable")[:count]
        taken = np.bincount(np.repeat(np.arange(len(drawn)), counts)[soonest], minlength=len(drawn))
        return [source.first(first) for source, first in zip(drawn, taken.tolist(), strict=True)]

    def _next(self, number: int, cursor: Cursor, amount: float, endless: bool = False) -> Drawn:
        end = math.inf if endless else self.ends[number]
        source, wanted = self.sources[number], max(cursor.share * amount + cursor.owed, 0)
        count = int(1.03 * wanted / self._totals[number] * len(source.sizes)) + 16 if cursor.share else 0
        while True:
            positions = cursor.next_positions(count)
            positions = positions[positions < end]
            indices = shuffled(self.options.seed, source.name, len(source.sizes), positions)
            sizes, kept = np.column_stack([column[indices] for column in source.sizes.T]), np.arange(len(positions))
            if source.kept < len(source.sizes):
                kept = np.flatnonzero((sizes <= self._largest).all(axis=1))
                indices, sizes = indices[kept], sizes[kept]
            amounts = sizes[:, 0].astype(np.float64) if self.by == "size" else np.ones(len(kept))
            due = (np.cumsum(amounts) - amounts / 2 - cursor.owed) / max(cursor.share, 1e-200)
            if (taken := int(np.searchsorted(due, amount, side="right"))) < len(kept) or not count:
                return Drawn(positions, kept, indices, sizes, amounts, due).first(taken)
            if len(positions) < count:
                return Drawn(positions, kept, indices, sizes, amounts, due, ends=True)
            count *= 2


def _used_up() -> RuntimeError:
    return RuntimeError(
        "Every source that has a weight has reached max_passes, and steps are left. Raise max_passes, or lower steps."
    )


def _at_shares(start: Progress, shares: Sequence[float]) -> Progress:
    """New shares do not make up for what was owed under the old."""
    if np.allclose([cursor.share for cursor in start.cursors], shares, rtol=1e-12, atol=0):
        return start
    cursors = zip(start.cursors, shares, strict=True)
    return Progress(start.step, [replace(cursor, share=share, owed=0.0) for cursor, share in cursors])


def _equal_in_batch(problem: Problem) -> int:
    """How many of the samples fill a batch, if all have one size that fits and is not zero. Otherwise 0."""
    size = problem.sizes[0].astype(np.float64)
    if problem.unfit is not None or not size.all() or (problem.sizes != problem.sizes[0]).any():
        return 0
    on_grid = [dimension.on_grid(size[[column]]) for column, dimension in enumerate(problem.dimensions)]
    fitting = [limit // sizes[0] for sizes, limit in on_grid if limit < math.inf]
    return int(min([*fitting, problem.options.max_samples or math.inf]))
