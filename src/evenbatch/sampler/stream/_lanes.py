"""Read a rank's lanes of shards, in this process or in a `DataLoader`'s workers. The order is the same either way."""

import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, repeat, zip_longest
from typing import Any, NamedTuple

from evenbatch._support.private_dataloader import hidden_worker
from evenbatch.sampler.stream._fingerprint import field_hashes, share_a_field
from evenbatch.sampler.stream._iterables import in_own_memory, resumes_exactly, tell_epoch, worker_options
from evenbatch.sampler.stream._parts import Bookmark, Deal, Part
from evenbatch.sampler.stream._shards import Shards

_BETWEEN_BOOKMARKS = 1024  # samples
_IN_SIGNATURE = 4  # samples


class Turn(NamedTuple):
    """What one lane gives. It is from the lane's first shard."""

    lane: int
    offset: int | None  # None if the part had no sample left
    sample: Any
    bookmarks: list[Bookmark]  # that were made since the part's last turn
    length: int | None  # the shard's, at the part's last turn


@dataclass(frozen=True)
class Lanes:
    """Yields a `Turn` of each lane in turn, or None for a lane that is delayed or has ended."""

    label: str
    shards: Shards
    epoch: int
    deal: Deal
    delays: list[int]  # the turns that each lane lets pass before its first
    decode: Callable[[Any], Any] | None
    check_samples: bool

    def __iter__(self) -> Iterator[Turn | None]:
        with hidden_worker() as (worker, workers):  # a shard that divided itself among the workers would lose samples
            lanes = range(worker, len(self.deal.lanes), workers)
            yield from chain.from_iterable(zip_longest(*map(self._lane, lanes)))

    def in_workers(self, loader: Any, seed: int) -> Iterator[Turn | None]:
        """In workers like those of a user's loader. Their number must divide the lanes'."""
        torch = sys.modules["torch"]
        torch.utils.data.IterableDataset.register(Lanes)
        options = worker_options(loader) | {"pin_memory": False, "persistent_workers": False}
        options["worker_init_fn"] = partial(_start_worker, loader.worker_init_fn)
        if options["generator"] is None:  # a draw from the global one would shift a resumed run's dropout
            options["generator"] = torch.Generator().manual_seed(seed ^ torch.initial_seed())
        return in_own_memory(torch.utils.data.DataLoader(self, batch_size=None, collate_fn=unchanged, **options))

    def _lane(self, lane: int) -> Iterator[Turn | None]:
        yield from repeat(None, self.delays[lane])
        for shard in self.deal.lanes[lane]:
            try:
                yield from self._turns(lane, shard, self.deal.parts.get(shard) or Part())
            except Exception as error:
                error.add_note(f"This came from shard {shard} of {self.label}.")
                raise

    def _turns(self, lane: int, shard: int, part: Part) -> Iterator[Turn]:
        """A sample is handed on only once the next is found, so a finished shard is known and is not opened again."""
        listed, bookmarks = set(part.listed.tolist()), list[Bookmark]()
        turn, length = None, 0
        for offset, sample in self._numbered(shard, part, bookmarks):
            length = offset + 1
            if offset in listed or (offset >= part.rest and part.stripe.holds(offset)):
                if turn:
                    yield turn
                turn = Turn(lane, offset, self.decode(sample) if self.decode else sample, bookmarks.copy(), None)
                bookmarks.clear()
                listed.discard(offset)
            if part.ended and not listed:
                length = part.rest
                break
        if length < part.rest:
            raise self._not_repeatable(shard, f"has {length:,} samples, and had more")
        yield (turn or Turn(lane, None, None, [], None))._replace(length=length)

    def _numbered(self, shard: int, part: Part, bookmarks: list[Bookmark]) -> Iterator[tuple[int, Any]]:
        """The shard's samples and their offsets, from the part's bookmark on. It appends new ones to the list."""
        saved = part.bookmarks[0] if part.bookmarks else None
        source, samples, head = self._opened_at(shard, saved)
        offset, has_state = saved.offset if saved else 0, resumes_exactly(source)
        if not saved:
            bookmarks.append(Bookmark(0, field_hashes(head), None))
        while head:
            yield from enumerate(chain(head, islice(samples, _BETWEEN_BOOKMARKS - len(head))), offset)
            offset += _BETWEEN_BOOKMARKS
            state = copy.deepcopy(source.state_dict()) if has_state else None
            if head := list(islice(samples, _IN_SIGNATURE)):
                bookmarks.append(Bookmark(offset, field_hashes(head), state))

    def _opened_at(self, shard: int, bookmark: Bookmark | None) -> tuple[Any, Iterator[Any], list[Any]]:
        """The shard, its iterator, and the first samples at the bookmark, which the iterator has passed."""
        offset, signature, state = bookmark or Bookmark(0, {}, None)
        source = opened(self.shards, shard, self.epoch)
        by_state = state is not None and resumes_exactly(source)
        if by_state:
            source.load_state_dict(copy.deepcopy(state))
        samples = (sample for sample in source)  # once it has ended, a generator stays ended
        head = list(islice(samples, 0 if by_state else offset, (0 if by_state else offset) + _IN_SIGNATURE))
        if not signature or not (self.check_samples or by_state) or self._agree(signature, field_hashes(head)):
            return source, samples, head
        if by_state:  # its own state has led to other samples
            return self._opened_at(shard, Bookmark(offset, signature, None))
        raise self._not_repeatable(shard, f"has other samples at {offset:,} than it had")

    def _agree(self, saved: dict[str, str], now: dict[str, str]) -> bool:
        return share_a_field(saved, now) if self.shards._from_datasets else saved == now

    def _not_repeatable(self, shard: int, what: str) -> ValueError:
        return ValueError(not_repeatable(self.label, shard, what))


def _start_worker(users_function: Callable[[int], None] | None, worker: int) -> None:
    """An older fsspec hangs after a fork. `datasets` resets it in each worker, but ours are hidden from it."""
    if fsspec := sys.modules.get("fsspec.asyn"):
        fsspec.reset_lock()
    if users_function:
        users_function(worker)


def not_repeatable(label: str, shard: int, what: str) -> str:
    return (
        f"{label} is not repeatable: shard {shard} {what}. Give it the same files in the same order, and any shuffle a "
        "seed. If it changes its samples at random and keeps their order, pass check_samples=False."
    )


def opened(shards: Shards, shard: int, epoch: int) -> Any:
    source = shards.read(shard)
    if isinstance(source, str | bytes | dict) or not (hasattr(source, "__iter__") or hasattr(source, "__getitem__")):
        raise TypeError(f"read({shard}) returned a {type(source).__name__}. Return an iterable of the shard's samples.")
    tell_epoch(source, epoch)
    return source


def signature_of(shards: Shards, epoch: int) -> dict[str, str]:
    """Of the first samples of the first and the last shard."""
    numbers = sorted({0, shards.count - 1})
    heads = [list(islice(opened(shards, shard, epoch), _IN_SIGNATURE)) for shard in numbers]
    return field_hashes(list(chain.from_iterable(heads)))


def unchanged(sample: Any) -> Any:
    return sample
