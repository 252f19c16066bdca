"""Random numbers that are a pure function of a key and a counter.

They hold no state, so threads can share the work in any way, and they do not change with NumPy's version.
"""

import hashlib

import numpy as np

from evenbatch._support.kernels import helper, in_place_kernel
from evenbatch._support.types import Floats, Ints


def key_of(*labels: int | str) -> int:
    """A key for one purpose, unrelated to the key of any other labels."""
    return int.from_bytes(hashlib.blake2b(repr(labels).encode(), digest_size=7).digest())


@helper
def draw(key: int, counter: int, bound: int) -> int:
    """A number in `range(bound)`, from the SplitMix64 generator's output at that counter."""
    bits = np.uint64(key) + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(((bits >> np.uint64(32)) * np.uint64(bound)) >> np.uint64(32))  # type: ignore[return-value]


@in_place_kernel
def shuffle_between(values: Ints, bounds: Ints, key: int) -> None:
    """Shuffle each `values[bounds[i]:bounds[i + 1]]` in place, by Fisher and Yates's method. Linear."""
    for part in range(len(bounds) - 1):
        start = bounds[part]
        for here in range(start + 1, bounds[part + 1]):
            there = start + draw(key, here, here - start + 1)
            values[here], values[there] = values[there], values[here]


def permutation(count: int, key: int) -> Ints:
    order = np.arange(count)
    shuffle_between(order, np.array([0, count]), key)
    return order


def uniform(count: int, key: int) -> Floats:
    """`count` numbers from 0 up to 1: those of `draw`, but made by NumPy, so that nothing is compiled."""
    return draw.py_func(key, np.arange(count), 1 << 30) / (1 << 30)  # type: ignore[attr-defined]
