"""Read an iterable ahead, measure and check its samples, and remember how to read the same ones again."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.errors import SampleError
from evenbatch._support.types import Flags, Floats, Ints
from evenbatch.planning._internal import Options, Problem, problem_of
from evenbatch.sampler._fingerprint import fingerprint
from evenbatch.sampler._iterables import resumes_exactly
from evenbatch.sampler._measure import length_of
from evenbatch.sampler._sources import OVERSIZE_REMEDY, over_budget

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
    given = (options.budget, options.layout, options.cost, options.multiple_of)
    problem_of(np.zeros((0, max(np.size(np.array(one, object)) for one in given))), options)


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
        self._iterator: Iterator[Any] | None = None
        self._opened = self._had_samples = False
        self._initial: list[Any] = []  # the source's state before we first read it
        self._moved = self.ended = False
        self._dimensions = 0  # of a size, once one has been seen
        self.resumable = resumes_exactly(source)
        self.released = 0  # samples, the last time
        self.fingerprints: list[bytes | None] = []  # of the first samples that were read
        self._least_fingerprints = self._most_fingerprints = 0
        self.rewind()

    def take_fingerprints(self, least: int, most: int) -> None:
        """Of up to `most` of the first samples. The first read takes at least `least`."""
        self._least_fingerprints, self._most_fingerprints = least, max(least, most)

    def rewind(self) -> None:
        """A source with a state may go on from where it was left. `datasets` starts from any that it was ever given."""
        if self._initial and (self._moved or (self._iterator is not None and not self.ended)):
            self.source.load_state_dict(self._initial[0])
        self._moved = False
        self._iterator, self.read, self.ended, self._dropped = None, 0, False, 0
        self._saved: list[tuple[int, Any]] = []  # the source's states, each with the samples read until then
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

    def save(self) -> None:
        """Take the source's state, if it has one. That of a source that has ended may mean its next epoch."""
        if self.resumable and self._iterator is not None and not self.ended and self.read > self.saved(self.read)[0]:
            self._saved.append((self.read, copy.deepcopy(self.source.state_dict())))

    def saved(self, first: int) -> tuple[int, Any]:
        """The latest state from which the sample at `first` can be read."""
        return next((one for one in reversed(self._saved) if one[0] <= first), (0, None))

    def forget_before(self, first: int) -> None:
        oldest = self.saved(first)[0]
        self._saved = [one for one in self._saved if one[0] >= oldest]

    def read_again(self, saved: tuple[int, Any], positions: Ints, read: int) -> tuple[list[Any], list[Any]]:
        """Go to `read`, and return the samples at `positions` with their sizes. Fewer, if the source ends first."""
        if saved[1] is None or not self.resumable:
            samples = self._skip_to(read, positions)
        else:
            self._initial, self._moved = self._initial or [copy.deepcopy(self.source.state_dict())], True
            try:
                self.source.load_state_dict(copy.deepcopy(saved[1]))
                self._iterator, self._opened, self.read, self._saved = iter(self.source), True, saved[0], [saved]
                samples = self._skip_to(read, positions)
            except (AssertionError, AttributeError, LookupError, TypeError) as error:
                raise ValueError(
                    f"{self.label} cannot go on from its entry in source_states ({error!r}), which is damaged or is "
                    "another source's. Pass what state_dict() returned, unchanged, and the source that it had."
                ) from error
        return samples, list(map(self._size, samples))

    def distrust_state(self) -> None:
        """Go back to the start, and never again resume from the source's own state."""
        self.rewind()
        self.resumable = False

    def _skip_to(self, read: int, positions: Ints) -> list[Any]:
        wanted, samples = set(positions.tolist()), []
        for sample in islice(self._open(), read - self.read):
            if self.read in wanted:
                samples.append(sample)
            self.read += 1
        return samples

    def _open(self) -> Iterator[Any]:
        if self._iterator is None:
            if self.resumable and not self._initial:  # in a later epoch, its state would be the end of the last
                self._initial = [copy.deepcopy(self.source.state_dict())]
                self._saved = [(0, copy.deepcopy(self._initial[0]))]
            elif self._opened and isinstance(self.source, Iterator) and not self._initial:
                raise ValueError(f"{self.label} is an iterator, and has been read. Build the stream on a new one.")
            self._iterator, self._opened = iter(self.source), True
        return self._iterator

    def _next(self, count: int) -> _Block:
        count = max(count, self._least_fingerprints - len(self.fingerprints))
        samples: list[Any] = []
        sizes: list[Any] = []
        iterator = self._open()
        try:
            samples.extend(islice(iterator, count))
        except Exception as error:
            error.add_note(f"This came from reading {self.label}[{self.read + len(samples)}].")
            raise
        try:
            for sample in samples:
                sizes.append(self._size(sample))
        except Exception as error:
            error.add_note(f"This came from taking the size of {self.label}[{self.read + len(sizes)}].")
            raise
        if self._had_samples and not (self.read or samples):
            raise ValueError(f"{self.label} has been read, and does not start again. Build the stream on a new one.")
        self.read, self.ended = self.read + len(samples), len(samples) < count
        self._had_samples |= bool(samples)
        self.fingerprints += map(fingerprint, samples[: self._most_fingerprints - len(self.fingerprints)])
        return self._checked(samples, sizes, np.arange(self.read - len(samples), self.read))

    def hold(self, samples: list[Any], sizes: list[Any], positions: Ints, served: Flags) -> None:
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
        table, rooms = problem.sizes, np.array([max(one.room, 1e-200) for one in problem.dimensions])
        over = problem.over if served is None or problem.over is None else problem.over & ~served
        if over is not None and over.any() and self._options.oversize != "alone":
            first = int(over.argmax())
            fault = f"{self.label}[{positions[first]}]: {over_budget(problem, first)}"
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
                raise kind(f"{self.label}[{position}]: {said}") from None
            if dimensions != shape or np.shape(size) != np.shape(sizes[0]):
                raise ValueError(f"{self.label}[{position}]: the size is {size!r}. Give every size the same shape.")
        return problem_of(sizes, self._lenient)
