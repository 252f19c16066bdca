"""Check the sizes against the options, once. Everything after this file trusts both."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evenbatch._support.checks import LARGEST_SIZE, array_of, checked_sizes, number, one_of, whole
from evenbatch._support.errors import OversizeError
from evenbatch._support.types import Flags, Ints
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

    def restricted_to(self, samples: Ints) -> Self:
        return replace(self, sizes=self.sizes[samples], over=None if self.over is None else self.over[samples])


def problem_of(sizes: ArrayLike, options: Options, budget_name: str = "budget") -> Problem:
    given = array_of(sizes)
    table = checked_sizes(given)
    count = table.shape[1]
    budgets = _budgets(budget_name, options.budget, count)
    if options.max_samples is None and all(entry is None for entry in budgets):
        raise ValueError("budget and max_samples are both None, so nothing limits a batch. Pass one of them.")
    bits = min(np.finfo(given.dtype).nmant + 1, 40) if given.dtype.kind == "f" and given.itemsize > 2 else 40
    multiples = [
        whole("multiple_of", one, least=1, most=LARGEST_SIZE)
        for one in _per_dimension("multiple_of", options.multiple_of, count)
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
        return [Cost(linear=1 / max(mean, 1e-200)) for mean in (float(one.mean(dtype=np.float64)) for one in table.T)]
    costs = _per_dimension("cost", cost, table.shape[1])
    if not all(isinstance(entry, Cost) for entry in costs):
        raise TypeError(f"cost is {cost!r}. Pass an evenbatch.Cost, such as Cost(quadratic=1 / 24576).")
    if not 0 < sum(entry(LARGEST_SIZE) for entry in costs) < 1e200:
        raise ValueError(f"cost is {cost!r}. Give it a term above zero, and none so large that it overflows.")
    return costs


def _oversize(table: NDArray[Any], dimensions: Sequence[Dimension], policy: str, name: str) -> Flags | None:
    rooms = np.array([dimension.room for dimension in dimensions])
    if not any(column.max(initial=0) > room for column, room in zip(table.T, rooms, strict=True)):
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
