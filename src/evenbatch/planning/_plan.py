"""What the planner returns."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from evenbatch._support.checks import whole
from evenbatch._support.types import Ints
from evenbatch.planning._problem import Problem
from evenbatch.planning._stats import Stats, usage
from evenbatch.planning.prompts._internal import Prompts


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
        used = usage(problem.sizes, problem.dimensions, self.indices, self.offsets)
        if self._prompts:
            used = self._prompts.usage(used, problem, self.indices, self.offsets)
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
        )
