"""A user's loader over an iterable dataset, made into a `Stream`. It is to a stream what `Planned` is to a plan."""

import base64
import io
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.utils import data

from evenbatch._support.checks import flag
from evenbatch._support.types import Budget
from evenbatch.integrations._old_loader import KEPT, with_fixed
from evenbatch.sampler import Stream
from evenbatch.sampler._internal import find_place, position_of

Position = Callable[[], dict[str, Any]]
_COMPARED = 16  # of the first samples, to see whether the ranks have the same dataset


class Streamed:
    """`samples` is the last batch's count, or 0 for a filler. `fixed` holds the options that `owner` decides."""

    def __init__(
        self, loader: Any, dataset: Any, budget: Budget, options: Mapping[str, Any], owner: str, **fixed: int
    ) -> None:
        options = {"size": _length, "collate": loader.collate_fn, **with_fixed(options, owner, fixed)}
        if options.get("weights") is not None:
            raise ValueError(
                "weights needs datasets that can be indexed, with sizes= as a dict. To draw iterables by weight, pass "
                "them to evenbatch.Stream."
            )
        self._place = find_place(fixed["rank"], fixed["ranks"], None)
        if self._place.ranks > 1 and not self._place.connected:
            raise ValueError(
                "A stream needs every process to be a data-parallel rank. Use evenbatch.Stream with group= instead."
            )
        self.dataset, self.samples = dataset, 1
        sharded = flag("sharded", options.pop("sharded", False)) or self._place.ranks == 1
        if not sharded and (library := sys.modules.get("datasets")) and isinstance(dataset, library.IterableDataset):
            if dataset._distributed is None:  # it does not say in public whether it has been split
                dataset = import_module("datasets.distributed").split_dataset_by_node(
                    dataset, fixed["rank"], fixed["ranks"]
                )
            sharded = True
        every = (0, 1) if sharded else (self._place.rank, self._place.ranks)
        self._share, self._unchecked = _share_of(loader, dataset, options["size"], *every), not sharded
        options["collate"] = partial(_counted, options["collate"])
        self.stream = Stream(self._share, budget, **options)

    def __iter__(self) -> Iterator[Any]:
        """The rest of the stream's epoch. It then moves to the next."""
        for batch, count in self.stream:
            if self._unchecked:
                self._check_same_dataset()
            self.samples = count * self.stream.real
            yield batch
        self.stream.set_epoch(self.stream.epoch + 1)

    def position(self) -> Position:
        return position_of(self.stream)

    def state_dict(self, position: Position | None = None) -> dict[str, Any]:
        """All ranks' states, since only the first rank's checkpoint is written. Every process must call it."""
        stored = io.BytesIO()  # a source's state need not be JSON
        torch.save((position or self.position())(), stored)
        return {"streams": self._place.gathered(base64.b64encode(stored.getvalue()).decode())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "streams" not in state:
            raise ValueError("The checkpoint was not trained on a stream. Resume with the dataset that it had.")
        own = state["streams"][self._place.rank % len(state["streams"])]  # the stream refuses other ranks
        self.stream.load_state_dict(torch.load(io.BytesIO(base64.b64decode(own)), weights_only=True))

    def _check_same_dataset(self) -> None:
        self._unchecked = False
        firsts = self._place.gathered(self._share.firsts)
        if any(len(set(sizes)) > 1 for sizes in zip(*filter(None, firsts), strict=False)):
            raise ValueError(
                "The ranks' datasets begin with different samples, so taking every rank's part of each would lose "
                "some. If each holds only its own share, pass sharded=True. Otherwise shuffle with one seed on all."
            )


class _Share:
    """One rank's part of a dataset that every rank reads: every `ranks`-th sample."""

    def __init__(self, source: Any, dataset: Any, size: Callable[[Any], Any], rank: int, ranks: int) -> None:
        self._source, self._dataset, self._size, self._rank, self._ranks = source, dataset, size, rank, ranks
        self._start = self._read = 0
        self.firsts: list[str] = []

    def __iter__(self) -> Iterator[Any]:
        self._read, self._start = self._start, 0
        for sample in self._source:
            if self._ranks > 1 and self._read == len(self.firsts) < _COMPARED:
                self.firsts.append(repr(self._size(sample)))
            self._read += 1
            if (self._read - 1) % self._ranks == self._rank:
                yield sample
        self._read = 0

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)


class _ResumableShare(_Share):
    def state_dict(self) -> dict[str, Any]:
        return {"read": self._read, "source": self._source.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._start = self._read = state["read"]
        self._source.load_state_dict(state["source"])


def _share_of(loader: Any, dataset: Any, size: Callable[[Any], Any], rank: int, ranks: int) -> _Share:
    """The loader's workers still decode, one sample at a time. torchdata's loader keeps their states."""
    source, base = dataset, getattr(loader, "base_dataloader", loader)
    if loader.num_workers:
        kind: Any = type(base) if hasattr(base, "load_state_dict") else data.DataLoader
        kept = {name: getattr(loader, name) for name in KEPT} | {"pin_memory": False}
        source = kind(dataset, batch_size=None, collate_fn=_unchanged, **kept)
    resumable = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
    return (_ResumableShare if resumable else _Share)(source, dataset, size, rank, ranks)


def stream_options(sizes: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """A stream's sizes are not known beforehand, so `sizes` can only be its `size`."""
    if sizes is not None and not callable(sizes):
        raise TypeError("The dataset is iterable, so it has no list of sizes. Pass size=, a function of a sample.")
    return {**options} if sizes is None else {"size": sizes, **options}


def _length(sample: Any) -> int:
    if isinstance(sample, Mapping) and "input_ids" not in sample:
        raise ValueError("The sample has no input_ids. Pass size=, a function that gives a sample's size.")
    if isinstance(sample, tuple):
        raise TypeError("The sample is a tuple, whose len is its number of parts. Pass size=, a function of a sample.")
    return len(sample["input_ids"] if isinstance(sample, Mapping) else sample)


def _unchanged(sample: Any) -> Any:
    return sample


def _counted(collate: Callable[[list[Any]], Any], samples: list[Any]) -> tuple[Any, int]:
    return collate(samples), len(samples)
