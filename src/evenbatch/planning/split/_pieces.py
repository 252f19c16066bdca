"""The pieces that each rank computes. They are a function of the lengths that a block's ranks load, and of no more.

So a plan need not store them, and a model works out the same ones from its batch.
"""

from dataclasses import dataclass

import numpy as np

from evenbatch._support.kernels import kernel
from evenbatch._support.types import Flags, Floats, Ints
from evenbatch.planning._cost import Cost
from evenbatch.planning._sorting import order_of
from evenbatch.planning.split._cut import SAMPLE, SLOT, START, STOP, Terms, cut_blocks

WORTH_SPLITTING = 0.02  # of a turn's time


@dataclass(frozen=True)
class Splitting:
    """Blocks of `ranks` neighbouring slots share their samples. Each slot computes at most `budget` tokens."""

    ranks: int
    budget: int
    cost: Cost

    def is_long(self, length: int) -> bool:
        """Whether a filler of this length would waste too much. A block computes copies of such a sample once."""
        return 8 * length > self.budget

    def pieces(self, lengths: Ints, homes: Ints) -> Ints:
        """A row (sample, slot, start, stop) for each piece, in order of slot, sample and start.

        Sample k has `lengths[k]` tokens, and slot `homes[k]` loads it. A block's samples stay whole and at home, unless
        a batch is over the budget, or splitting some would save time.
        """
        blocks = homes // self.ranks
        count = int(blocks.max(initial=0)) + 1
        at_home = np.column_stack([np.arange(len(lengths)), homes, np.zeros_like(lengths), lengths])
        is_over = self._by_block(homes, lengths, count).max(axis=1) > self.budget
        costs = self._by_block(homes, self.costs(at_home), count)
        worthwhile = costs.max(axis=1) * (1 - WORTH_SPLITTING)
        tried = np.flatnonzero((is_over | (costs.mean(axis=1) < worthwhile))[blocks])
        if not len(tried):
            return _in_order(at_home)

        cut = self._cut(lengths[tried], blocks[tried])
        cut[:, SAMPLE] = tried[cut[:, SAMPLE]]
        cut = _joined(_in_order(cut))
        cut_blocks = cut[:, SLOT] // self.ranks
        has_split = np.bincount(cut_blocks[cut[:, START] > 0], minlength=count) > 0
        is_faster = self._by_block(cut[:, SLOT], self.costs(cut), count).max(axis=1) < worthwhile
        is_cut: Flags = is_over | (has_split & is_faster)
        return _in_order(np.concatenate([at_home[~is_cut[blocks]], cut[is_cut[cut_blocks]]]))

    def homes(self, lengths: Ints, blocks: Ints) -> Ints:
        """The slot that is to load each sample, given its block. As far as may be, it is one that computes it.

        A model takes no empty row, so a sample with no tokens is loaded beside one that has some.
        """
        has_tokens = lengths > 0
        loaded = self._homes(lengths[has_tokens], blocks[has_tokens]) if has_tokens.any() else blocks[:0]
        of_block = np.arange(blocks.max(initial=0) + 1) * self.ranks
        of_block[blocks[has_tokens]] = loaded
        homes = of_block[blocks]
        homes[has_tokens] = loaded
        return homes

    def _homes(self, lengths: Ints, blocks: Ints) -> Ints:
        cut = self._cut(lengths, blocks)
        firsts = cut[cut[:, START] == 0]
        homes = np.empty(len(lengths), np.int64)
        homes[firsts[:, SAMPLE]] = firsts[:, SLOT]
        _leave_none_empty(homes, _bounds(blocks), self.ranks)
        return homes

    def costs(self, pieces: Ints) -> Floats:
        """What the tokens up to a piece's stop cost, less what those before its start do."""
        starts, stops = pieces[:, START].astype(np.float64), pieces[:, STOP].astype(np.float64)
        return self.cost(stops) - np.where(starts > 0, self.cost(starts), 0)

    def _cut(self, lengths: Ints, blocks: Ints) -> Ints:
        longest = int(lengths.max(initial=0))
        order = order_of(blocks * (longest + 1) + longest - lengths)
        terms = Terms(float(self.cost.per_sample), float(self.cost.linear), float(self.cost.quadratic))
        cut = cut_blocks(lengths[order], _bounds(blocks), self.ranks, self.budget, terms)
        cut[:, SAMPLE] = order[cut[:, SAMPLE]]
        return cut

    def _by_block(self, slots: Ints, values: Ints | Floats, blocks: int) -> Floats:
        return np.bincount(slots, values, blocks * self.ranks).astype(np.float64).reshape(blocks, self.ranks)


def keys_fetched(pieces: Ints) -> int:
    """The tokens whose keys the slots must fetch: for each sample, those before a slot's last piece that it lacks."""
    is_last = np.ones(len(pieces), bool)
    is_last[:-1] = ~_continues(pieces)
    return int(pieces[is_last, STOP].sum() - (pieces[:, STOP] - pieces[:, START]).sum())


def _bounds(blocks: Ints) -> Ints:
    return np.append(0, np.cumsum(np.bincount(blocks)))


def _in_order(pieces: Ints) -> Ints:
    return pieces[np.lexsort((pieces[:, START], pieces[:, SAMPLE], pieces[:, SLOT]))]


def _continues(pieces: Ints) -> Flags:
    """Whether each piece but the first is of the same sample and slot as the one before."""
    return (pieces[1:, SAMPLE] == pieces[:-1, SAMPLE]) & (pieces[1:, SLOT] == pieces[:-1, SLOT])


def _joined(pieces: Ints) -> Ints:
    """Make one piece of those that touch."""
    is_apart = ~(_continues(pieces) & (pieces[1:, START] == pieces[:-1, STOP]))
    joined = pieces[np.append(True, is_apart)]
    joined[:, STOP] = pieces[np.append(is_apart, True), STOP]
    return joined


@kernel
def _leave_none_empty(homes: Ints, bounds: Ints, ranks: int) -> None:
    """A slot that loads nothing needs a filler. So it takes a sample from one that has several. Linear."""
    for block in range(len(bounds) - 1):
        samples, first = homes[bounds[block] : bounds[block + 1]], block * ranks
        counts, empty = np.zeros(ranks, np.int64), 0
        for sample in range(len(samples)):
            if len(samples) <= ranks:
                samples[sample] = first + sample
            counts[samples[sample] - first] += 1
        for sample in range(len(samples)):
            while empty < ranks and counts[empty]:
                empty += 1
            if empty < ranks and counts[samples[sample] - first] > 1:
                counts[samples[sample] - first] -= 1
                samples[sample], counts[empty] = first + empty, 1
