"""The batches of a dataset that can be indexed, under an epoch's plan or a mixture."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import data

from evenbatch._support.types import Budget
from evenbatch.integrations._size_check import SizeCheck, sizes_at
from evenbatch.integrations._source import Batch, Position
from evenbatch.sampler import Served
from evenbatch.sampler._internal import (
    IndexSampler,
    check_ranks_agree,
    is_real,
    sample_count,
    sampler_for,
    worker_options,
)


class IndexedSource:
    """A dict of `sizes` makes a mixture. The dataset is read by the workers that `plain` asks for."""

    def __init__(
        self,
        plain: Any,
        dataset: Any,
        collate: Callable[..., Any],
        sizes: Any,
        budget: Budget,
        options: dict[str, Any],
        size_check: SizeCheck | None,
    ) -> None:
        if sizes is None or callable(sizes):
            raise TypeError("The dataset can be indexed, so its sizes are needed beforehand. Pass one for each sample.")
        self.sampler = sampler_for(sizes, budget, **options)
        if len(dataset) != (count := sample_count(self.sampler)):
            raise ValueError(
                f"There are {count:,} sizes for {len(dataset):,} samples. Give each sample of the dataset a size, in "
                "its order."
            )
        if not len(self.sampler):
            raise ValueError("The plan has no steps. Give the dataset samples that fit the budget.")
        check_ranks_agree(self.sampler)
        self._dataset = dataset
        self._sizes = sizes if isinstance(sizes, Mapping) else np.asarray(sizes)
        self._size_check = size_check
        self._recorded = _RecordedSampler(self.sampler)
        self._loader = data.DataLoader(
            dataset, batch_sampler=self._recorded, collate_fn=collate, **worker_options(plain)
        )
        self._seeds_workers = plain.generator is None

    def steps(self) -> Iterator[tuple[list[Batch], Position]]:
        if self._seeds_workers:
            self._loader.generator = self._worker_seeds()
        step: list[Batch] = []
        for turn, collated in enumerate(self._loader):
            indices = self._recorded.drawn.popleft()
            samples = len(indices) if is_real(self.sampler, turn) else 0
            if samples and self._size_check:
                self._size_check.check(collated, indices, self._dataset, self._sizes)
            step.append(Batch(collated, samples, sizes_at(self._sizes, indices)))
            if len(step) == self.sampler.accumulate:
                yield step, partial(self.sampler.state_dict, turn + 1)
                step = []

    @property
    def length(self) -> int:
        return len(self.sampler)

    def served(self, consumed: int) -> dict[str, Served]:
        return self.sampler.served(consumed)

    def position(self) -> Position:
        return partial(self.sampler.state_dict, 0)

    def to_checkpoint(self, state: dict[str, Any]) -> dict[str, Any]:
        return state

    def load(self, saved: Mapping[str, Any]) -> None:
        if "streams" in saved:
            raise ValueError("The checkpoint was trained on a stream. Resume with the dataset that it had.")
        self.sampler.load_state_dict(saved)

    def _worker_seeds(self) -> torch.Generator:
        """A loop over a `DataLoader` draws from the global generator, which would shift a resumed run's dropout."""
        sampler = self.sampler
        entropy = [torch.initial_seed(), sampler.rank, sampler.epoch, sampler.remaining]
        return torch.Generator().manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


class _RecordedSampler:
    """Keeps each batch's indices until the batch comes back from the workers."""

    def __init__(self, sampler: IndexSampler[Any]) -> None:
        self._sampler = sampler
        self.drawn: deque[list[int]] = deque()

    def __iter__(self) -> Iterator[list[int]]:
        self.drawn = deque()
        for indices in self._sampler:
            self.drawn.append(indices)
            yield indices
