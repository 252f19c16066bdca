"""Tickets stand for samples while they are moved about: one int64, `kind << 32 | index`.

A ticket carries its kind with it, so no pass needs to look a size up in an array as long as the dataset.
"""

import numpy as np

from evenbatch._support.kernels import each, kernel, spans
from evenbatch._support.random import draw, key_of, shuffle_between
from evenbatch._support.types import Codes, Flags, Floats, Ints
from evenbatch.planning._kinds import Kinds

INDEX = (1 << 32) - 1
_PILE = 1 << 15  # tickets that fit a core's cache
_MOST_PILES = 1 << 10  # throwing onto more than this misses the cache too


def grouped(kinds: Kinds, groups: Ints, key: int | None) -> Ints:
    """Return every ticket, ordered by its kind's group, and shuffled within the group unless `key` is None.

    A large group is first thrown at random onto small piles, which are then shuffled in cache. That is a uniform
    shuffle, in linear time, without the cache miss for each sample that one long shuffle takes.
    """
    samples = len(kinds.codes)
    height = samples + 1 if key is None else max(_PILE, samples // _MOST_PILES)
    piles = np.bincount(groups, kinds.counts).astype(np.int64) // height + 1
    first_pile = np.cumsum(piles) - piles
    pile_ranges = np.column_stack([first_pile[groups], piles[groups]])
    parts = list(enumerate(spans(samples, samples)))
    cursors = np.zeros((len(parts), piles.sum() + 8), np.int64)  # 8 keeps threads off each other's cache lines

    def throw(tickets: Ints) -> None:
        each(lambda part: _throw(kinds.codes, *part[1], pile_ranges, key or 0, cursors[part[0]], tickets), parts)

    throw(np.empty(0, np.int64))
    bounds = np.concatenate([[0], np.cumsum(cursors.sum(axis=0))])
    cursors[:] = bounds[:-1] + np.cumsum(cursors, axis=0) - cursors
    tickets = np.empty(samples, np.int64)
    throw(tickets)
    if key is not None:
        inner_key = key_of(key, "piles")
        cuts = [np.searchsorted(bounds, span) for _, span in parts]
        each(lambda cut: shuffle_between(tickets, bounds[cut[0] : cut[1] + 1], inner_key), cuts)
    return tickets


def by_kind(kinds: Kinds, key: int | None) -> Ints:
    return grouped(kinds, np.arange(len(kinds.counts)), key)


def shuffled(kinds: Kinds, key: int) -> Ints:
    return grouped(kinds, np.zeros(len(kinds.counts), np.int64), key)


def refill(tickets: Ints, kinds: Kinds, key: int | None) -> None:
    """Give each place a sample of the kind that it already has: in order, or drawn at random with a `key`."""
    _refill(tickets, by_kind(kinds, key), np.cumsum(kinds.counts) - kinds.counts)


def totals(tickets: Ints, offsets: Ints, values: Floats, padded: Flags) -> Floats:
    """For each batch, the sum over the columns of `values`: count × largest if padded, and otherwise their sum."""
    out = np.zeros(len(offsets) - 1)
    each(
        lambda span: _totals(tickets, offsets[span[0] : span[1] + 1], values, padded, out[span[0] : span[1]]),
        spans(len(out), len(tickets)),
    )
    return out


def indices_in_order(tickets: Ints, offsets: Ints, order: Ints) -> tuple[Ints, Ints]:
    """Return the sample indices and offsets of the batches taken in `order`."""
    new_offsets = np.zeros(len(offsets), np.int64)
    np.cumsum(np.diff(offsets)[order], out=new_offsets[1:])
    indices = np.empty(len(tickets), np.int64)
    each(
        lambda span: _copy(tickets, offsets, order[span[0] : span[1]], indices[new_offsets[span[0]] :]),
        spans(len(order), len(tickets)),
    )
    return indices, new_offsets


@kernel
def _throw(codes: Codes, start: int, stop: int, pile_ranges: Ints, key: int, cursors: Ints, tickets: Ints) -> None:
    """Put each sample on one of its kind's piles. With no `tickets` to write to, only count. Linear."""
    for sample in range(start, stop):
        kind = np.int64(codes[sample])
        pile = pile_ranges[kind, 0] + draw(key, sample, pile_ranges[kind, 1])
        if len(tickets):
            tickets[cursors[pile]] = kind << 32 | sample
        cursors[pile] += 1


@kernel
def _refill(tickets: Ints, supply: Ints, cursors: Ints) -> None:
    for place in range(len(tickets)):
        kind = tickets[place] >> 32
        tickets[place] = supply[cursors[kind]]
        cursors[kind] += 1


@kernel
def _totals(tickets: Ints, offsets: Ints, values: Floats, padded: Flags, out: Floats) -> None:
    for batch in range(len(out)):
        for column in range(len(padded)):
            largest = total = 0.0
            for place in range(offsets[batch], offsets[batch + 1]):
                value = values[tickets[place] >> 32, column]
                largest = max(largest, value)
                total += value
            out[batch] += largest * (offsets[batch + 1] - offsets[batch]) if padded[column] else total


@kernel
def _copy(tickets: Ints, offsets: Ints, order: Ints, indices: Ints) -> None:
    filled = 0
    for batch in order:
        for place in range(offsets[batch], offsets[batch + 1]):
            indices[filled] = tickets[place] & INDEX
            filled += 1
