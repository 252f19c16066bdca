"""Check the sizes against the options, once. Everything after this file trusts both."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evenbatch._support.checks import LARGEST_SIZE, checked_sizes, number, one_of, whole
from evenbatch._support.errors import OversizeError, SampleError
from evenbatch._support.types import Flags
from evenbatch.planning._cost import Cost
from evenbatch.planning._dimension import Dimension
from evenbatch.planning._options import Options

_log = logging.getLogger("evenbatch")


@dataclass(frozen=True, eq=False)
class Problem:
    sizes: NDArray[Any]  # a private copy, of shape (n, d)
    flat: bool  # the caller's sizes had shape (n,)
    dimensions: tuple[Dimension, ...]
    options: Options
    over: Flags | None  # the samples that do not fit, if there are any


def problem_of(sizes: ArrayLike, options: Options, budget_name: str = "budget") -> Problem:
    given = _array(sizes)
    table = checked_sizes(given)
    count = table.shape[1]
    budgets = _budgets(budget_name, options.budget, count)
    if options.max_samples is None and all(entry is None for entry in budgets):
        raise ValueError("budget and max_samples are both None, so nothing limits a batch. Pass one of them.")
    bits = min(np.finfo(given.dtype).nmant + 1, 40) if given.dtype.kind == "f" and given.itemsize > 2 else 40
    multiples = [
        whole("multiple_of", one, least=1) for one in _per_dimension("multiple_of", options.multiple_of, count)
    ]
    dimensions = tuple(
        Dimension(limit, one_of("layout", shape, ("padded", "packed")) == "padded", price, multiple, bits)
        for limit, shape, price, multiple in zip(
            budgets,
            _per_dimension("layout", options.layout, count),
            _costs(options.cost, table),
            multiples,
            strict=True,
        )
    )
    over = _oversize(table, dimensions, options.oversize, budget_name)
    return Problem(table, given.ndim == 1, dimensions, options, over)


def _array(sizes: Any) -> NDArray[Any]:
    if isinstance(sizes, str | bytes | dict | set) or not hasattr(sizes, "__len__"):
        raise TypeError(f"sizes is a {type(sizes).__name__}. Pass a list or an array with every sample's size.")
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
            if not all(isinstance(size, Real) for size in np.ravel(row)):
                raise TypeError(f"sizes[{sample}] is {row!r}. Pass integers or floats.")
        return given.astype(np.float64)
    return given


def _per_dimension(name: str, value: Any, count: int) -> list[Any]:
    entries = list(value) if isinstance(value, list | tuple) or np.ndim(value) else [value]
    if len(entries) not in (1, count):
        raise ValueError(f"{name} has {len(entries)} entries, and sizes has {count} a sample. Pass one for each.")
    return entries * (count // len(entries))


def _budgets(name: str, budget: Any, count: int) -> list[float | None]:
    if budget is not None and count > 1 and np.size(budget) != count:
        raise ValueError(f"{name} is {budget!r}, and sizes has {count} dimensions. Pass one for each, or None.")
    remedy = "Pass a finite number above zero, or None for no limit."
    return [
        None if entry is None else number(name, entry, remedy, least=1e-200)
        for entry in _per_dimension(name, budget, count)
    ]


def _costs(cost: Any, table: NDArray[Any]) -> list[Cost]:
    if cost is None:
        if table.shape[1] == 1 or not len(table):
            return [Cost()] * table.shape[1]
        return [Cost(linear=1 / max(mean, 1e-200)) for mean in table.mean(axis=0, dtype=np.float64).tolist()]
    costs = _per_dimension("cost", cost, table.shape[1])
    if not all(isinstance(entry, Cost) for entry in costs):
        raise TypeError(f"cost is {cost!r}. Pass an evenbatch.Cost, such as Cost(quadratic=1 / 24576).")
    if not 0 < sum(entry(LARGEST_SIZE) for entry in costs) < 1e200:
        raise ValueError(f"cost is {cost!r}. Give it a term above zero, and none so large that it overflows.")
    return costs


def _oversize(table: NDArray[Any], dimensions: Sequence[Dimension], policy: str, name: str) -> Flags | None:
    rooms = np.array([dimension.room for dimension in dimensions])
    if not (table.max(axis=0, initial=0) > rooms).any():
        return None
    over: Flags = np.logical_or.reduce(table > rooms, axis=1)
    sample, count = int(over.argmax()), int(over.sum())
    column = int((table[sample] > rooms).argmax())
    dimension = dimensions[column]
    if policy == "error":
        where = f" in dimension {column}" if len(dimensions) > 1 else ""
        rounding = f", rounded up to a multiple of {dimension.multiple_of}," if dimension.multiple_of > 1 else ""
        needed = dimension.rounded(table[:, column].max(keepdims=True).astype(np.float64))[0]
        raise OversizeError(
            sample,
            f"the size {_plain(table[sample, column])}{where}{rounding} is over the {name} of "
            f"{_plain(dimension.budget)} ({count:,} of {len(table):,} samples do not fit; the largest needs "
            f"{_plain(needed)}).",
            f"Raise the {name}, or "
            + ('pass oversize="drop" or "alone".' if name == "budget" else "split the sample."),
        )
    if policy == "drop":
        _log.warning("Dropped %d of %d samples that are over the budget; the first is %d.", count, len(table), sample)
    return over


def _plain(number: Any) -> str:
    return repr(float(number)).removesuffix(".0")
