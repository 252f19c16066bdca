"""How many of the batches that were drawn from a sampler have reached the user's loop.

A loader tells its sampler nothing, so this looks for it among the callers.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from evenbatch._support.private_dataloader import Prefetching, dataset_indexed_by, is_loader_iterator

_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader", "accelerate.data_loader")
_DEEPEST = 24  # frames


class Draws:
    """One loop's count. Call `find_loader` at its first draw."""

    def __init__(self) -> None:
        self.drawn, self.exhausted = 0, False
        self.dataset_length: int | None = None  # if the sampler's indices go straight to a dataset that has one
        self._prefetching: Prefetching | None = None
        self._accelerated: Callable[[], Any] | None = None
        self._reader: Callable[[], Any] = _gone
        self._thread: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(Draws()) | {"drawn": self.taken, "exhausted": self.exhausted}

    def find_loader(self, sampler: Any, indices: Iterator[Any] | None = None) -> None:
        """`indices` is the sampler's iterator."""
        self._reader, self._thread = _gone if indices is None else weakref.ref(indices), threading.get_ident()
        for caller in _callers_in_loaders(sys._getframe(1)):
            if is_loader_iterator(caller) and self._prefetching is None:
                self._prefetching, self._reader = Prefetching(caller), weakref.ref(caller)
                self.dataset_length = _length(dataset_indexed_by(caller, sampler))
            elif hasattr(caller, "end_of_dataloader") and not getattr(caller, "use_stateful_dataloader", False):
                self._accelerated = weakref.ref(caller)

    @property
    def through_loader(self) -> bool:
        return self._prefetching is not None

    @property
    def is_open(self) -> bool:
        """Whether anyone can still ask for the next batch."""
        return self._reader() is not None

    @property
    def taken(self) -> int:
        """Those that are not still with the workers, or with Accelerate, which holds one back to see the end coming."""
        fetching = self._prefetching.batches if self._prefetching else 0
        held_back = self._accelerated is not None and not getattr(self._accelerated(), "end_of_dataloader", True)
        return max(int(self.drawn - fetching - held_back), 0)

    @property
    def ended(self) -> bool:
        return self.exhausted and self.taken == self.drawn

    @property
    def is_exact(self) -> bool:
        """False where batches come out of order, or through a queue that we cannot see."""
        in_order = self._prefetching is None or self._prefetching.is_countable
        return self.ended or (in_order and self._thread in (None, threading.get_ident()))


def _callers_in_loaders(frame: FrameType | None) -> Iterator[Any]:
    for _ in range(_DEEPEST):
        if frame is None:
            return
        if frame.f_globals.get("__name__", "").startswith(_LOADERS):
            yield frame.f_locals.get("self")
        frame = frame.f_back


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def _gone() -> None:
    return None
