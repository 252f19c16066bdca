"""Check an argument, and say in the error what to pass instead."""

import sys
from collections.abc import Sequence
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.errors import SampleError

MOST_SAMPLES = 2**31 - 1
MOST_DIMENSIONS = 16
LARGEST_SIZE = 1e15  # below 2**53, so that a float holds any whole size exactly


def whole(name: str, value: object, least: int | None = None, most: float | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}. Pass a whole number.")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} is {short(value)}. Pass {least} or more.")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} is {short(value)}. Pass {int(most):,} or less.")
    return int(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}. Pass True or False.")
    return bool(value)


def number(name: str, value: object, remedy: str, least: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}. {remedy}")
    if not least <= value <= sys.float_info.max:  # type: ignore[operator]
        raise ValueError(f"{name} is {short(value)}. {remedy}")
    return float(value)


def check_not_auto(budget: object) -> None:
    if isinstance(budget, str) and budget == "auto":
        raise TypeError(
            'budget is "auto", which only attach and fit can find, as they run the model. Pass a number, such as the '
            "one that evenbatch.training.find_budget returns."
        )


def short(value: object) -> str:
    """Python refuses to print an integer of over 4,300 digits, and nobody wants to read one of 400."""
    return f"{Decimal(value):.3e}" if isinstance(value, int) and abs(value) > 10**30 else str(value)


def one_of(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}. Pass {' or '.join(map(repr, choices))}.")
    return value


def array_of(sizes: Any, name: str = "sizes") -> NDArray[Any]:
    """The sizes as NumPy holds them. Too many are refused before any is copied."""
    if isinstance(sizes, str | bytes | dict | set) or not hasattr(sizes, "__len__"):
        raise TypeError(f"{name} is a {type(sizes).__name__}. Pass a list or an array with every sample's size.")
    if (
        isinstance(sizes, Sequence)
        and len(sizes[: MOST_SAMPLES + 1] if isinstance(sizes, range) else sizes) > MOST_SAMPLES
    ):
        raise ValueError(f"sizes is longer than the limit of {MOST_SAMPLES:,} samples. Plan a part at a time.")
    try:
        given = np.asarray(sizes)
    except ValueError:
        first = np.shape(sizes[0])
        sample = next(index for index, size in enumerate(sizes) if np.shape(size) != first)
        raise SampleError(
            sample, f"its shape is {np.shape(sizes[sample])}, and sizes[0] has {first}. Pass sizes, not the samples."
        ) from None
    if given.dtype.kind in "OUS" and given.ndim:
        for sample, row in enumerate(np.asarray(sizes, dtype=object)):
            for size in np.ravel(np.array(row, object)):
                if not isinstance(size, Real):
                    raise TypeError(f"sizes[{sample}] is {row!r}. Pass integers or floats.")
                if not 0 <= size <= LARGEST_SIZE:  # type: ignore[operator]
                    raise _out_of_range(sample, size)
        return given.astype(np.float64)
    return given


def _out_of_range(sample: int, size: object) -> SampleError:
    wanted = f"a number from 0 to {LARGEST_SIZE:g}"
    return SampleError(sample, f"the size is {short(size)}, but must be {wanted}. Correct it, or remove the sample.")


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
        raise _out_of_range(int(sample), table[sample, column])
    if table.dtype.kind == "f":
        table = table.astype(np.float32 if table.itemsize <= 4 else np.float64)
        table += 0  # turns -0.0 into 0.0
    else:
        table = table.astype(np.min_scalar_type(int(largest)))
    table.setflags(write=False)
    return table
