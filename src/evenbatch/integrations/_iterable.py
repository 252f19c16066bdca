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
from evenbatch.integrations._shares import share_of
from evenbatch.integrations._size_check import SizeCheck
from evenbatch.integrations._source import Batch, Position
from evenbatch.sampler import Served, Stream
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
        if options.get("weights") is not None:
            raise ValueError(
                "weights needs datasets that can be indexed, with sizes= as a dict. To draw iterables by weight, pass "
                "them to evenbatch.Stream."
            )
        self._group = find_ranks(options["rank"], options["ranks"], None)
        if self._group.ranks > 1 and not self._group.connected:
            raise ValueError(
                "A stream needs every process to be a data-parallel rank. Use evenbatch.Stream with group= instead."
            )
        options = {"size": sizes or _input_size, **options}
        self._size = options["size"]
        self._size_check = size_check
        self._checks_samples = options.get("check_samples", True)
        sharded = flag("sharded", options.pop("sharded", False))
        self._share = share_of(plain, dataset, self._size, self._group, sharded)
        options["collate"] = partial(self._collated, collate)
        self.sampler: Any = Stream(self._share, budget, **options)
        self.sampler.set_epoch(self.sampler.epoch)  # from here on, the dataset is told each epoch

    def steps(self) -> Iterator[tuple[list[Batch], Position]]:
        step: list[Batch] = []
        for number, batch in enumerate(self.sampler):
            if not number and self._checks_samples:
                self._share.check_first_samples()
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
        stored = saved["streams"][self._group.rank % len(saved["streams"])]  # the stream refuses other ranks
        self.sampler.load_state_dict(torch.load(io.BytesIO(base64.b64decode(stored)), weights_only=True))

    def _collated(self, collate: Callable[[list[Any]], Any], samples: list[Any]) -> Batch:
        sizes = list(map(self._size, samples))
        unchanged = [dict(sample) if type(sample) is dict else sample for sample in samples]  # a collator may pop keys
        batch = Batch(collate(samples), len(sizes), np.array(sizes, float).reshape(len(sizes), -1))
        if self._size_check:
            self._size_check.check_streamed(batch.data, unchanged, sizes)
        return batch


def _input_size(sample: Any) -> int:
    if isinstance(sample, Mapping) and "input_ids" not in sample:
        raise ValueError("The sample has no input_ids. Pass size=, a function that gives a sample's size.")
    return size_of(sample["input_ids"] if isinstance(sample, Mapping) else sample)
