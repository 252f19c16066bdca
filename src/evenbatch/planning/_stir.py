"""Make an epoch out of a fixed packing, for when the fit is too tight to deal a fair draw."""

import numpy as np

from evenbatch._support.kernels import kernel
from evenbatch._support.random import draw
from evenbatch._support.types import Ints
from evenbatch.planning._kinds import Kinds
from evenbatch.planning._tickets import refill, totals
from evenbatch.planning._trade import Table, excess, replace

_DENSE = 256  # samples a kind, past which exchanging equal ones gives all the variety that is needed


def stir(kinds: Kinds, table: Table, tickets: Ints, offsets: Ints, key: int) -> None:
    """Exchange samples of equal size at random, then samples of like size where their batches have the room."""
    refill(tickets, kinds, key)
    if len(tickets) < _DENSE * len(kinds.counts):
        _swap_neighbours(table, tickets, offsets, np.argsort(tickets >> 32, kind="stable"), key)


def split(kinds: Kinds, tickets: Ints, offsets: Ints, count: int) -> Ints:
    """Halve the dearest batches until there are `count`, and return the new offsets."""
    while (short := count + 1 - len(offsets)) > 0:
        paid = totals(tickets, offsets, kinds.costs, kinds.padded)
        halvable = np.flatnonzero(np.diff(offsets) > 1)
        chosen = halvable[np.argsort(-paid[halvable], kind="stable")[:short]]
        offsets = np.insert(offsets, chosen + 1, (offsets[chosen] + offsets[chosen + 1]) // 2)
    return offsets


@kernel
def _swap_neighbours(table: Table, tickets: Ints, offsets: Ints, ranked: Ints, key: int) -> None:
    """Try to swap each sample with one at a random distance in `ranked`, from far to near, until one fits. Linear."""
    owners = np.empty(len(tickets), np.int64)
    loads = np.zeros((len(offsets) - 1, len(table.limits)))
    for batch in range(len(loads)):
        for place in range(offsets[batch], offsets[batch + 1]):
            owners[place] = batch
            replace(table, loads, batch, tickets[place] >> 32, table.nothing)
    for rank in range(1, len(ranked)):
        for reach in (256, 32, 4):
            here, there = ranked[rank], ranked[rank - draw(key + reach, rank, min(rank, reach) + 1)]
            one, other = tickets[here] >> 32, tickets[there] >> 32
            if not excess(table, loads, owners[here], other, one) + excess(table, loads, owners[there], one, other):
                tickets[here], tickets[there] = tickets[there], tickets[here]
                replace(table, loads, owners[here], other, one)
                replace(table, loads, owners[there], one, other)
                break
