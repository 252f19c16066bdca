"""Add up what the steps hold over all ranks, for the trainer's own logs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from evenbatch._support.types import Floats
from evenbatch.distributed._internal import gathered
from evenbatch.integrations._loader import Batch
from evenbatch.integrations._size_check import extents_of
from evenbatch.integrations.transformers._ranks import DataParallel
from evenbatch.planning._internal import Dimension, Options, problem_of, usage


class StepLog:
    """`options` are the plan's. `sizes` are some of the dataset's, or None for a stream."""

    def __init__(self, options: Mapping[str, Any], sizes: Floats | None, parallel: DataParallel) -> None:
        self._parallel, self._splits = parallel, options.get("context_parallel", 1) != 1
        self._options, self._sizes = (
            Options.among(options, oversize="alone", step_budget=None, context_parallel=1),
            sizes,
        )
        self._dimensions: Sequence[Dimension] = ()
        self._since_log: Any = Counter()  # its counts are floats
        self.samples: float = 0  # of the whole run

    def add(self, step: list[Batch], targets: float) -> float:
        """Record a step, and return its targets on all ranks. Every rank must call it, and it communicates once."""
        real = [batch for batch in step if batch.samples]
        if not self._dimensions:
            sizes = np.concatenate(gathered(step[0].sizes)) if self._sizes is None else self._sizes
            self._dimensions = problem_of(sizes, self._options).dimensions
        rank, ranks = self._parallel.rank, self._parallel.ranks
        costs, useful = np.zeros((len(step), ranks)), 0.0
        for turn, batch in enumerate(step):
            if batch.samples:
                used = usage(batch.sizes, self._dimensions, np.arange(batch.samples), np.array([0, batch.samples]))
                costs[turn, rank], useful = used.batch_costs[0], useful + used.useful[0]
        counts = sum(batch.samples for batch in real), sum(_tokens(batch.data) for batch in real)
        totals = self._parallel.summed([targets, *counts, useful, *costs.ravel()])
        targets, samples, tokens, useful, *all_costs = totals
        time = ranks * np.reshape(all_costs, costs.shape).max(axis=1).sum()
        self._since_log.update(steps=1, samples=samples, tokens=tokens, useful=useful, time=float(time))
        self.samples += samples
        return targets

    def since_last_log(self) -> dict[str, float]:
        totals, self._since_log = self._since_log, Counter()
        figures = {
            "samples_per_step": (totals["samples"], totals["steps"]),
            "tokens_per_step": (totals["tokens"], totals["steps"]),
            "step_efficiency": (totals["useful"], totals["time"]),
        }
        if self._splits:  # a rank then computes other pieces than its own batch
            del figures["step_efficiency"]
        return {name: round(total / count, 4) for name, (total, count) in figures.items() if total}


def _tokens(batch: Any) -> int:
    return sum(extent.real for extent in extents_of(batch) if extent.name == "input_ids")
