"""Read a rank's share of `Shards`, and know each sample by its shard and its offset there."""

import copy
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from evenbatch._support.random import key_of, permutation
from evenbatch._support.types import Ints
from evenbatch.sampler._codec import compressed, compressed_ints, decoding, decompressed, ints_in
from evenbatch.sampler.stream._iterables import is_loader
from evenbatch.sampler.stream._lanes import Lanes, Turn, not_repeatable, signature_of
from evenbatch.sampler.stream._parts import Deal, Part, dealt, offsets_by_shard
from evenbatch.sampler.stream._reader import SourceReader
from evenbatch.sampler.stream._shards import Shards
from evenbatch.sampler.stream._state import positions_in

_SERVED = object()  # stands for a sample that was served before a resume, so that it need not be read again


def shards_in(source: Any) -> Shards | None:
    shards = source.dataset if is_loader(source) else source
    return shards if isinstance(shards, Shards) else None


class ShardReader(SourceReader):
    """`source` is `Shards`, or a `DataLoader` over them, whose workers and `collate_fn` then decode each sample."""

    must_be_divided = False

    def __init__(self, *arguments: Any, name: str, rank: int) -> None:
        super().__init__(*arguments)
        self._loader = self.source if is_loader(self.source) else None
        if self._loader is not None and self._loader.batch_size is not None:
            raise ValueError(f"{self.label} is a DataLoader that makes batches of its own. Pass it batch_size=None.")
        self._shards: Shards = self.source if self._loader is None else self._loader.dataset
        self._workers: int = 0 if self._loader is None else self._loader.num_workers
        self._name, self._rank, self._was_restored = name, rank, False
        self._origins: dict[int, tuple[int, int]] = {}  # the shard and the offset at each position

    def begin(self, epoch: int) -> None:
        shards, options = self._shards, self._options
        order = np.arange(shards.count)
        if options.shuffle and (epoch or not shards._first_epoch_in_order):
            order = permutation(shards.count, key_of(options.seed, epoch, "shards", self._name))
        self._epoch = epoch
        self._follow(dealt(shards.count, order.tolist(), {}, self._rank, options.ranks))

    def shared_facts(self) -> dict[str, Any]:
        facts = {"count": self._shards.count, "seed": self._options.seed, "shuffle": self._options.shuffle}
        if self.check_samples and not (self._was_restored or self._shards._from_datasets):
            return facts | {"first samples": signature_of(self._shards, self._epoch)}
        return facts

    def shared_lengths(self) -> dict[str, int]:
        return {str(shard): part.rest for shard, part in self._deal.parts.items() if part.is_shared and part.ended}

    def smallest(self) -> tuple[float, Any] | None:
        return self._smallest_of([place for place, sample in enumerate(self.samples) if sample is not _SERVED])

    def check_entry(self, entry: Mapping[str, Any]) -> None:
        if "shards" not in entry:
            raise ValueError(f"{self.label} is Shards, and the state is of a plain iterable. Resume with that one.")
        if (count := entry["shards"]["count"]) != self._shards.count:
            raise ValueError(
                f"{self.label} has {self._shards.count:,} shards, and the state is of {count:,}. Pass the same shards, "
                "and add new ones as another source."
            )

    def describe(self, first: int) -> tuple[dict[str, Any], Any]:
        self._origins = {position: self._origins[position] for position in self.positions.tolist()}
        shards, offsets = np.array(list(self._origins.values()), np.int64).reshape(-1, 2).T
        in_memory, deal = offsets_by_shard(shards, offsets), self._deal
        for shard, part in list(deal.parts.items()):
            part.forget_bookmarks_before(in_memory[shard][0] if shard in in_memory else part.first)
            if part.is_finished and not part.is_shared and shard not in in_memory:
                del deal.parts[shard]
        lanes = deal.lanes[self._next_lane :] + deal.lanes[: self._next_lane]
        return entry_of(Deal(deal.count, lanes, deal.parts), shards, offsets, self.sizes)

    def restore(self, entry: Mapping[str, Any], source_state: Any) -> None:
        with decoding():
            deal, shards, offsets = deal_in(entry, source_state)
            sizes = decompressed(entry["shards"]["sizes"], entry["shards"]["dtype"])
        self._follow(deal)
        self._was_restored = True
        positions = positions_in(entry, "held")
        waiting = np.isin(positions, positions_in(entry, "waiting"))
        origins = list(zip(shards.tolist(), offsets.tolist(), strict=True))
        again = self._read_again(shards[waiting], offsets[waiting])
        self._origins = dict(zip(positions.tolist(), origins, strict=True))
        if len(positions):
            samples = [again.get(origin, _SERVED) for origin in origins]
            sizes = self._measured_again(samples, sizes.reshape(len(positions), -1), positions, np.flatnonzero(waiting))
            self._hold(samples, sizes, positions, served=~waiting)
        self.read = self._delivered = entry["read"]
        self.ended = entry["ended"]

    def _follow(self, deal: Deal) -> None:
        deal.spread_over(self._shards.interleave if self._options.shuffle else 1, max(self._workers, 1))
        self._clear()
        self._deal, self._next_lane, self._delays = deal, 0, [0] * len(deal.lanes)
        self._origins, self._delivered = {}, 0

    def _read_again(self, shards: Ints, offsets: Ints) -> dict[tuple[int, int], Any]:
        """Read the waiting samples, and leave every lane where it was saved.

        The lanes are delayed so that all give their last such sample in the same turn. They then simply go on.
        """
        if not len(shards):
            return {}
        self._deal.put_back(shards, offsets)
        counts = {shard: len(waiting) for shard, waiting in offsets_by_shard(shards, offsets).items()}
        in_lanes = [sum(counts.get(shard, 0) for shard in lane) for lane in self._deal.lanes]
        self._delays = [max(in_lanes) - count for count in in_lanes]
        samples = self._read_samples(len(shards))
        self._next_lane = 0
        return dict(zip(self._origins.values(), samples, strict=True))

    def _measured_again(self, samples: list[Any], saved: Any, positions: Ints, places: Ints) -> Any:
        """The saved sizes, with those at `places` as they are now."""
        if not len(places):
            return saved
        now = self._problem([self._size(samples[place]) for place in places], positions[places]).sizes
        if now.shape[1] != saved.shape[1]:
            raise ValueError(f"The sizes of {self.label} have other dimensions than they had. Pass the same size=.")
        if self.check_samples and len(changed := places[(now != saved[places]).any(axis=1)]):
            shard, offset = self._origins[int(positions[changed[0]])]
            raise ValueError(not_repeatable(self.label, shard, f"has another size at {offset:,} than it had"))
        sizes = saved.astype(np.result_type(saved, now))
        sizes[places] = now
        return sizes

    def _open(self) -> Iterator[Any]:
        decode = None if self._loader is None else self._loader.collate_fn
        deal = copy.deepcopy(self._deal)
        lanes = Lanes(self.label, self._shards, self._epoch, deal, self._delays, decode, self.check_samples)
        seed = key_of(self._name, self._rank, self._epoch, self.read)
        return _delivered(weakref.proxy(self), lanes.in_workers(self._loader, seed) if self._workers else iter(lanes))

    def _note(self, turn: Turn) -> None:
        lane = self._deal.lanes[turn.lane]
        shard = lane[0]
        part = self._deal.parts.get(shard) or self._deal.parts.setdefault(shard, Part())
        part.bookmarks += turn.bookmarks
        if turn.offset is not None:
            part.advance(turn.offset)
            self._origins[self._delivered] = shard, turn.offset
            self._delivered += 1
        if turn.length is not None:
            part.rest, part.ended = turn.length, True
            del lane[0]
        self._next_lane = (turn.lane + 1) % len(self._deal.lanes)

    def _name_of(self, position: int) -> str:
        shard, offset = self._origins[int(position)]
        return f"{self.label}, shard {shard}, sample {offset}"


def _delivered(reader: ShardReader, turns: Iterator[Turn | None]) -> Iterator[Any]:
    """The reader is a weak reference, so that its workers stop as soon as the stream is dropped."""
    for turn in turns:
        if turn is not None:
            reader._note(turn)
            if turn.offset is not None:
                yield turn.sample


def entry_of(deal: Deal, shards: Ints, offsets: Ints, sizes: Any) -> tuple[dict[str, Any], Any]:
    """What a state says of a deal and of the samples in memory, and the shards' own states."""
    fields, states = deal.encoded()
    sizes = sizes.astype(sizes.dtype.newbyteorder("<"))
    origins = {"held_shards": compressed_ints(shards), "held_offsets": compressed_ints(offsets)}
    return {"shards": fields | origins | {"sizes": compressed(sizes), "dtype": sizes.dtype.str}}, states


def deal_in(entry: Mapping[str, Any], source_state: Any) -> tuple[Deal, Ints, Ints]:
    """The deal in a source's entry, and the shard and the offset of each sample that was in memory."""
    fields = entry["shards"]
    return Deal.decoded(fields, source_state), ints_in(fields["held_shards"]), ints_in(fields["held_offsets"])
