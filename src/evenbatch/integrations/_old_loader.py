"""A user's `DataLoader`, made to follow a plan. Every integration serves its batches through this.

It is not a `DataLoader` itself, so no library shards it again or swaps its sampler.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch.utils import data

from evenbatch._support.types import Budget
from evenbatch.sampler import BatchSampler, MixtureSampler
from evenbatch.sampler._internal import check_ranks_agree, sample_count, samples_in

Sizes = ArrayLike | Mapping[str, ArrayLike] | Callable[[Any], Any] | None  # a plan's, a mixture's or a stream's
KEPT = (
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


class OneEpoch(MixtureSampler):
    """A mixture as a trainer sees it: one epoch that lasts the whole run, whatever number the trainer gives it."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        pass


class Planned:
    """`taken` counts this pass's batches so far. `samples` is the last one's count, or 0 for a filler."""

    def __init__(self, loader: Any, sampler: BatchSampler | OneEpoch, collate: Any = None) -> None:
        if len(loader.dataset) != (count := sample_count(sampler)):
            raise ValueError(
                f"There are {count:,} sizes for {len(loader.dataset):,} samples. Give each sample of the dataset a "
                "size, in its order."
            )
        if not len(sampler):
            raise ValueError("The plan has no steps. Give the dataset samples that fit the budget.")
        check_ranks_agree(sampler)
        self.sampler, self.dataset, self.taken, self.samples = sampler, loader.dataset, 0, 1
        kept = {name: getattr(loader, name) for name in KEPT}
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


def sampler_for(
    sizes: Sizes, budget: Budget, options: Mapping[str, Any], owner: str, **fixed: int
) -> BatchSampler | OneEpoch:
    """`fixed` holds the options that `owner` decides. A dict of sizes makes a mixture."""
    everything = with_fixed(options, owner, fixed)
    if isinstance(sizes, Mapping):
        if "steps" not in everything:
            raise ValueError("A mixture has no epochs. Pass steps=, the length of the run.")
        return OneEpoch(sizes, budget, **{name: value for name, value in everything.items() if name != "epoch"})
    if sizes is None or callable(sizes):
        raise TypeError("The dataset can be indexed, so its sizes are needed beforehand. Pass one for each sample.")
    if everything.pop("weights", None) is not None:
        raise ValueError("weights needs the sources. Pass sizes as a dict, with each source's name and its sizes.")
    return BatchSampler(np.asarray(sizes), budget, **everything)


def with_fixed(options: Mapping[str, Any], owner: str, fixed: Mapping[str, int]) -> dict[str, Any]:
    for name, value in fixed.items():
        if options.get(name, value) != value:
            raise ValueError(f"{name} is {options[name]!r}, but the {owner}'s is {value}. Set it there, and not here.")
    return {**options, **fixed}


def check_loader(loader: Any) -> None:
    if not isinstance(loader, data.DataLoader) or getattr(loader, "_is_accelerate_prepared", False):
        raise TypeError(f"loader is a {type(loader).__name__}. Pass a plain DataLoader that has not been prepared.")
    if is_iterable(loader.dataset):
        if loader.batch_size is None:
            raise ValueError("The loader has batch_size=None, so it does not collate samples. Leave batch_size out.")
        return
    check_dataset(loader.dataset)
    if not isinstance(loader.batch_sampler, data.BatchSampler):
        raise ValueError(
            "The loader makes its batches in its own way, which the plan would replace. Leave its batch_sampler "
            "and batch_size out."
        )
    check_sampler(loader.batch_sampler.sampler, loader.dataset)


def is_iterable(dataset: Any) -> bool:
    return isinstance(dataset, data.IterableDataset)


def check_dataset(dataset: Any) -> None:
    if not hasattr(dataset, "__len__"):
        raise TypeError(
            f"The dataset is a {type(dataset).__name__}. Pass one that can be indexed, or an IterableDataset."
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
