"""The private names of PyTorch's loader iterators, which torchdata's have too. This imports neither library.

tests/test_private_loader_names.py fails when one of them goes.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def is_loader_iterator(caller: Any) -> bool:
    return hasattr(caller, "_index_sampler") and hasattr(caller, "_sampler_iter")


def dataset_indexed_by(iterator: Any, sampler: Any) -> Any:
    """The dataset, if the sampler's indices go straight to it. Otherwise None."""
    return iterator._dataset if iterator._index_sampler is sampler else None


class Prefetching:
    """What an iterator's workers hold. It keeps only the iterator's fields, so the workers still stop with it."""

    def __init__(self, iterator: Any) -> None:
        self._fields = vars(iterator)

    @property
    def batches(self) -> int:
        return self._fields.get("_send_idx", 0) - self._fields.get("_rcvd_idx", 0)

    @property
    def is_countable(self) -> bool:
        """False if the batches come back out of order."""
        fields = self._fields
        return not fields.get("_num_workers") or (fields.get("_in_order", True) and "_rcvd_idx" in fields)


@contextmanager
def hidden_worker() -> Iterator[tuple[int, int]]:
    """Yield this worker's number and the count of workers. Inside, `get_worker_info` says that this is no worker."""
    module: Any = sys.modules.get("torch.utils.data._utils.worker")
    if module is None or (info := module._worker_info) is None:
        yield 0, 1
        return
    module._worker_info = None
    try:
        yield info.id, info.num_workers
    finally:
        module._worker_info = info
