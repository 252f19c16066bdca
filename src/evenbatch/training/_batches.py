"""Load a sampler's batches ahead of the model.

Threads do it, and not loader workers: decoding releases the GIL, and a SIGTERM to the whole job cannot kill a thread
before the checkpoint is saved.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from evenbatch._support.random import key_of
from evenbatch.training._task import Task

_THREADS = 4


def loaded(task: Task, batches: Iterable[list[int]], key: int | None) -> Iterator[tuple[list[int], Future[Any]]]:
    """Yield each batch's indices, and its tensors to come. Its random draws depend on `key` and its samples alone."""
    waiting: deque[tuple[list[int], Future[Any]]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for indices in batches:
            rng = None if key is None else np.random.default_rng(key_of(key, indices[0]))
            waiting.append((indices, pool.submit(task.batch, indices, rng)))
            if len(waiting) > _THREADS:
                yield waiting.popleft()
        while waiting:
            yield waiting.popleft()
