"""Refuse a loader whose own choice of samples or batches a plan would undo."""

import copy
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils import data

from evenbatch._support.checks import check_not_auto
from evenbatch._support.keeping import keeping_random_state
from evenbatch._support.private_accelerate import is_prepared
from evenbatch._support.types import Ints
from evenbatch.sampler import Shards, Stream

_MOST_RANKS = 8  # whose shares are compared

data.IterableDataset.register(Shards)  # in case they were made before PyTorch was imported


def is_iterable(dataset: Any) -> bool:
    """An iterable dataset, or a dict of those that are drawn by weight."""
    return all(isinstance(source, data.IterableDataset) for source in _sources_of(dataset))


def _sources_of(dataset: Any) -> Iterable[Any]:
    return dataset.values() if isinstance(dataset, Mapping) and dataset else [dataset]


def check_loader(loader: Any) -> None:
    if not isinstance(loader, data.DataLoader) or is_prepared(loader):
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
    makes_plain_batches = type(loader.batch_sampler).__iter__ is data.BatchSampler.__iter__
    check_sampler(loader.batch_sampler.sampler if makes_plain_batches else loader.batch_sampler, loader.dataset)


def check_needs_no_model(budget: Any, options: Mapping[str, Any]) -> None:
    """For `prepare`, which does not see the model."""
    check_not_auto(budget)
    if options.get("context_parallel", 1) != 1:
        raise ValueError(
            "context_parallel changes the model too, and prepare does not. Build evenbatch.BatchSampler with it, call "
            "evenbatch.distributed.context_parallel(model, sampler), and loop over sampler.steps(loader)."
        )


def check_dataset(dataset: Any) -> None:
    if any(isinstance(source, Stream) for source in _sources_of(dataset)):
        raise TypeError(
            "The dataset is an evenbatch.Stream, which has made its batches already. Pass the samples that it reads, "
            "as an IterableDataset or evenbatch.Shards, and give its options to this call."
        )
    if not hasattr(dataset, "__len__"):
        raise TypeError(
            f"The dataset is a {type(dataset).__name__}. Pass one that can be indexed, or an IterableDataset."
        )


def check_sampler(sampler: Any, dataset: Any) -> None:
    """The plan replaces the order. It cannot stand in for a sampler that chooses or weighs the samples."""
    with keeping_random_state():
        once_each = _yields_each_once(sampler, len(dataset))
    if not once_each:
        raise ValueError(
            f"This {type(sampler).__name__} repeats samples or leaves some out, and a plan would replace it with one "
            "that serves each once. Remove it, and choose or repeat samples in the dataset, as torch.utils.data.Subset "
            "does."
        )


def _yields_each_once(sampler: Any, samples: int) -> bool:
    """Over all ranks, but for the few samples that are added or dropped to fill the last step."""
    if type(sampler) is data.SequentialSampler or (type(sampler) is data.RandomSampler and not sampler.replacement):
        return len(sampler) == samples
    ranks = next(filter(None, (getattr(sampler, name, 0) for name in ("num_replicas", "world_size", "dp_size"))), 1)
    step = getattr(sampler, "effective_batch_size", None) or ranks * (getattr(sampler, "batch_size", None) or 1)
    slack = step - 1
    most = samples + slack + 1
    draws = [_indices(sampler, most) for _ in range(min(ranks, _MOST_RANKS))]  # one small share may repeat none by luck
    if any(len(draw) - len(np.unique(draw)) > slack // ranks for draw in draws):
        return False
    shares = draws[:1]
    if ranks > 1 and np.array_equal(draws[0], draws[1]) and _reads_rank(sampler):
        shares = [_indices(_on_rank(sampler, rank), most) for rank in range(len(draws))]
    served = np.concatenate(shares)
    distinct = np.unique(served)
    if len(served) - len(distinct) > slack or not np.all((distinct >= 0) & (distinct < samples)):
        return False
    if len(shares) == ranks:
        return len(distinct) >= samples - slack
    # Only some ranks' shares are known, and those of a sampler of batches may be uneven.
    unevenness = 0.1 * samples if hasattr(sampler, "effective_batch_size") else 0
    return abs(len(served) * ranks / len(shares) - samples) <= slack + unevenness


def _reads_rank(sampler: Any) -> bool:
    """One that chose its share when it was built does not mind a rank that is no number."""
    try:
        _indices(_on_rank(sampler, object()), 1)
    except TypeError:
        return True
    return False


def _on_rank(sampler: Any, rank: object) -> Any:
    other = copy.copy(sampler)
    vars(other)["rank"] = rank
    return other


def _indices(sampler: Iterable[Any], most: int) -> Ints:
    """Sorted. A sampler may yield batches, and may never end."""
    yielded = chain.from_iterable(entry if isinstance(entry, list) else (entry,) for entry in sampler)
    return np.sort(np.fromiter(islice(yielded, most), np.int64))
