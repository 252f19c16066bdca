"""What a `Trainer` gets in place of its `DataLoader`."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from evenbatch._support.types import Floats
from evenbatch.integrations._loader import Batch, Loader
from evenbatch.integrations._size_check import sizes_at, spread
from evenbatch.integrations.transformers._old_sizes import CORRECTED
from evenbatch.integrations.transformers._sizes import Measure
from evenbatch.integrations.transformers._trial_batches import rarest_class

RUN = "run"  # the key, in a saved position, of what the run's steps began as
_CANDIDATES = 64  # samples, from which the loss trial chooses
_SURVEYED = 4096  # sizes, from which the logs take a cost where there is none


class TrainerLoader:
    """A stream runs through its epochs until `max_steps`, which the trainer takes for one epoch.

    Attributes:
        options: The plan's, with its budget.
        last: The batch that was drawn last.
        in_training: Whether the trainer finishes the steps. Otherwise each loop is a look at the same epoch.
    """

    def __init__(
        self, make: Callable[..., Loader], collate: Any, options: Mapping[str, Any], sizes: Any, run: Any
    ) -> None:
        self.collate, self.options, self._sizes, self._run = collate, options, sizes, run
        self._streamed: list[Any] = []
        self._make = partial(make, collate=self._collate_streamed if callable(sizes) else collate)
        self.loader = self._make()
        self.dataset, self.in_training = self.loader.dataset, False
        self.last: Batch | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self.loader.consumed and not self.in_training:
            epoch, self.loader = self.loader.epoch, self._make()
            self.set_epoch(epoch)
        for step in self.loader.endless_steps() if self.loader.kind == "stream" else self.loader.steps():
            for batch in step:
                self.last = batch
                yield batch.data
            if not self.in_training:
                self.loader.finish_step()

    def set_epoch(self, epoch: int) -> None:
        if self.loader.kind != "stream":
            self.loader.set_epoch(epoch)

    def some_samples(self) -> list[Any]:
        """From all over the dataset, or the first that a stream has served."""
        if self.loader.kind == "stream":
            return self._streamed
        indices = sorted({*spread(len(self.dataset), _CANDIDATES), *rarest_class(self.dataset)})
        return [self.dataset[index] for index in indices]

    def some_sizes(self) -> Floats | None:
        return None if callable(self._sizes) else sizes_at(self._sizes, spread(len(self.dataset), _SURVEYED))

    def state_dict(self) -> dict[str, Any]:
        """For a stream, every process must call it."""
        return (
            self.loader.state_dict() | {RUN: self._run} | ({CORRECTED: 2} if isinstance(self._sizes, Measure) else {})
        )

    def _collate_streamed(self, samples: list[Any]) -> Any:
        self._streamed += map(copy.copy, samples[: _CANDIDATES - len(self._streamed)])
        return self.collate(samples)
