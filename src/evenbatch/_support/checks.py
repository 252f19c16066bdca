"""Check an argument, and say in the error what to pass instead."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.errors import SampleError

MOST_SAMPLES = 2**31 - 1
MOST_DIMENSIONS = 16
LARGEST_SIZE = 1e15  # below 2**53, so that a float holds any whole size exactly


def whole(name: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}. Pass a whole number.")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} is {value}. Pass {least} or more.")
    return int(value)


def number(name: str, value: object, remedy: str, least: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}. {remedy}")
    if not least <= float(value) < math.inf:
        raise ValueError(f"{name} is {value}. {remedy}")
    return float(value)


def one_of(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}. Pass {' or '.join(map(repr, choices))}.")
    return value


def checked_sizes(given: NDArray[Any]) -> NDArray[Any]:
    """Return a read-only copy of shape (n, d), in the narrowest type that loses nothing."""
    if given.ndim not in (1, 2) or given.shape[1:] == (0,):
        raise ValueError(f"sizes has shape {given.shape}. Pass one size a sample: shape (n,), or (n, d).")
    table = given[:, None] if given.ndim == 1 else given
    if len(table) > MOST_SAMPLES or table.shape[1] > MOST_DIMENSIONS:
        raise ValueError(
            f"sizes has shape {given.shape}, and the limits are {MOST_SAMPLES:,} samples and {MOST_DIMENSIONS} "
            "dimensions. Pass one row a sample, holding its size and not its data."
        )
    if table.dtype.kind not in "iuf":
        raise TypeError(f"sizes holds {table.dtype} values. Pass integers or floats.")
    largest = float(table.max(initial=0))
    if not (table.min(initial=0) >= 0 and largest <= LARGEST_SIZE):
        sample, column = np.argwhere(~((table >= 0) & (table <= np.float64(LARGEST_SIZE))))[0]
        raise SampleError(
            int(sample),
            f"the size is {table[sample, column]}, but must be a number from 0 to {LARGEST_SIZE:g}. "
            "Correct it, or remove the sample.",
        )
    if table.dtype.kind == "f":
        table = table.astype(np.float32 if table.itemsize <= 4 else np.float64)
        table += 0  # turns -0.0 into 0.0
    else:
        table = table.astype(np.min_scalar_type(int(largest)))
    table.setflags(write=False)
    return table
