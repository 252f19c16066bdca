"""A user's `DataLoader`, made to follow a plan. Every integration serves its batches through this.

It is not a `DataLoader` itself, so no library shards it again or swaps its sampler.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch.utils import data

from evenbatch._support.types import Budget
from evenbatch.sampler import BatchSampler
from evenbatch.sampler._internal import check_ranks_agree, sample_count, samples_in

_KEPT = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)
_ONCE_EACH = (
    "SequentialSampler",
    "RandomSampler",
    "DistributedSampler",
    "LengthGroupedSampler",
    "BatchRebalanceSampler",
)


class Planned:
    """`taken` counts this pass's batches so far. `samples` is the last one's count, or 0 for a filler."""

    def __init__(self, loader: Any, sampler: BatchSampler, collate: Any = None) -> None:
        if len(loader.dataset) != (count := sample_count(sampler)):
            raise ValueError(
                f"There are {count:,} sizes for {len(loader.dataset):,} samples. Give each sample of the dataset a "
                "size, in its order."
            )
        if not len(sampler):
            raise ValueError("The plan has no steps. Give the dataset samples that fit the budget.")
        check_ranks_agree(sampler)
        self.sampler, self.dataset, self.taken, self.samples = sampler, loader.dataset, 0, 1
        kept = {name: getattr(loader, name) for name in _KEPT}
        self._loader = data.DataLoader(
            self.dataset, batch_sampler=sampler, collate_fn=collate or loader.collate_fn, **kept
        )

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        self.taken = 0
        for turn, batch in enumerate(self._loader):
            self.taken, self.samples = turn + 1, samples_in(self.sampler, turn)
            yield batch

    @property
    def start(self) -> int:
        """The batch at which a trainer, which counts to `len(self)`, must begin in order to end with the epoch."""
        if self.sampler.remaining > len(self):
            raise ValueError("The rest of the epoch needs more steps than all of it. Resume with the budget it had.")
        return len(self) - self.sampler.remaining


def sampler_for(sizes: ArrayLike, budget: Budget, options: Mapping[str, Any], owner: str, **fixed: int) -> BatchSampler:
    """`fixed` holds the options that `owner` decides."""
    for name, value in fixed.items():
        if options.get(name, value) != value:
            raise ValueError(f"{name} is {options[name]!r}, but the {owner}'s is {value}. Set it there, and not here.")
    everything: dict[str, Any] = {**options, **fixed}
    return BatchSampler(np.asarray(sizes), budget, **everything)


def check_loader(loader: Any) -> None:
    if not isinstance(loader, data.DataLoader) or getattr(loader, "_is_accelerate_prepared", False):
        raise TypeError(f"loader is a {type(loader).__name__}. Pass a plain DataLoader that has not been prepared.")
    check_dataset(loader.dataset)
    if not isinstance(loader.batch_sampler, data.BatchSampler):
        raise ValueError(
            "The loader makes its batches in its own way, which the plan would replace. Leave its batch_sampler "
            "and batch_size out."
        )
    check_sampler(loader.batch_sampler.sampler, loader.dataset)


def check_dataset(dataset: Any) -> None:
    if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(
            f"The dataset is a {type(dataset).__name__}. A plan needs one that has a length and can be indexed."
        )


def check_sampler(sampler: Any, dataset: Any) -> None:
    """The plan replaces the order. It cannot stand in for a sampler that chooses or weighs the samples."""
    known = any(kind.__name__ in _ONCE_EACH for kind in type(sampler).__mro__)
    chooses = isinstance(sampler, data.RandomSampler) and (sampler.replacement or len(sampler) != len(dataset))
    if chooses or not known:
        raise ValueError(
            f"A plan serves each sample once, and would replace this {type(sampler).__name__}. Remove it, and choose "
            "or repeat samples in the dataset, as torch.utils.data.Subset does."
        )
