"""The batches of an iterable dataset, as a `Stream`."""

import base64
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from evenbatch._support.checks import flag
from evenbatch._support.types import Budget
from evenbatch.integrations._shares import Share, shards_of, share_of
from evenbatch.integrations._size_check import SizeCheck
from evenbatch.integrations._source import Batch, Position
from evenbatch.sampler import Served, Shards, Stream
from evenbatch.sampler._internal import find_ranks, position_of, size_of


class IterableSource:
    """The sizes are not known beforehand, so `sizes` can only be a function of a sample, as `size` is."""

    length = None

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
        if sizes is not None and not callable(sizes):
            raise TypeError("The dataset is iterable, so it has no list of sizes. Pass size=, a function of a sample.")
        if options.get("weights") is not None and not isinstance(dataset, Mapping):
            raise ValueError("weights needs several sources. Make the loader's dataset a dict of iterable datasets.")
        self._group = find_ranks(options["rank"], options["ranks"], None)
        if self._group.ranks > 1 and not self._group.connected:
            raise ValueError(
                "A stream needs every process to be a data-parallel rank. Use evenbatch.Stream with group= instead."
            )
        options = {"size": sizes or _input_size, **options}
        self._size = options["size"]
        self._checks_samples = options.get("check_samples", True)
        self._sharded = flag("sharded", options.pop("sharded", False))
        self._plain, self._dataset, self._budget = plain, dataset, budget
        self._options: dict[str, Any] = options | {"collate": partial(_collated, collate, self._size, size_check)}
        self._build(not_by_shards=set())

    def _build(self, not_by_shards: set[str]) -> None:
        """Each source is read shard by shard if it can be, so that it resumes on any ranks."""
        datasets = self._dataset if isinstance(self._dataset, Mapping) else {"": self._dataset}
        sources = {}
        for name, dataset in datasets.items():
            arguments = self._plain, dataset, self._size, self._group, self._sharded
            shards = None if name in not_by_shards and not isinstance(dataset, Shards) else shards_of(*arguments)
            sources[name] = share_of(*arguments) if shards is None else shards
        self._shares = {name: source for name, source in sources.items() if isinstance(source, Share)}
        self._by_shards = sources.keys() - self._shares.keys()
        self.sampler: Any = Stream(sources if datasets is self._dataset else sources[""], self._budget, **self._options)
        self.sampler.set_epoch(self.sampler.epoch)  # from here on, the dataset is told each epoch

    def steps(self) -> Iterator[tuple[list[Batch], Position]]:
        step: list[Batch] = []
        for number, batch in enumerate(self.sampler):
            if not number and self._checks_samples:
                for share in self._shares.values():
                    share.check_first_samples()
            step.append(batch if self.sampler.real else replace(batch, samples=0))
            if len(step) == self.sampler.accumulate:
                yield step, self.position()
                step = []

    def served(self, consumed: int) -> dict[str, Served]:
        return {}

    def position(self) -> Position:
        return position_of(self.sampler)

    def to_checkpoint(self, state: dict[str, Any]) -> dict[str, Any]:
        """Each rank has a state of its own, so every process must call it."""
        stored = io.BytesIO()  # a dataset's state need not be JSON
        torch.save(state, stored)
        return {"streams": self._group.gathered(base64.b64encode(stored.getvalue()).decode())}

    def load(self, saved: Mapping[str, Any]) -> None:
        if "streams" not in saved:
            raise ValueError("The checkpoint was not trained on a stream. Resume with the dataset that it had.")
        streams = saved["streams"]
        needed = [streams[self._group.rank]] if len(streams) == self._group.ranks else streams
        states = [torch.load(io.BytesIO(base64.b64decode(stored)), weights_only=True) for stored in needed]
        plain = {name for state in states for name, entry in state["sources"].items() if "shards" not in entry}
        if plain & self._by_shards:  # the run began by reading them as one iterable, so it must go on that way
            self._build(not_by_shards=plain)
        self.sampler.load_state_dict(states)


def _collated(
    collate: Callable[[list[Any]], Any], size: Callable[[Any], Any], size_check: SizeCheck | None, samples: list[Any]
) -> Batch:
    sizes = list(map(size, samples))
    unchanged = [dict(sample) if type(sample) is dict else sample for sample in samples]  # a collator may pop keys
    batch = Batch(collate(samples), len(sizes), np.array(sizes, float).reshape(len(sizes), -1))
    if size_check:
        size_check.check_streamed(batch.data, unchanged, sizes)
    return batch


def _input_size(sample: Any) -> int:
    if isinstance(sample, Mapping) and "input_ids" not in sample:
        raise ValueError("The sample has no input_ids. Pass size=, a function that gives a sample's size.")
    return size_of(sample["input_ids"] if isinstance(sample, Mapping) else sample)
