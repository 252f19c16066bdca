"""A dataset in shards that can each be read alone, which is what lets a stream resume on other ranks."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self

from evenbatch._support import private_datasets
from evenbatch._support.checks import whole
from evenbatch._support.private_dataloader import hidden_worker

MOST_SHARDS = 1 << 24
_MOST_INTERLEAVED = 1024


class Shards:
    """The samples of a `Stream` that can resume on any number of ranks. Every rank passes all the shards.

    The stream deals the shards to the ranks, in a new order each epoch. To decode in worker processes, give it
    `DataLoader(shards, batch_size=None, num_workers=4)`.

    >>> shards = Shards(lambda number: range(10 * number, 10 * number + 2), 3)
    >>> list(shards)
    [0, 1, 10, 11, 20, 21]

    Args:
        read: Takes a shard's number, from 0, and gives its samples: the same ones in the same order, each time.
        count: The number of shards.
        interleave: How many shards a rank reads at a time, so that they mix.
    """

    _from_datasets = False  # so its samples may be augmented at random, and the ranks' copies have been compared
    _first_epoch_in_order = False

    def __init__(self, read: Callable[[int], Iterable[Any]], count: int, *, interleave: int = 4) -> None:
        if not callable(read):
            raise TypeError(f"read is a {type(read).__name__}. Pass a function from a shard's number to its samples.")
        self.read, self.count = read, whole("count", count, least=1, most=MOST_SHARDS)
        self.interleave = whole("interleave", interleave, least=1, most=_MOST_INTERLEAVED)
        if torch_data := sys.modules.get("torch.utils.data"):  # or a DataLoader would try to index it
            torch_data.IterableDataset.register(Shards)

    def __iter__(self) -> Iterator[Any]:
        """Every sample, shard by shard. A loader's workers each take some of the shards."""
        with hidden_worker() as (worker, workers):
            for number in range(worker, self.count, workers):
                yield from self.read(number)

    def map_shards(self, function: Callable[[Iterable[Any]], Iterable[Any]]) -> Self:
        """The same shards, each passed through a function from its samples to other samples."""
        mapped = copy.copy(self)
        mapped.read = partial(_read_through, function, self.read)
        return mapped


def shards_of_datasets_stream(stream: Any) -> Shards | None:
    """Its files, if reading each alone gives the same samples. One that is not shuffled keeps its order."""
    if not (private_datasets.is_stream(stream) and private_datasets.reads_files_apart(stream) and stream.num_shards):
        return None
    read, count = partial(private_datasets.file_of, stream), stream.num_shards
    is_shuffled = bool(private_datasets.shuffle_states(stream))
    shards = Shards(read, count) if is_shuffled else Shards(read, count, interleave=1)
    shards._from_datasets, shards._first_epoch_in_order = True, not is_shuffled
    return shards


def _read_through(function: Callable[[Any], Iterable[Any]], read: Callable[[int], Any], number: int) -> Iterable[Any]:
    return function(read(number))
