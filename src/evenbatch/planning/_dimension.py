"""One dimension of the sizes: how a batch occupies it, and what that costs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.checks import LARGEST_SIZE, number, one_of, whole
from evenbatch._support.types import Floats
from evenbatch.planning._cost import Cost
from evenbatch.planning._options import Options

EXACT_BITS = 40  # binary digits of a sum that are kept exact, unless the sizes' type has fewer


@dataclass(frozen=True)
class Dimension:
    budget: float | None  # what a batch is filled to: the budget, or its part of `step_budget`
    ceiling: float | None  # the budget, which binds a sample that goes alone
    padded: bool
    cost: Cost
    multiple_of: int
    bits: int  # how many binary digits of a sum the sizes' own type keeps exact
    block: int = 1  # how many ranks may share a sample

    def rounded(self, lengths: Floats) -> Floats:
        """Round up to `multiple_of`. The default of 1 leaves fractions alone."""
        return lengths if self.multiple_of == 1 else np.ceil(lengths / self.multiple_of) * self.multiple_of

    def sample_cost(self, sizes: Floats) -> Floats:
        """The cost of samples that share a batch with no longer one."""
        return self.cost(self.rounded(sizes) if self.padded else sizes)

    @property
    def room(self) -> float:
        """The largest size that fits a batch."""
        return self._rounded_down(self.budget)

    @property
    def largest(self) -> float:
        """The largest size that is not oversize."""
        largest = self._rounded_down(self.ceiling)
        return largest if self.block == 1 else math.floor(largest) * self.block

    def _rounded_down(self, budget: float | None) -> float:
        if budget is None:
            return math.inf
        return budget if self.multiple_of == 1 else budget // self.multiple_of * self.multiple_of

    def on_grid(self, sizes: Floats) -> tuple[Floats, float]:
        """Return sizes and a limit that can be added and compared with no rounding.

        Sizes go up, and the limit down, to multiples of a power of two so coarse that their sums are exact. Rounding is
        monotonic, so a user who adds up the true sizes, in any order, gets no more than we did.
        """
        sizes = self.rounded(sizes) if self.padded else sizes
        if self.budget is None:
            return sizes, math.inf
        grid = math.ldexp(1, math.frexp(self.budget)[1] - self.bits)
        limit = (self.budget if self.padded else self.room) // grid * grid or grid  # with no room, all sizes are zero
        return np.minimum(np.ceil(sizes / grid) * grid, limit), limit


def dimensions_of(
    options: Options, table: NDArray[Any], bits: int = EXACT_BITS, budget_name: str = "budget"
) -> tuple[Dimension, ...]:
    """Check the options that take a value for each of the table's columns."""
    count = table.shape[1]
    ceilings = budgets_of(budget_name, options.budget, count)
    budgets = ceilings if options.batch_limit is None else budgets_of("step_budget", options.batch_limit, count)
    if options.max_samples is None and all(budget is None for budget in budgets):
        raise ValueError("budget and max_samples are both None, so nothing limits a batch. Pass one of them.")
    multiples = [
        whole("multiple_of", multiple, least=1, most=LARGEST_SIZE)
        for multiple in _per_dimension("multiple_of", options.multiple_of, count)
    ]
    padded = [
        one_of("layout", layout, ("padded", "packed")) == "padded"
        for layout in _per_dimension("layout", options.layout, count)
    ]
    if options.context_parallel != 1:
        _check_can_split(options, table, ceilings, padded)
    columns = zip(budgets, ceilings, padded, _costs(options.cost, table), multiples, strict=True)
    return tuple(Dimension(*column, bits, options.block) for column in columns)


def _check_can_split(options: Options, table: NDArray[Any], budgets: list[float | None], padded: list[bool]) -> None:
    if not are_lengths(table):
        raise ValueError("context_parallel splits samples by their tokens. Pass one whole size for each sample.")
    if padded[0]:
        raise ValueError('context_parallel lays the pieces of samples end to end. Pass layout="packed".')
    if options.max_samples is not None or budgets[0] is None or budgets[0] < 1:
        raise ValueError(
            "context_parallel limits a rank by its tokens alone. Pass a budget of them, and no max_samples."
        )


def are_lengths(table: NDArray[Any]) -> bool:
    """Whether the sizes are whole numbers, in one dimension."""
    return table.shape[1] == 1 and (table.dtype.kind != "f" or not (table % 1).any())


def columns_in(budget: Any) -> int:
    return max(np.size(budget), 1)


def budgets_of(name: str, budget: Any, count: int) -> list[float | None]:
    if budget is not None and count > 1 and np.size(budget) != count:
        raise ValueError(f"{name} is {budget!r}, and sizes has {count} dimensions. Pass one for each, or None.")
    remedy = "Pass a finite number above zero, or None for no limit."
    return [
        None if entry is None else number(name, entry, remedy, least=1e-200)
        for entry in _per_dimension(name, budget, count)
    ]


def _per_dimension(name: str, value: Any, count: int) -> list[Any]:
    entries = list(value) if isinstance(value, list | tuple) or np.ndim(value) else [value]
    if len(entries) not in (1, count):
        raise ValueError(f"{name} has {len(entries)} entries, and sizes has {count} a sample. Pass one for each.")
    return entries * (count // len(entries))


def _costs(cost: Any, table: NDArray[Any]) -> list[Cost]:
    if cost is None:
        if table.shape[1] == 1 or not len(table):
            return [Cost()] * table.shape[1]
        return [Cost(linear=1 / max(float(sizes.mean(dtype=np.float64)), 1e-200)) for sizes in table.T]
    costs = _per_dimension("cost", cost, table.shape[1])
    if not all(isinstance(entry, Cost) for entry in costs):
        raise TypeError(f"cost is {cost!r}. Pass an evenbatch.Cost, such as Cost(quadratic=1 / 24576).")
    if not 0 < sum(entry(LARGEST_SIZE) for entry in costs) < 1e200:
        raise ValueError(f"cost is {cost!r}. Give it a term above zero, and none so large that it overflows.")
    return costs
