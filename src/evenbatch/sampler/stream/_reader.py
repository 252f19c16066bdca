"""Read an iterable ahead, and measure and check its samples."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.errors import SampleError
from evenbatch._support.types import Flags, Floats, Ints
from evenbatch.planning._internal import Options, Problem, problem_of
from evenbatch.sampler._measure import length_of
from evenbatch.sampler._oversize import OVERSIZE_REMEDY, over_budget
from evenbatch.sampler.stream._fingerprint import fingerprint
from evenbatch.sampler.stream._iterables import in_own_memory

_log = logging.getLogger("evenbatch")
MOST_HELD = 1 << 20  # samples in a window, however small they are
MOST_WINDOW = 1 << 16  # batches
_BLOCK = 1024


def check_iterable(label: str, source: Any) -> None:
    indexed = hasattr(source, "__getitem__") and not isinstance(source, str | bytes | Mapping)
    if isinstance(source, str | bytes | Mapping) or not (isinstance(source, Iterable) or indexed):
        raise TypeError(f"{label} is a {type(source).__name__}. Pass an iterable of samples.")


def check_arguments(options: Options, **functions: Any) -> None:
    """Check now what would otherwise fail at the first sample. The budget says how many dimensions a size has."""
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} is {function!r}. Pass a function.")
    given = (options.batch_budget, options.layout, options.cost, options.multiple_of)
    problem_of(np.zeros((0, max(np.size(np.array(option, object)) for option in given))), options)


class _Block(NamedTuple):
    """Samples that were read together, and have been checked."""

    samples: list[Any]
    sizes: NDArray[Any]
    positions: Ints
    loads: Floats


class Reader:
    """It holds the samples that have been read and not yet released.

    A sample's *load* is the share of a batch that it takes at the least. `window` is the load that is wanted at a time.
    """

    def __init__(self, label: str, source: Any, size: Callable[[Any], Any], options: Options, window: int) -> None:
        self.label, self.source, self._size, self._options, self._window = label, source, size, options, window
        if size is len:
            self._size = length_of
        self._lenient = replace(options, oversize="alone")
        self._dimensions = 0  # of a size, once one has been seen
        self.released = 0  # samples, the last time
        self.fingerprints: list[bytes | None] = []  # of the first samples that were read
        self._least_fingerprints = self._most_fingerprints = 0
        self._clear()

    def take_fingerprints(self, least: int, most: int) -> None:
        """Of up to `most` of the first samples. The first read takes at least `least`."""
        self._least_fingerprints, self._most_fingerprints = least, max(least, most)

    def _clear(self) -> None:
        self._iterator: Iterator[Any] | None = None
        self.read, self.ended, self._dropped = 0, False, 0
        self.samples: list[Any] = []
        self.positions: Ints = np.empty(0, np.int64)
        self.sizes: NDArray[Any] = np.empty((0, 1))
        self.loads: Floats = np.empty(0)

    def fill(self, load: float) -> None:
        """Read until more than this is held, in blocks too small to overshoot by more than a window."""
        blocks, count, total = [], len(self.samples), float(self.loads.sum())
        while not self.ended and total <= load:
            needed = (load - total) / total * count if count else 0
            blocks.append(self._next(int(min(needed + 1, self._window, _BLOCK))))
            count, total = count + len(blocks[-1].samples), total + float(blocks[-1].loads.sum())
        self._append(blocks)

    def read_more(self, count: int) -> None:
        """Read up to `count` samples, and go on until one is kept or the source ends."""
        before = len(self.samples)
        while not self.ended and len(self.samples) == before:
            self._append([self._next(min(count, self._window, _BLOCK))])

    def keep(self, kept: Flags) -> None:
        self.samples = list(compress(self.samples, kept.tolist()))
        self.positions, self.sizes, self.loads = self.positions[kept], self.sizes[kept], self.loads[kept]

    def release(self, count: int) -> None:
        del self.samples[:count]
        self.released = count
        self.positions, self.sizes, self.loads = self.positions[count:], self.sizes[count:], self.loads[count:]

    def has_more_than(self, count: int) -> bool:
        return not self.ended or len(self.samples) > count

    def smallest(self) -> tuple[float, Any] | None:
        """The least load in memory, and its sample."""
        return self._smallest_of(range(len(self.samples)))

    def _smallest_of(self, places: Sequence[int]) -> tuple[float, Any] | None:
        """A model takes no empty row, so an empty sample counts as the largest."""
        if not places:
            return None
        loads = np.where(self.sizes[places].any(axis=1), self.loads[places], np.inf)
        return float(loads.min()), self.samples[places[int(loads.argmin())]]

    def _name_of(self, position: int) -> str:
        return f"{self.label}[{position}]"

    def _open(self) -> Iterator[Any]:
        return in_own_memory(self.source)

    def _samples(self) -> Iterator[Any]:
        if self._iterator is None:
            self._iterator = self._open()
        return self._iterator

    def _read_samples(self, count: int) -> list[Any]:
        samples: list[Any] = []
        iterator = self._samples()
        try:
            samples.extend(islice(iterator, count))
        except Exception as error:
            error.add_note(f"This came from reading {self.label}[{self.read + len(samples)}].")
            raise
        return samples

    def _next(self, count: int) -> _Block:
        count = max(count, self._least_fingerprints - len(self.fingerprints))
        samples = self._read_samples(count)
        sizes: list[Any] = []
        try:
            for sample in samples:
                sizes.append(self._size(sample))
        except Exception as error:
            error.add_note(f"This came from taking the size of {self._name_of(self.read + len(sizes))}.")
            raise
        self.read, self.ended = self.read + len(samples), len(samples) < count
        self.fingerprints += map(fingerprint, samples[: self._most_fingerprints - len(self.fingerprints)])
        return self._checked(samples, sizes, np.arange(self.read - len(samples), self.read))

    def _hold(self, samples: list[Any], sizes: Any, positions: Ints, served: Flags) -> None:
        """Samples that were `served` before a resume need not fit the budget."""
        self._append([self._checked(samples, sizes, positions, served)])

    def _append(self, blocks: list[_Block]) -> None:
        if not (blocks := [block for block in blocks if block.samples]):
            return
        self.sizes = np.concatenate([self.sizes] * bool(self.samples) + [block.sizes for block in blocks])
        self.positions = np.concatenate([self.positions, *(block.positions for block in blocks)])
        self.loads = np.concatenate([self.loads, *(block.loads for block in blocks)])
        for block in blocks:
            self.samples += block.samples

    def _checked(self, samples: list[Any], sizes: list[Any], positions: Ints, served: Flags | None = None) -> _Block:
        if not samples:
            return _Block([], np.empty(0), positions, np.empty(0))
        problem = self._problem(sizes, positions)
        table, rooms = problem.sizes, np.array([max(dimension.room, 1e-200) for dimension in problem.dimensions])
        over = problem.over if served is None or problem.over is None else problem.over & ~served
        if over is not None and over.any() and self._options.oversize != "alone":
            first = int(over.argmax())
            fault = f"{self._name_of(positions[first])}: {over_budget(problem, first)}"
            if self._options.oversize == "error":
                raise ValueError(f"{fault} {OVERSIZE_REMEDY}")
            before, self._dropped = self._dropped, self._dropped + int(over.sum())
            if before.bit_length() < self._dropped.bit_length():  # each time that the count doubles
                _log.warning("Dropped %s That makes %d so far.", fault, self._dropped)
            fits = ~over
            samples, table, positions = list(compress(samples, fits.tolist())), table[fits], positions[fits]
        least = max(1 / (self._options.max_samples or math.inf), self._window / MOST_HELD)
        self._dimensions = table.shape[1]
        return _Block(samples, table, positions, np.clip((table / rooms).max(axis=1), least, 1))

    def _problem(self, sizes: list[Any], positions: Ints) -> Problem:
        try:
            problem = problem_of(sizes, self._lenient)
            if self._dimensions in (0, problem.sizes.shape[1]):
                return problem
        except (TypeError, ValueError):
            pass
        shape = self._dimensions or np.size(np.array(sizes[0], object))
        for position, size in zip(positions.tolist(), sizes, strict=True):  # find the first that is at fault
            try:
                dimensions = problem_of([size], self._lenient).sizes.shape[1]
            except (TypeError, ValueError) as error:
                said = error.problem if isinstance(error, SampleError) else str(error).replace("sizes[0]", "the size")
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"{self._name_of(position)}: {said}") from None
            if dimensions != shape or np.shape(size) != np.shape(sizes[0]):
                raise ValueError(f"{self._name_of(position)}: the size is {size!r}. Give every size the same shape.")
        return problem_of(sizes, self._lenient)


class SourceReader(Reader, ABC):
    """The reader of one source of a stream, which can come back to what it held."""

    must_be_divided = True  # among the ranks and the workers, by the user
    check_samples = True  # whether to compare what is read again with what was read before

    @abstractmethod
    def begin(self, epoch: int) -> None:
        """Forget all that was read, and go to the epoch's start."""

    def tell_epoch(self, epoch: int) -> None:
        """Pass the user's `set_epoch` on to the source."""

    def shared_facts(self) -> dict[str, Any]:
        """What must be the same on every rank, if the stream itself divides this source among them."""
        return {}

    def shared_lengths(self) -> dict[str, int]:
        """The length of each shard that this rank shares with others, and has read to its end."""
        return {}

    def begin_window(self) -> None:
        """Called before each window's samples are read."""

    @abstractmethod
    def describe(self, first: int) -> tuple[dict[str, Any], Any]:
        """What `restore` needs to read the samples from position `first` on: JSON, and the source's own state."""

    @abstractmethod
    def check_entry(self, entry: Mapping[str, Any]) -> None:
        """Refuse a state's entry that was saved for another kind of source."""

    @abstractmethod
    def restore(self, entry: Mapping[str, Any], source_state: Any) -> None:
        """After `begin`, hold what a state's entry says was held, and go on from where it had read to."""
