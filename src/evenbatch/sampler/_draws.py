"""How many of the batches that were drawn from a sampler have reached the user's loop.

A loader tells its sampler nothing, so this looks for it among the callers. It is the one place in this package that
reads the private fields of PyTorch's and torchdata's loader iterators.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader", "accelerate.data_loader")
_DEEPEST = 24  # frames


class Draws:
    """One loop's count. Call `find_loader` at its first draw."""

    def __init__(self) -> None:
        self.drawn, self.exhausted = 0, False
        self.dataset_length: int | None = None  # if the sampler's indices go straight to a dataset that has one
        self._iterator: dict[str, Any] = {}  # its fields, which outlive it and do not keep its workers running
        self._accelerated: Callable[[], Any] | None = None
        self._reader: Callable[[], Any] = _gone
        self._thread: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(Draws()) | {"drawn": self.taken, "exhausted": self.exhausted}

    def find_loader(self, sampler: Any, indices: Iterator[Any] | None = None) -> None:
        """`indices` is the sampler's iterator."""
        self._reader, self._thread = _gone if indices is None else weakref.ref(indices), threading.get_ident()
        for caller in _callers_in_loaders(sys._getframe(1)):
            if hasattr(caller, "_index_sampler") and hasattr(caller, "_sampler_iter") and not self._iterator:
                self._iterator, self._reader = vars(caller), weakref.ref(caller)
                if caller._index_sampler is sampler and _has_length(caller._dataset):
                    self.dataset_length = len(caller._dataset)
            elif hasattr(caller, "end_of_dataloader") and not getattr(caller, "use_stateful_dataloader", False):
                self._accelerated = weakref.ref(caller)

    @property
    def through_loader(self) -> bool:
        return bool(self._iterator)

    @property
    def is_open(self) -> bool:
        """Whether anyone can still ask for the next batch."""
        return self._reader() is not None

    @property
    def taken(self) -> int:
        """Those that are not still with the workers, or with Accelerate, which holds one back to see the end coming."""
        fetching = self._iterator.get("_send_idx", 0) - self._iterator.get("_rcvd_idx", 0)
        held_back = self._accelerated is not None and not getattr(self._accelerated(), "end_of_dataloader", True)
        return max(int(self.drawn - fetching - held_back), 0)

    @property
    def ended(self) -> bool:
        return self.exhausted and self.taken == self.drawn

    @property
    def is_exact(self) -> bool:
        """False where batches come out of order, or through a queue that we cannot see."""
        uncounted = self._iterator.get("_num_workers") and not (
            self._iterator.get("_in_order", True) and "_rcvd_idx" in self._iterator
        )
        return self.ended or not (uncounted or self._thread not in (None, threading.get_ident()))


def _callers_in_loaders(frame: FrameType | None) -> Iterator[Any]:
    for _ in range(_DEEPEST):
        if frame is None:
            return
        if frame.f_globals.get("__name__", "").startswith(_LOADERS):
            yield frame.f_locals.get("self")
        frame = frame.f_back


def _has_length(dataset: Any) -> bool:
    try:
        return len(dataset) >= 0
    except (TypeError, NotImplementedError):
        return False


def _gone() -> None:
    return None
