"""What the planner returns."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from evenbatch._support.checks import whole
from evenbatch._support.types import Ints
from evenbatch.planning._dimension import are_lengths
from evenbatch.planning._problem import Problem
from evenbatch.planning._stats import Stats, Usage, usage
from evenbatch.planning.prompts._internal import Prompts
from evenbatch.planning.split._internal import Blocks


@dataclass(frozen=True, eq=False, repr=False)
class Rows:
    """Samples packed into bins by `evenbatch.pack`. Iterate over it or index it to get a row's sample indices.

    Row k is `indices[offsets[k]:offsets[k + 1]]`.
    """

    indices: Ints
    offsets: Ints

    def __post_init__(self) -> None:
        self.indices.setflags(write=False)
        self.offsets.setflags(write=False)

    def __reduce__(self) -> tuple[object, ...]:
        return Rows, (self.indices, self.offsets)  # so that a copy is read-only too

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Ints:
        """The indices of the samples in one row."""
        if not -len(self) <= operator.index(row) < len(self):
            raise IndexError(f"There is no row {row} in {len(self)} rows.")
        row = operator.index(row) % len(self)
        return self.indices[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[Ints]:
        return (self.indices[start:stop] for start, stop in pairwise(self.offsets))

    def __repr__(self) -> str:
        return f"<Rows: {len(self.indices):,} samples in {len(self):,} rows>"


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """One epoch: `len(plan)` steps of `slots` batches. Made by `evenbatch.plan` or `evenbatch.plan_step`.

    Batch `k = step * slots + slot` is `indices[offsets[k]:offsets[k + 1]]`. Slot k runs on rank `k % ranks`.
    """

    indices: Ints
    offsets: Ints
    slots: int
    _problem: Problem
    _prompts: Prompts | None = None

    def __post_init__(self) -> None:
        self.indices.setflags(write=False)
        self.offsets.setflags(write=False)

    def __reduce__(self) -> tuple[object, ...]:
        return Plan, (self.indices, self.offsets, self.slots, self._problem, self._prompts)

    def __len__(self) -> int:
        return (len(self.offsets) - 1) // self.slots

    def __repr__(self) -> str:
        return f"<Plan: {len(self.indices):,} samples in {len(self):,} steps of {self.slots:,} slots>"

    def batch(self, step: int, slot: int) -> Ints:
        """The indices of the samples in one batch."""
        if not (0 <= operator.index(step) < len(self) and 0 <= operator.index(slot) < self.slots):
            raise IndexError(f"There is no step {step}, slot {slot} in {len(self)} steps of {self.slots} slots.")
        batch = operator.index(step) * self.slots + operator.index(slot)
        return self.indices[self.offsets[batch] : self.offsets[batch + 1]]

    def pieces(self, step: int, slot: int) -> Ints:
        """What one slot computes: a row (sample, start, stop) for each piece of a sample.

        With `context_parallel`, these keep to the budget, and the batch is only what the slot loads and gets the loss
        of. Where a turn splits nothing, they are the batch's samples, whole.
        """
        batch = self.batch(step, slot)
        if self._blocks is not None:
            pieces = self._blocks.pieces(self.indices, self._block_offsets(step, slot))
            return pieces[pieces[:, 1] == slot % self._blocks.splitting.ranks][:, [0, 2, 3]]
        if not are_lengths(sizes := self._problem.sizes[batch]):
            raise ValueError("Only whole sizes in one dimension have pieces. Use batch(step, slot).")
        return np.column_stack([batch, np.zeros_like(batch), sizes.astype(np.int64)])

    def batches(self, rank: int | None = None) -> Iterator[Ints]:
        """Yield every batch in order, or only those that one rank runs."""
        ranks = self._problem.options.ranks
        if rank is not None and whole("rank", rank, least=0) >= ranks:
            raise ValueError(f"rank is {rank}, and the plan is for {ranks:,}. Pass a rank from 0 to {ranks - 1}.")
        numbers = range(rank or 0, len(self.offsets) - 1, 1 if rank is None else ranks)
        return (self.indices[self.offsets[batch] : self.offsets[batch + 1]] for batch in numbers)

    def stats(self) -> Stats:
        """Measure the plan. This takes a pass over the samples."""
        problem, batches = self._problem, len(self.offsets) - 1
        used = usage_of(self)
        fill = tuple(
            None if dimension.budget is None else total / (max(batches, 1) * dimension.budget)
            for dimension, total in zip(problem.dimensions, used.size_sums.sum(axis=1).tolist(), strict=True)
        )
        return Stats(
            samples=len(self.indices),
            steps=len(self),
            fill=fill[0] if problem.flat or all(share is None for share in fill) else fill,
            padding=used.padding()[0] if problem.flat else used.padding(),
            step_efficiency=used.step_efficiency(problem.options.ranks),
            dropped=0 if problem.dropped is None else int(problem.dropped.sum()),
            empty_slots=int(np.count_nonzero(np.diff(self.offsets) == 0)),
            unfairness=used.unfairness(self.slots)[0] if problem.flat else used.unfairness(self.slots),
            keys_sent=used.keys_fetched / max(float(used.size_sums.sum()), 1),
        )

    @cached_property
    def _blocks(self) -> Blocks | None:
        return Blocks(self._problem) if self._problem.options.block > 1 else None

    def _block_offsets(self, step: int, slot: int) -> Ints:
        block = self._problem.options.block
        return self.offsets[step * self.slots + slot // block * block :][: block + 1]


def usage_of(plan: Plan) -> Usage:
    used = usage(plan._problem.sizes, plan._problem.dimensions, plan.indices, plan.offsets)
    if plan._prompts is not None:
        return plan._prompts.usage(used, plan._problem, plan.indices, plan.offsets)
    if plan._blocks is None or not len(plan):
        return used
    batch_costs, keys_fetched = plan._blocks.measured(plan.indices, plan.offsets)
    return replace(used, batch_costs=batch_costs, keys_fetched=keys_fetched)


def blocks_of(plan: Plan) -> Blocks | None:
    """None unless several ranks may share a sample."""
    return plan._blocks


def filler_of(plan: Plan, step: int, slot: int) -> int | None:
    """The sample that an empty slot must load under `context_parallel`. None where any will do."""
    return None if plan._blocks is None else plan._blocks.filler(plan.indices, plan._block_offsets(step, slot))
