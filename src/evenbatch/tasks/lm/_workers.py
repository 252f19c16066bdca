"""Call a function on the machine's cores. Chat templates run in Python, so threads would not help."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

_MOST_WORKERS = 16  # one process reads and writes for all, and cannot feed more
_LEAST_TASKS = 8  # that are worth starting processes for
_Task = TypeVar("_Task")
_Result = TypeVar("_Result")
_function: Any = None  # in a worker


def mapped_in_order(
    function: Callable[[_Task], _Result], tasks: Iterator[_Task], workers: int | None
) -> Iterator[_Result]:
    """Only a few tasks are taken ahead. The workers are forked, which is safe on Linux alone."""
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    workers = (workers or min(len(os.sched_getaffinity(0)), _MOST_WORKERS)) if can_fork else 1
    first = list(islice(tasks, _LEAST_TASKS if workers > 1 else 0))
    if len(first) < _LEAST_TASKS:
        yield from map(function, chain(first, tasks))
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,))
    try:
        running: deque[Future[_Result]] = deque()
        for task in chain(first, tasks):
            running.append(pool.submit(_call, task))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Any) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the parent's threads do not survive a fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """The executor's workers would wait for ever for a parent that was killed, and keep its files locked."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(task: Any) -> Any:
    return _function(task)
