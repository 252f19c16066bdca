"""Plan for blocks of ranks, with the one planner.

Pieces can be of any size, so a block holds any samples that add up to its ranks' budgets. The planner therefore takes
each block for one large rank. Then each of that rank's batches is dealt to the block's slots.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from evenbatch._support.types import Floats, Ints
from evenbatch.planning._cost import Cost
from evenbatch.planning._dimension import EXACT_BITS
from evenbatch.planning._problem import Problem
from evenbatch.planning._sorting import order_of
from evenbatch.planning.split._cut import SAMPLE, SLOT
from evenbatch.planning.split._pieces import WORTH_SPLITTING, Splitting, keys_fetched

_Planner = Callable[[Problem], tuple[Ints, Ints]]  # to the indices and offsets of its batches, turn by turn


class Blocks:
    """A problem with `context_parallel`."""

    def __init__(self, problem: Problem) -> None:
        self._problem, (self._dimension,) = problem, problem.dimensions
        self._ranks, self._lengths = problem.options.block, problem.sizes[:, 0]
        self.splitting = Splitting(self._ranks, int(self._dimension.largest) // self._ranks, self._dimension.cost)

    def planned(self, planner: _Planner) -> tuple[Ints, Ints]:
        """Where no sample needs splitting, the batches are those of a plan without it."""
        if self._level_when_whole():
            return planner(self._problem)
        indices, offsets = planner(self._as_large_ranks())
        blocks = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        lengths = self._lengths[indices].astype(np.int64)
        homes = self.splitting.homes(lengths, _with_tokens(blocks, lengths))
        counts = np.bincount(homes, minlength=(len(offsets) - 1) * self._ranks)
        return indices[order_of(homes)], np.append(0, np.cumsum(counts))

    def pieces(self, indices: Ints, offsets: Ints) -> Ints:
        """A row (sample, slot, start, stop) for each piece of a real sample. `offsets` are those of whole blocks."""
        counts = np.diff(offsets)
        empty = np.flatnonzero(counts == 0)
        fillers = self._fillers(indices, offsets)[empty // self._ranks]
        padded = empty[(fillers == self._short_filler) & (fillers >= 0)]
        is_real = np.repeat([True, False], [offsets[-1] - offsets[0], len(padded)])
        samples = np.append(indices[offsets[0] : offsets[-1]], np.full(len(padded), self._short_filler))
        homes = np.append(np.repeat(np.arange(len(counts)), counts), padded)
        order = order_of(homes)
        pieces = self.splitting.pieces(self._lengths[samples[order]].astype(np.int64), homes[order])
        pieces = pieces[is_real[order][pieces[:, SAMPLE]]]
        pieces[:, SAMPLE] = samples[order][pieces[:, SAMPLE]]
        return pieces

    def measured(self, indices: Ints, offsets: Ints) -> tuple[Floats, int]:
        """The cost of each slot's pieces, and the tokens whose keys must be fetched."""
        pieces = self.pieces(indices, offsets)
        costs = np.bincount(pieces[:, SLOT], self.splitting.costs(pieces), len(offsets) - 1)
        return costs.astype(np.float64), keys_fetched(pieces)

    def filler(self, indices: Ints, offsets: Ints) -> int:
        """The sample that a block's empty slots load. `offsets` are that block's."""
        return int(self._fillers(indices, offsets)[0])

    @cached_property
    def longest(self) -> int:
        return int(self._kept.max(initial=0))

    def _fillers(self, indices: Ints, offsets: Ints) -> Ints:
        """For each block: the smallest sample, if that is short and the block has room for one in each empty slot.

        Otherwise it is a copy of the block's longest sample, which takes no room, as the model computes it only once.
        """
        smallest, bounds = self._smallest, offsets[:: self._ranks]
        empty_slots = (np.diff(offsets) == 0).reshape(-1, self._ranks).sum(axis=1)
        fillers = np.full(len(empty_slots), smallest)
        for block in np.flatnonzero((empty_slots > 0) & (np.diff(bounds) > 0)).tolist():
            samples = indices[bounds[block] : bounds[block + 1]]
            lengths = self._lengths[samples].astype(np.int64)
            needed = lengths.sum() + empty_slots[block] * int(self._lengths[smallest])
            if self._short_filler < 0 or needed > self._ranks * self.splitting.budget:
                fillers[block] = samples[lengths.argmax()]
        return fillers

    @cached_property
    def _smallest(self) -> int:
        """Of those that have a token, since a model takes no empty row."""
        return int(np.where(self._lengths > 0, self._lengths, np.inf).argmin()) if len(self._lengths) else -1

    @cached_property
    def _short_filler(self) -> int:
        """The smallest sample, or −1 if even that is long."""
        return (
            -1 if self._smallest < 0 or self.splitting.is_long(int(self._lengths[self._smallest])) else self._smallest
        )

    @property
    def _kept(self) -> Floats:
        dropped = self._problem.dropped
        return (self._lengths if dropped is None else self._lengths[~dropped]).astype(np.float64)

    def _level_when_whole(self) -> bool:
        """Whether the longest sample fits a batch, which the cheapest tokens then fill at about the mean cost."""
        lengths, cost, room = self._kept, self._dimension.cost, self._dimension.room
        if self.longest > room or not lengths.any():
            return self.longest <= room
        mean_batch = room * cost(lengths).sum() / lengths.sum()
        return bool(
            cost(float(self.longest)) + cost.linear * (room - self.longest) <= mean_batch * (1 + WORTH_SPLITTING)
        )

    def _as_large_ranks(self) -> Problem:
        """A block that is all the ranks waits for no other, so only its tokens need be level."""
        options = replace(self._problem.options, ranks=self._problem.options.ranks // self._ranks, context_parallel=1)
        dimension = replace(
            self._dimension,
            budget=max(math.floor(self._dimension.room), 1) * self._ranks,
            ceiling=self._dimension.largest,
            cost=self._dimension.cost if options.ranks > 1 else Cost(),
            multiple_of=1,
            bits=EXACT_BITS,
            block=1,
        )
        return replace(self._problem, dimensions=(dimension,), options=options)


def _with_tokens(blocks: Ints, lengths: Ints) -> Ints:
    """Each sample's block. A model takes no empty row, so those of a block with no tokens join a neighbour."""
    filled = np.flatnonzero(np.bincount(blocks, lengths))
    return filled[np.searchsorted(filled, blocks).clip(max=len(filled) - 1)] if len(filled) else blocks
