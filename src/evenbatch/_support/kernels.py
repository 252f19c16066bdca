"""Compile kernels, and run them on threads.

Kernels release the GIL and run on a pool that lives for one call. Numba's `parallel=True` is not used, because GNU
OpenMP is not safe across the `fork` that starts loader workers.

Each kernel is called with one set of argument types only. Numba numbers a function's cached variants in the order that
it meets them, so ranks that compile different variants at once could overwrite each other's.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., object])
_Job = TypeVar("_Job")
_Result = TypeVar("_Result")

_MOST_THREADS = 8  # every rank plans at the same moment
_SAMPLES_PER_THREAD = 1 << 17


def kernel(function: _Function) -> _Function:
    """Compile `function` on first use, and cache it on disk if there is anywhere to write."""
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return cast(_Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # neither the package's folder nor the user's cache folder is writable
        return cast(_Function, numba.njit(**options)(function))


def helper(function: _Function) -> _Function:
    """Compile `function` into the kernels that call it, and cache it with them. Python cannot call it."""
    options = {"forceinline": True, "error_model": "numpy", "no_cfunc_wrapper": True, "no_cpython_wrapper": True}
    return cast(_Function, numba.njit(**options)(function))


def _threads() -> int:
    return min(int(numba.config.NUMBA_NUM_THREADS), _MOST_THREADS)


def spans(items: int, samples: int) -> list[tuple[int, int]]:
    """Cut `range(items)` into one (start, stop) for each thread that a pass over `samples` samples can use."""
    parts = max(1, min(_threads(), samples // _SAMPLES_PER_THREAD))
    return list(pairwise(items * part // parts for part in range(parts + 1)))


def each(work: Callable[[_Job], _Result], jobs: Sequence[_Job]) -> list[_Result]:
    """Return `work(job)` for each job, in order. Jobs must not depend on one another."""
    if len(jobs) < 2 or _threads() < 2:
        return [work(job) for job in jobs]
    with ThreadPoolExecutor(_threads()) as pool:
        return list(pool.map(work, jobs))
