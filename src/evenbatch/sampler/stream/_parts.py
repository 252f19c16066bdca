"""Which samples of which shards a rank has yet to read, and how those are dealt to the ranks.

A sample's *offset* is its place in its shard. A *part* is the offsets of one shard that are left for one rank. A *lane*
is a queue of shards. A rank takes one sample from each of its lanes in turn.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from typing import Any, NamedTuple, Self

import numpy as np

from evenbatch._support.types import Ints
from evenbatch.sampler._codec import compressed_ints, ints_in

_ENOUGH_A_RANK = 4  # shards. With fewer, whole shards would leave the ranks too uneven, so some are shared


class Bookmark(NamedTuple):
    """A place from which a shard can be read again."""

    offset: int
    signature: dict[str, str]  # of the next few samples
    state: Any  # the shard's own, or None if it must be read from its start


class Stripe(NamedTuple):
    """The offsets whose remainder by `period` is from `low` up to `high`."""

    low: int = 0
    high: int = 1
    period: int = 1

    def holds(self, offsets: Any) -> Any:
        remainders = offsets % self.period
        return (self.low <= remainders) & (remainders < self.high)


@dataclass(eq=False)
class Part:
    """The `listed` offsets, and then those of the stripe from `rest` on."""

    listed: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    rest: int = 0
    ended: bool = False  # `rest` is the shard's length
    stripe: Stripe = field(default_factory=Stripe)
    bookmarks: list[Bookmark] = field(default_factory=list)

    @property
    def first(self) -> int:
        return int(self.listed[0]) if len(self.listed) else self.rest

    @property
    def is_finished(self) -> bool:
        return self.ended and not len(self.listed)

    @property
    def is_shared(self) -> bool:
        return self.stripe.period > 1

    def advance(self, offset: int) -> None:
        """Its first sample, at `offset`, has been read."""
        if len(self.listed):
            self.listed = self.listed[1:]
        else:
            self.rest = offset + 1

    def forget_bookmarks_before(self, offset: int) -> None:
        """But for the latest from which that offset can be read."""
        while len(self.bookmarks) > 1 and self.bookmarks[1].offset <= offset:
            del self.bookmarks[0]


@dataclass(eq=False)
class Deal:
    """One rank's shards. A shard in a lane that has no entry in `parts` is whole and unread."""

    count: int  # of all the shards
    lanes: list[list[int]]
    parts: dict[int, Part]

    def encoded(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """As JSON, and the shards' own states."""
        parts, states = {}, {}
        for shard, part in self.parts.items():
            fields = {"listed": compressed_ints(part.listed), "rest": part.rest, "ended": part.ended}
            parts[str(shard)] = fields | {"stripe": list(part.stripe), "bookmark": None}
            for offset, signature, state in part.bookmarks[:1]:
                parts[str(shard)]["bookmark"], states[str(shard)] = [offset, signature], state
        return {"count": self.count, "lanes": list(map(compressed_ints, self.lanes)), "parts": parts}, states

    @classmethod
    def decoded(cls, fields: Mapping[str, Any], states: Mapping[str, Any]) -> Self:
        parts = {}
        for shard, saved in fields["parts"].items():
            part = parts[int(shard)] = Part(ints_in(saved["listed"]), saved["rest"], saved["ended"])
            part.stripe = Stripe(*saved["stripe"])
            if saved["bookmark"]:
                offset, signature = saved["bookmark"]
                part.bookmarks.append(Bookmark(offset, signature, states[shard]))
        return cls(fields["count"], [ints_in(lane).tolist() for lane in fields["lanes"]], parts)

    def put_back(self, shards: Ints, offsets: Ints) -> None:
        """These samples have been read and not served. Their shards come first in the lanes."""
        heads = {lane[0] for lane in self.lanes if lane}
        for number, (shard, waiting) in enumerate(offsets_by_shard(shards, offsets).items()):
            part = self.parts[shard]
            part.listed = np.concatenate([waiting, part.listed])
            if shard not in heads:
                self.lanes[number % len(self.lanes)].insert(0, shard)

    def spread_over(self, lanes: int, multiple_of: int) -> None:
        """Over at least that many lanes. A shard that is first in its lane stays first in one."""
        if len(self.lanes) < lanes or len(self.lanes) % multiple_of:
            lanes = math.ceil(max(lanes, sum(map(bool, self.lanes))) / multiple_of) * multiple_of
            shards = _in_turn(self.lanes)
            self.lanes = [shards[lane::lanes] for lane in range(lanes)]


def offsets_by_shard(shards: Ints, offsets: Ints) -> dict[int, Ints]:
    order = np.argsort(shards, kind="stable")
    numbers, starts = np.unique(shards[order], return_index=True)
    return dict(zip(numbers.tolist(), np.split(offsets[order], starts[1:]), strict=False))


def dealt(count: int, order: Sequence[int], parts: Mapping[int, Part], rank: int, ranks: int) -> Deal:
    """Deal the shards in `order` like cards. Where they are few, those left over are cut into equal stripes."""
    left_over = len(order) % ranks if count < _ENOUGH_A_RANK * ranks else 0
    whole = len(order) - left_over
    lane = list(order[rank:whole:ranks])
    mine = {shard: parts[shard] for shard in lane if shard in parts}
    # Each shard that is left over has `period` remainders. Of all those, laid end to end, each rank takes `width`.
    divisor = math.gcd(left_over, ranks)
    period, width = ranks // divisor, left_over // divisor
    for number, shard in enumerate(order[whole:]):
        low = rank * width - number * period
        stripe = Stripe(max(low, 0), min(low + width, period), period)
        if stripe.low < stripe.high:
            part = parts.get(shard, Part())
            part = replace(part, listed=part.listed[stripe.holds(part.listed)], stripe=stripe)
            if not part.is_finished:
                lane.append(shard)
                mine[shard] = part
    return Deal(count, [lane], mine)


def redealt(deals: Sequence[Deal], lengths: Mapping[int, int], rank: int, ranks: int) -> Deal:
    """From the deals of all the old ranks. `lengths` are those of shared shards, from ranks that have finished."""
    by_shard: dict[int, list[Part]] = {shard: [Part(rest=length, ended=True)] for shard, length in lengths.items()}
    for deal in deals:
        for shard, part in deal.parts.items():
            by_shard.setdefault(shard, []).append(part)
    joined = {shard: _joined(parts) for shard, parts in sorted(by_shard.items())}
    begun = sorted((shard for shard in joined if not joined[shard].is_finished), key=lambda shard: joined[shard].ended)
    unread = [shard for shard in _in_turn(lane for deal in deals for lane in deal.lanes) if shard not in joined]
    return dealt(deals[0].count, begun + unread, joined, rank, ranks)


def _joined(parts: Sequence[Part]) -> Part:
    """All that the ranks have left of one shard."""
    rest = max(part.rest for part in parts)
    listed = [part.listed for part in parts]
    for part in parts:
        behind = np.arange(part.rest, rest)
        listed.append(behind[part.stripe.holds(behind)])
    unfinished = [part.bookmarks for part in parts if not part.is_finished]
    earliest = min(unfinished, key=lambda bookmarks: bookmarks[0].offset if bookmarks else -1, default=[])
    return Part(np.sort(np.concatenate(listed)), rest, any(part.ended for part in parts), Stripe(), earliest[:1])


def _in_turn(lanes: Iterable[list[int]]) -> list[int]:
    return [shard for shard in chain.from_iterable(zip_longest(*lanes)) if shard is not None]
