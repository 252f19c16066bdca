"""Compile kernels, and run them on threads.

Kernels release the GIL and run on a pool that lives for one call. Numba's `parallel=True` is not used, because GNU
OpenMP is not safe across the `fork` that starts loader workers.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar, cast

import numba
from numba.extending import register_jitable

from evenbatch._support.private_numba import NO_ALLOCATION, NO_EXTRAS, NO_PYTHON_CALLER, with_cache

_Function = TypeVar("_Function", bound=Callable[..., object])
_Job = TypeVar("_Job")
_Result = TypeVar("_Result")

_OPTIONS = {"error_model": "numpy", **NO_EXTRAS}
_MOST_THREADS = 8  # every rank plans at the same moment
_SAMPLES_PER_THREAD = 1 << 17


def kernel(function: _Function) -> _Function:
    """Compile `function` on first use, and cache it on disk if there is anywhere to write."""
    return cast(_Function, with_cache(numba.njit(nogil=True, **_OPTIONS)(function)))


def in_place_kernel(function: _Function) -> _Function:
    """A kernel that makes no arrays, in its helpers either. With no references to count, it compiles much sooner."""
    return cast(_Function, with_cache(numba.njit(nogil=True, **NO_ALLOCATION, **_OPTIONS)(function)))


def helper(function: _Function) -> _Function:
    """Compile `function` into the kernels that call it, and cache it with them. Python cannot call it."""
    return cast(_Function, numba.njit(forceinline=True, **NO_PYTHON_CALLER, **_OPTIONS)(function))


def inlined(function: _Function) -> _Function:
    """A one-line function that both kernels and Python, with whole arrays, may call."""
    return cast(_Function, register_jitable(forceinline=True, **_OPTIONS)(function))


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
