"""Read any iterable so that a resume can read the same samples again: from its own state, or else from its start."""

import copy
import hashlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from evenbatch._support.types import Ints
from evenbatch.sampler.stream._fingerprint import field_hashes, share_a_field
from evenbatch.sampler.stream._iterables import resumes_exactly, tell_epoch
from evenbatch.sampler.stream._reader import SourceReader
from evenbatch.sampler.stream._state import positions_in

_HASHED = 8  # of the samples in memory, where their sizes cannot tell them apart


class _Snapshot(NamedTuple):
    """The source's own state after `position` samples. None stands for its start."""

    position: int
    state: Any


_START = _Snapshot(0, None)


class IterableReader(SourceReader):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._resumable = resumes_exactly(self.source)
        self._initial: _Snapshot | None = None  # from before we first read it
        self._snapshots: list[_Snapshot] = []
        self._opened = self._moved = False

    def begin(self, epoch: int) -> None:
        self._rewind()

    def tell_epoch(self, epoch: int) -> None:
        tell_epoch(self.source, epoch)

    def begin_window(self) -> None:
        """Take the source's state, if it has one. That of a source that has ended may mean its next epoch."""
        is_open = self._iterator is not None and not self.ended
        if self._resumable and is_open and self.read > self._snapshot_before(self.read).position:
            self._snapshots.append(_Snapshot(self.read, copy.deepcopy(self.source.state_dict())))

    def describe(self, first: int) -> tuple[dict[str, Any], Any]:
        oldest = self._snapshot_before(first)
        self._snapshots = [snapshot for snapshot in self._snapshots if snapshot.position >= oldest.position]
        return {"saved_at": oldest.position, "sizes": _hash(self.sizes), "contents": self._contents()}, oldest.state

    def check_entry(self, entry: Mapping[str, Any]) -> None:
        if "shards" in entry:
            raise ValueError(f"{self.label} is a plain iterable, and the state is of Shards. Resume with those.")

    def restore(self, entry: Mapping[str, Any], source_state: Any) -> None:
        positions = positions_in(entry, "held")

        def are_saved(samples: list[Any], sizes: list[Any]) -> bool:
            if self.read != entry["read"] or _hash(sizes) != entry["sizes"]:
                return False
            contents = entry.get("contents") if self.check_samples else None
            return not contents or share_a_field(contents, field_hashes(_spread(samples)))

        if entry["ended"] and not len(positions):
            self.read = entry["read"]
        elif entry["read"]:
            samples, sizes = self._read_again(_Snapshot(entry["saved_at"], source_state), positions, entry["read"])
            if self._resumable and entry["saved_at"] and not are_saved(samples, sizes):
                self._rewind()
                self._resumable = False  # its own state has led to other samples
                samples, sizes = self._read_again(_START, positions, entry["read"])
            if not are_saved(samples, sizes):
                raise ValueError(
                    f"{self.label} is not repeatable: from position {entry['first']:,} on, its samples are not those "
                    "that were saved. Give it the same files, seed, epoch and workers. If it changes its samples at "
                    "random and keeps their order and sizes, pass check_samples=False."
                )
            self._hold(samples, sizes, positions, served=~np.isin(positions, positions_in(entry, "waiting")))
        self.ended = entry["ended"]

    def _rewind(self) -> None:
        """A source with a state may go on from where it was left. `datasets` starts from any that it was ever given."""
        left_inside = self._iterator is not None and not self.ended
        if self._initial and (self._moved or left_inside):
            self.source.load_state_dict(self._initial.state)
        self._moved, self._snapshots = False, []
        self._clear()

    def _snapshot_before(self, position: int) -> _Snapshot:
        """The latest from which the sample at `position` can be read."""
        return next((snapshot for snapshot in reversed(self._snapshots) if snapshot.position <= position), _START)

    def _read_again(self, snapshot: _Snapshot, positions: Ints, read: int) -> tuple[list[Any], list[Any]]:
        """Go to `read`, and return the samples at `positions` with their sizes. Fewer, if the source ends first."""
        if snapshot.state is None or not self._resumable:
            samples = self._skip_to(read, positions)
        else:
            self._initial = self._initial or _Snapshot(0, copy.deepcopy(self.source.state_dict()))
            self._moved = self._opened = True
            try:
                self.source.load_state_dict(copy.deepcopy(snapshot.state))
                self._iterator, self.read, self._snapshots = super()._open(), snapshot.position, [snapshot]
                samples = self._skip_to(read, positions)
            except (AssertionError, AttributeError, LookupError, TypeError) as error:
                raise ValueError(
                    f"{self.label} cannot go on from its entry in source_states ({error!r}), which is damaged or is "
                    "another source's. Pass what state_dict() returned, unchanged, and the source that it had."
                ) from error
        return samples, list(map(self._size, samples))

    def _skip_to(self, read: int, positions: Ints) -> list[Any]:
        wanted, samples = set(positions.tolist()), []
        for sample in islice(self._samples(), read - self.read):
            if self.read in wanted:
                samples.append(sample)
            self.read += 1
        return samples

    def _open(self) -> Iterator[Any]:
        if self._resumable and not self._initial:  # in a later epoch, its state would be the end of the last
            self._initial = _Snapshot(0, copy.deepcopy(self.source.state_dict()))
            self._snapshots = [copy.deepcopy(self._initial)]
        elif self._opened and isinstance(self.source, Iterator) and not self._initial:
            raise ValueError(f"{self.label} is an iterator, and has been read. Build the stream on a new one.")
        self._opened = True
        return super()._open()

    def _read_samples(self, count: int) -> list[Any]:
        samples = super()._read_samples(count)
        if self._dimensions and not (self.read or samples):
            raise ValueError(f"{self.label} has been read, and does not start again. Build the stream on a new one.")
        return samples

    def _contents(self) -> dict[str, str]:
        """Hashes of some samples in memory, if most have one size, as in a corpus that was packed beforehand."""
        sizes = self.sizes
        if len(sizes) < 2 or (sizes == np.median(sizes, axis=0)).all(axis=1).mean() < 0.75:
            return {}
        return field_hashes(_spread(self.samples))


def _spread(samples: list[Any]) -> list[Any]:
    return [samples[place] for place in np.linspace(0, len(samples) - 1, min(len(samples), _HASHED), dtype=int)]


def _hash(sizes: ArrayLike) -> str:
    return hashlib.sha256((np.asarray(sizes, "<f8") + 0).tobytes()).hexdigest()[:16]
