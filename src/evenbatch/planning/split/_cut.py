"""Share out one block's samples among its ranks, so that each has a level cost and stays within the budget.

This is longest-processing-time scheduling, with a ceiling on a rank's cost. From the longest sample down, each goes
whole to a rank that can take it. A sample that none can take loses a piece to the rank that can take the most of it,
until the rest fits somewhere. Where no rank can take a piece either, the ceiling rises.

A rank that takes a costly sample must still be filled with tokens afterwards. So it counts as taking those too, at the
cost of the short samples that are left. The time is that of samples × ranks.
"""

from typing import NamedTuple

import numpy as np

from evenbatch._support.kernels import helper, kernel
from evenbatch._support.types import Floats, Ints

SAMPLE, SLOT, START, STOP = range(4)  # the columns of a table of pieces

_TOLERANCE = 0.005  # of the mean cost: how far the ceiling starts above it, and how far it rises at a time
_SHORT_SHARE = 0.7  # of the tokens that are left: those of the shortest samples, which ranks will be filled with
_LEAST_PIECE = 64  # a piece holds at least this fraction of the budget, where there is room
_RANK_BITS = 20


class Terms(NamedTuple):
    """A `Cost`, as a kernel takes it."""

    per_sample: float
    linear: float
    quadratic: float


class _Limits(NamedTuple):
    budget: float
    ceiling: float  # on a rank's cost
    floor: float  # the tokens that a rank must be filled to, or the others would have no room for the rest
    filling: float  # what one such token costs


@kernel
def cut_blocks(lengths: Ints, bounds: Ints, ranks: int, budget: int, terms: Terms) -> Ints:
    """Return a table of pieces. Block k has `lengths[bounds[k]:bounds[k + 1]]`, the longest first.

    A block with more than ranks × budget tokens shares the excess evenly.
    """
    pieces = [(0, 0, 0, 0) for _ in range(0)]
    for block in range(len(bounds) - 1):
        if bounds[block] < bounds[block + 1]:
            _cut_block(
                lengths[bounds[block] : bounds[block + 1]], bounds[block], block * ranks, ranks, budget, terms, pieces
            )
    table = np.empty((len(pieces), 4), np.int64)
    for row, piece in enumerate(pieces):
        table[row, SAMPLE], table[row, SLOT], table[row, START], table[row, STOP] = piece
    return table


@helper
def _cut_block(
    lengths: Ints,
    first_sample: int,
    first_slot: int,
    ranks: int,
    budget: int,
    terms: Terms,
    pieces: list[tuple[int, int, int, int]],
) -> None:
    samples = len(lengths)
    short_tokens, short_costs = np.zeros(samples + 1), np.zeros(samples + 1)  # of the k shortest
    for count in range(samples):
        length = lengths[samples - 1 - count]
        short_tokens[count + 1] = short_tokens[count] + length
        short_costs[count + 1] = short_costs[count] + _cost(terms, 0, length)
    mean_tokens, mean_cost = short_tokens[samples] / ranks, short_costs[samples] / ranks
    room = max(float(budget), np.ceil(mean_tokens))
    floor, ceiling = max(0.0, 2 * mean_tokens - room), mean_cost * (1 + _TOLERANCE)
    least = max(1, budget // _LEAST_PIECE)

    tokens, costs, needs = np.zeros(ranks), np.zeros(ranks), np.empty(ranks, np.int64)
    for rank in range(ranks):
        needs[rank] = _need(1.0, 1.0, rank)
    short = samples
    for sample in range(samples):
        while short and short_tokens[short - 1] >= _SHORT_SHARE * short_tokens[samples - 1 - sample]:
            short -= 1
        filling = short_costs[short] / max(short_tokens[short], 1.0)
        start, stop = 0, lengths[sample]
        while True:
            limits = _Limits(room, ceiling, floor, filling)
            front, back = stop - start, 0
            rank = _neediest_with_room(tokens, costs, needs, limits, front, _cost(terms, start, stop))
            if rank < 0:
                rank, front, back = _largest_piece(tokens, costs, limits, terms, start, stop, least)
            if rank < 0:
                ceiling *= 1 + _TOLERANCE
                continue
            for begin, end in ((start, start + front), (stop - back, stop)):
                if begin < end:
                    pieces.append((first_sample + sample, first_slot + rank, begin, end))
                    costs[rank] += _cost(terms, begin, end)
            if not lengths[sample]:
                pieces.append((first_sample + sample, first_slot + rank, 0, 0))
                costs[rank] += terms.per_sample
            tokens[rank] += front + back
            needs[rank] = _need(1 - costs[rank] / max(mean_cost, 1e-300), 1 - tokens[rank] / (room + 1), rank)
            start, stop = start + front, stop - back
            if start == stop:
                break


@helper
def _cost(terms: Terms, start: int, stop: int) -> float:
    return (terms.linear + terms.quadratic * (start + stop)) * (stop - start) + (0.0 if start else terms.per_sample)


@helper
def _need(cost_lacking: float, tokens_lacking: float, rank: int) -> int:
    """What a rank's next tokens must cost to make it level, with the rank in the low bits. The first wins a tie."""
    need = min(max(cost_lacking / tokens_lacking + 1024, 0.0), 4096.0)
    return int(need * 2**24) << _RANK_BITS | (1 << _RANK_BITS) - 1 - rank


@helper
def _neediest_with_room(tokens: Floats, costs: Floats, needs: Ints, limits: _Limits, length: int, cost: float) -> int:
    """The rank for a sample, or for the rest of one, or −1. The loop has no branch, so that it is vectorised."""
    budget, ceiling, floor, filling = limits
    best = -1
    for rank in range(len(tokens)):
        with_it = tokens[rank] + length
        fits = (with_it <= budget) & (costs[rank] + cost + filling * max(floor - with_it, 0.0) <= ceiling)
        best = max(best, needs[rank] if fits else -1)
    return -1 if best < 0 else (1 << _RANK_BITS) - 1 - (best & (1 << _RANK_BITS) - 1)


@helper
def _largest_piece(
    tokens: Floats, costs: Floats, limits: _Limits, terms: Terms, start: int, stop: int, least: int
) -> tuple[int, int, int]:
    """The rank that can take the most of `start` to `stop`, and how many from each end. The rank is −1 if none should.

    Early tokens are the cheapest, so they decide how many it can take. It then trades early ones for late ones, as far
    as its cost allows.
    """
    budget, ceiling, floor, filling = limits
    ceiling = ceiling / (1 + _TOLERANCE) - _cost(terms, start, start)  # whole samples need the tolerance more
    slope = terms.linear + 2 * terms.quadratic * start
    best, most, roomiest = -1, 0, 0
    for rank in range(len(tokens)):
        room = int(min(budget - tokens[rank], stop - start))
        roomiest = max(roomiest, room)
        if room > most:
            count = _most_tokens(slope, terms.quadratic, ceiling - costs[rank], room)
            beside_filling = ceiling - costs[rank] - filling * (floor - tokens[rank])
            count = _most_tokens(slope - filling, terms.quadratic, beside_filling, count)
            if count > most:
                best, most = rank, count
    is_short_and_has_room = stop - start < 2 * least and roomiest == stop - start
    if most < min(least, roomiest) or is_short_and_has_room or best < 0:
        return -1, 0, 0

    spare = ceiling - costs[best] - filling * max(floor - tokens[best] - most, 0.0)
    spare -= (slope + terms.quadratic * most) * most
    surcharge = 2 * terms.quadratic * (stop - start - most)  # for each token that is taken from the end instead
    back = int(min(float(most), spare / surcharge)) if surcharge > 0 and spare > 0 else 0
    back = back if 4 * back >= least else 0
    return best, most - back, back


@helper
def _most_tokens(slope: float, quadratic: float, allowance: float, limit: int) -> int:
    """The largest count up to `limit` for which slope × count + quadratic × count² is within `allowance`, or 0."""
    if (slope + quadratic * limit) * limit <= allowance:
        return limit
    root = np.sqrt(slope * slope + 4 * quadratic * allowance)
    count = 2 * allowance / (slope + root) if slope > 0 else (root - slope) / (2 * quadratic)
    return int(count) if 0 <= count <= limit else 0  # which is false, too, if there is no root
