"""Check the sizes against the options, once. Everything after this file trusts both."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evenbatch._support.checks import array_of, checked_sizes
from evenbatch._support.errors import OversizeError
from evenbatch._support.types import Flags, Floats, Ints, Labels
from evenbatch.planning._dimension import EXACT_BITS, Dimension, are_lengths, dimensions_of
from evenbatch.planning._labels import label_codes
from evenbatch.planning._options import Options
from evenbatch.planning._step_size import with_turns

_log = logging.getLogger("evenbatch")


@dataclass(frozen=True, eq=False)
class Problem:
    sizes: NDArray[Any]  # a private copy, of shape (n, d)
    flat: bool  # the caller's sizes had shape (n,)
    dimensions: tuple[Dimension, ...]
    options: Options
    over: Flags | None  # the samples that are over the budget, if there are any
    buckets: Ints | None = None  # the number of each sample's bucket

    @property
    def unfit(self) -> Flags | None:
        """The samples that fit no batch: those over the budget, and those over a batch's part of the step."""
        if all(dimension.room == dimension.largest for dimension in self.dimensions):
            return self.over
        return _larger_than(self.sizes, [dimension.room for dimension in self.dimensions])

    @property
    def dropped(self) -> Flags | None:
        return self.over if self.options.oversize == "drop" else None

    def sample_costs(self, samples: Ints) -> Floats:
        """What each costs in a batch of its own."""
        columns = zip(self.dimensions, self.sizes[samples].T.astype(np.float64), strict=True)
        return np.add.reduce([dimension.sample_cost(sizes) for dimension, sizes in columns])

    def restricted_to(self, samples: Ints) -> Self:
        over = None if self.over is None else self.over[samples]
        buckets = None if self.buckets is None else self.buckets[samples]
        return replace(self, sizes=self.sizes[samples], over=over, buckets=buckets)


def problem_of(
    sizes: ArrayLike, options: Options, budget_name: str = "budget", buckets: Labels | None = None
) -> Problem:
    given = array_of(sizes)
    table = checked_sizes(given)
    if buckets is not None and options.context_parallel != 1:
        raise ValueError(
            "context_parallel moves pieces between ranks, whatever their buckets. Pass only one of the two."
        )
    options = with_turns(options, table)
    bits = np.finfo(np.float32).nmant + 1 if given.dtype.kind == "f" and given.itemsize == 4 else EXACT_BITS
    dimensions = dimensions_of(options, table, bits, budget_name)
    over = _oversize(table, dimensions, options.oversize, budget_name)
    codes = None if buckets is None else label_codes("buckets", buckets, len(table))
    return Problem(table, given.ndim == 1, dimensions, options, over, codes)


def _larger_than(table: NDArray[Any], rooms: list[float]) -> Flags | None:
    limits = np.array(rooms)
    if not any(column.max(initial=0) > limit for column, limit in zip(table.T, limits, strict=True)):
        return None
    return np.logical_or.reduce(table > limits, axis=1)


def _oversize(table: NDArray[Any], dimensions: Sequence[Dimension], policy: str, name: str) -> Flags | None:
    rooms = [dimension.largest for dimension in dimensions]
    if (over := _larger_than(table, rooms)) is None:
        return None
    sample, count = int(over.argmax()), int(over.sum())
    column = int((table[sample] > np.array(rooms)).argmax())
    dimension = dimensions[column]
    if policy == "error" and dimension.block > 1:
        raise _over_the_block(table[:, 0], over, dimension)
    if policy == "error":
        where = f" in dimension {column}" if len(dimensions) > 1 else ""
        rounding = f", rounded up to a multiple of {dimension.multiple_of}," if dimension.multiple_of > 1 else ""
        needed = dimension.rounded(table[:, column].max(keepdims=True).astype(np.float64))[0]
        raise OversizeError(
            sample,
            f"the size {_plain(table[sample, column])}{where}{rounding} is over the {name} of "
            f"{_plain(dimension.ceiling)} ({count:,} of {len(table):,} samples do not fit; the largest needs "
            f"{_plain(needed)}).",
            _remedy(name, can_split=are_lengths(table), is_padded=dimension.padded),
        )
    if policy == "drop":
        _log.warning("Dropped %d of %d samples that are over the budget; the first is %d.", count, len(table), sample)
    return over


def _remedy(name: str, can_split: bool, is_padded: bool) -> str:
    if name != "budget":
        return f"Raise the {name}, or split the sample."
    options = 'layout="packed" and context_parallel' if is_padded else "context_parallel"
    for_texts = f" Or cut a long text with evenbatch.Chunks, or let several ranks share it, with {options}."
    return f'Raise the budget, or pass oversize="drop" or "alone".{for_texts if can_split else ""}'


def _over_the_block(sizes: NDArray[Any], over: Flags, dimension: Dimension) -> OversizeError:
    sample, budget = int(over.argmax()), int(dimension.largest) // dimension.block
    return OversizeError(
        sample,
        f"the size {_plain(sizes[sample])} is over what {dimension.block:,} ranks can share with a budget of {budget} "
        f"({int(over.sum()):,} of {len(sizes):,} samples do not fit; the largest needs a block of "
        f"{-(-int(sizes.max()) // max(budget, 1)):,} ranks).",
        'Run on more ranks with a larger context_parallel, raise the budget, or pass oversize="drop".',
    )


def _plain(number: Any) -> str:
    return repr(float(number)).removesuffix(".0")
