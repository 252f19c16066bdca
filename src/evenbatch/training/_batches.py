"""Load a sampler's batches ahead of the model.

Threads do it, and not loader workers: decoding releases the GIL, and a SIGTERM to the whole job cannot kill a thread
before the checkpoint is saved.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from accelerate.utils import recursively_apply

from evenbatch.training._task import Task

LOADED_AHEAD = 4  # batches, each on a thread
_LOOKED_AT = 64  # samples that stand for a task's


def loaded(
    task: Task, batches: Iterable[list[int]], key: Callable[[int, list[int]], int] | None
) -> Iterator[tuple[list[int], Future[Any]]]:
    """Yield each batch's indices, and its tensors to come. `key` seeds its draws, from its number and its indices."""
    waiting: deque[tuple[list[int], Future[Any]]] = deque()
    with ThreadPoolExecutor(LOADED_AHEAD) as pool:
        for number, indices in enumerate(batches):
            rng = None if key is None else np.random.default_rng(key(number, indices))
            waiting.append((indices, pool.submit(task.batch, indices, rng)))
            if len(waiting) > LOADED_AHEAD:
                yield waiting.popleft()
        while waiting:
            yield waiting.popleft()


def single_samples(task: Task) -> Iterator[Any]:
    """Batches of one sample each, from all over the task."""
    rng = np.random.default_rng(0)
    for index in rng.choice(len(task.sizes), min(len(task.sizes), _LOOKED_AT), replace=False).tolist():
        yield task.batch([index], rng)


def tensor_bytes(batch: Any) -> int:
    counts: list[int] = []
    recursively_apply(lambda tensor: counts.append(tensor.nbytes) or tensor, batch)  # type: ignore[func-returns-value]
    return sum(counts)
