"""Serve even batches from iterables whose sizes are not known beforehand.

The ranks meet once a window, on the caller's thread, to learn who has failed or run dry.
"""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

from evenbatch._support.checks import one_of, whole
from evenbatch._support.random import key_of
from evenbatch._support.types import Budget, Layout, Oversize
from evenbatch.planning import Cost
from evenbatch.planning._internal import Options, plan_one_rank
from evenbatch.sampler._ranks import find_place
from evenbatch.sampler._reader import MOST_WINDOW, Reader, check_arguments, check_iterable
from evenbatch.sampler._sealed import check_seal, sealed
from evenbatch.sampler._steps import Step
from evenbatch.sampler._stream_state import FORMAT, Record, record_of, restore
from evenbatch.sampler._stream_window import Cut, Pace, cut_of, is_last, next_cut
from evenbatch.sampler._weights import Weights, check_names, stages_of

_log = logging.getLogger("evenbatch")


class _Report(NamedTuple):
    """What a rank tells the others of its next window."""

    failure: str | None = None
    place: Any = None  # where it is in the stream, which must be the same on all
    batches: int = 0  # that it needs
    samples: int = 0
    last: bool = False
    has_filler: bool = False
    follows: bool = False  # it has made the saved window again


@dataclass(eq=False)
class _Window:
    cut: Cut
    record: Record
    batches: list[list[Any]]
    step: int  # the stream's, at its start
    last: bool
    short: bool  # some rank has an empty slot
    served: int = 0  # batches


class Stream:
    """Yield this rank's batches of any iterable, or of several that are drawn by weight.

    >>> stream = Stream(["to", "be", "or", "not"], budget=6)
    >>> sorted(word for batch in stream for word in batch)
    ['be', 'not', 'or', 'to']

    Like a file, it goes on from where the last loop over it stopped. After its end, a new loop begins the next epoch.
    It takes the options of `evenbatch.BatchSampler`, and these:

    Args:
        samples: This rank's own share of the samples, or a dict of such iterables.
        size: Gives a sample's size.
        collate: Turns a list of samples into a batch.
        weights: For a dict, as in `evenbatch.MixtureSampler`. By default they are equal. A source that ends drops out.
        by: Whether weights are shares of the summed "size", in the first dimension, or of the "samples".
        window: The batches' worth of samples that are read ahead, and planned together.
    """

    def __init__(
        self,
        samples: Iterable[Any] | Mapping[str, Iterable[Any]],
        budget: Budget = None,
        *,
        size: Callable[[Any], Any] = len,
        collate: Callable[[list[Any]], Any] = list,
        weights: Weights = None,
        by: Literal["size", "samples"] = "size",
        window: int = 256,
        layout: Layout | Sequence[Layout] = "padded",
        rank: int | None = None,
        ranks: int | None = None,
        group: Any = None,
        accumulate: int = 1,
        seed: int = 0,
        epoch: int = 0,
        cost: Cost | Sequence[Cost] | None = None,
        max_samples: int | None = None,
        shuffle: bool = True,
        fair: bool | None = None,
        jitter: float = 0.02,
        multiple_of: int | Sequence[int] = 1,
        oversize: Oversize = "error",
        empty: Literal["error", "filler"] = "error",
    ) -> None:
        self._fills = one_of("empty", empty, ("error", "filler")) == "filler"
        self._by, self._collate = one_of("by", by, ("size", "samples")), collate
        self._place = find_place(rank, ranks, group)
        self._options = options = Options.among(locals(), ranks=self._place.ranks)
        check_arguments(options, size=size, collate=collate)
        self._steps = max(whole("window", window, least=1, most=MOST_WINDOW) // options.accumulate, 1)
        if not isinstance(samples, Mapping) and weights is not None:
            raise ValueError("weights was given for a single iterable. Pass samples as a dict of iterables.")
        sources = samples if isinstance(samples, Mapping) else {"": samples}
        check_names("samples", sources)
        self._readers: dict[str, Reader] = {}
        for name, source in sources.items():
            check_iterable(label := f"samples[{name!r}]" if sources is samples else "samples", source)
            self._readers[name] = Reader(label, source, size, options, self._steps * options.accumulate)
        self._stages = stages_of(dict.fromkeys(sources, 1) if weights is None else weights, list(sources))
        self._filler: list[Any] = []
        self._window: _Window | None = None
        self._loaded: dict[str, Any] | None = None  # a state from which the sources have yet to be read
        self._sets_epochs, self._real, self._loaded_epoch = False, True, 0
        self._begin(whole("epoch", epoch, least=0), 0)

    @property
    def rank(self) -> int:
        return self._place.rank

    @property
    def ranks(self) -> int:
        return self._place.ranks

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def real(self) -> bool:
        """False if the last batch was a filler, whose loss must be multiplied by zero."""
        return self._real

    def __iter__(self) -> Iterator[Any]:
        for window in self._windows(self._fills):
            while window is self._window and window.served < len(window.batches):
                samples = window.batches[window.served]
                batch = self._collate(list(samples or self._filler))
                window.served, self._real = window.served + 1, bool(samples)
                yield batch

    def steps(self) -> Iterator[Step[Any]]:
        """Yield this rank's part of each step. Every rank must call it, and all get as many.

        A step counts as served once it is handed out, so take `state_dict()` after its update.
        """
        accumulate = self._options.accumulate
        for window in self._windows(fills=True):
            while window is self._window and window.served < len(window.batches):
                if window.served % accumulate:
                    raise RuntimeError("A loop over the batches stopped inside a step. Finish it before steps().")
                taken = window.batches[window.served : window.served + accumulate]
                step = Step([self._collate(list(one or self._filler)) for one in taken], [bool(one) for one in taken])
                window.served, self._real = window.served + accumulate, step.real[-1]
                yield step

    def set_epoch(self, epoch: int) -> None:
        """Begin another epoch, and tell the sources that have a `set_epoch`. The current one keeps its position."""
        if whole("epoch", epoch, least=0) < self._loaded_epoch:
            raise ValueError(
                f"epoch is {epoch}, but the loaded state is from epoch {self._loaded_epoch}, so samples would be "
                "served again. Loop over range(stream.epoch, epochs)."
            )
        self._sets_epochs = True
        if epoch != self._epoch:
            self._begin(int(epoch), self._step)
        elif not (self._window or self._loaded):
            self._tell_epoch()

    def state_dict(self) -> dict[str, Any]:
        """This rank's position after the whole steps that it has handed out. It holds no sample."""
        return position_of(self)()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state that this rank saved. The sources are read again when the next batch is asked for."""
        check_seal(state, "stream", FORMAT)
        if state["ranks"] != self.ranks:
            raise ValueError(
                f"state was saved on {state['ranks']} ranks, and there are {self.ranks}, so each has another share of "
                f"the samples. Resume on {state['ranks']}, or start the stream again."
            )
        if state["rank"] != self.rank:
            raise ValueError(
                f"state is rank {state['rank']}'s, and this is rank {self.rank}. Save and load one a rank."
            )
        if state["sources"] and state["sources"].keys().isdisjoint(self._readers):
            raise ValueError(
                f"state is of the sources {list(state['sources'])}, and these are {list(self._readers)}. Keep each "
                "source's name."
            )
        if gone := sorted(state["sources"].keys() - self._readers.keys()):
            _log.warning("The sources %s are gone, and their positions are forgotten. A weight of 0 keeps them.", gone)
        self._sets_epochs, self._loaded_epoch = state["sets_epochs"], state["epoch"]
        self._begin(state["epoch"], state["step"] + state["done"])
        self._loaded = dict(state) if state["sources"] else None

    @property
    def _step(self) -> int:
        window = self._window
        return window.step + window.served // self._options.accumulate if window else self._first_step

    def _begin(self, epoch: int, step: int) -> None:
        self._epoch, self._first_step, self._ended = epoch, step, False
        self._window = self._loaded = None
        self._announced: set[str] = set()
        for reader in self._readers.values():
            reader.rewind()
        self._tell_epoch()

    def _tell_epoch(self) -> None:
        for reader in self._readers.values():
            if self._sets_epochs and hasattr(reader.source, "set_epoch"):
                reader.source.set_epoch(self._epoch)

    def _fields(self, step: int) -> dict[str, Any]:
        place = {"rank": self.rank, "ranks": self.ranks, "epoch": self._epoch, "sets_epochs": self._sets_epochs}
        return place | {"step": step, "by": self._by}

    def _windows(self, fills: bool) -> Iterator[_Window]:
        self._place.check_still_true()
        loading = sys.modules.get("torch.utils.data")
        if loading and loading.get_worker_info() and self._place.connected:
            raise RuntimeError("A Stream cannot run in a loader's worker. Give it the DataLoader as its samples.")
        if self._ended:
            self._begin(self._epoch + 1, self._step)
        while True:
            window = self._window
            if window is None or window.served == len(window.batches):
                if window and window.last:
                    self._ended = True
                    return
                self._advance()
                continue
            if window.short and not fills:
                raise ValueError(
                    f"A rank has too few samples left for the steps from {self._step:,} on. Loop over stream.steps(), "
                    'or pass empty="filler", and weigh the fillers zero.'
                )
            yield window

    def _advance(self) -> None:
        """Plan the next window. After a failure, the sources are read again from the position before it."""
        position = position_of(self)
        try:
            self._window, self._loaded = self._resumed(self._loaded) if self._loaded else self._following(), None
        except BaseException:
            self.load_state_dict(position())
            raise

    def _following(self) -> _Window:
        step, pace = self._step, None
        if window := self._window:
            pace = window.cut.pace
            for reader, count in zip(self._readers.values(), window.cut.counts, strict=True):
                reader.release(count)
            window.batches.clear()  # so that its samples are freed before more are read
            window.served, window.step = 0, step
        return self._fresh(step, pace)

    def _fresh(self, step: int, pace: Pace | None) -> _Window:
        readers, accumulate = list(self._readers.values()), self._options.accumulate
        named, left = self._stages.at(step)
        shares, batches = list(named.values()), int(min(self._steps, left)) * accumulate
        if pace is None or pace.shares != shares:
            pace = Pace(shares, [0.0] * len(shares))

        def read() -> tuple[Cut, bool]:
            for reader in readers:
                reader.save()
            cut = next_cut(readers, self._options, self._by, pace, batches)
            return cut, is_last(readers, cut) and not self._drawn_later(step, cut)

        cut, reports = self._together(read, (self._epoch, step, batches))
        last = all(report.last for report in reports)
        needed = max(report.batches for report in reports)
        if not (needed or last):  # only a later stage has samples left
            return self._fresh(step + int(left), None)
        if last or min(report.samples for report in reports) < batches:
            batches = -(-needed // accumulate) * accumulate
        return self._window_of(cut, step, batches, last, self._share_filler(batches, reports))

    def _drawn_later(self, step: int, cut: Cut) -> bool:
        """Whether a later stage gives a share to a source that has samples left."""
        later = [shares for first, shares in zip(self._stages.firsts, self._stages.shares, strict=True) if first > step]
        return any(
            (not reader.ended or len(reader.samples) > count) and any(shares[name] for shares in later)
            for (name, reader), count in zip(self._readers.items(), cut.counts, strict=True)
        )

    def _resumed(self, state: Mapping[str, Any]) -> _Window:
        """Follow the saved window if every rank makes it again. Otherwise its rest opens a new one."""
        readers, saved, waiting = self._readers, state["sources"], []
        shares, left = self._stages.at(state["step"])

        def read() -> tuple[Cut, bool]:
            for name, reader in readers.items():
                known = name in saved
                waiting.append(
                    restore(reader, saved[name], state["source_states"][name]) if known else np.zeros(0, bool)
                )
            entries = [saved.get(name, {"share": -1.0, "clock": 0.0, "taken": 0}) for name in readers]
            pace = Pace([one["share"] for one in entries], [one["clock"] for one in entries], state["reach"])
            counts = [min(one["taken"], len(held)) for one, held in zip(entries, waiting, strict=True)]
            return cut_of(list(readers.values()), counts, self._options, pace), state["last"]

        def follows(cut: Cut) -> bool:
            same = cut.pace.shares == list(shares.values()) and state["by"] == self._by
            steps, rest = divmod(state["batches"], self._options.accumulate)
            if not same or rest or steps > left or cut.batcher.count > state["batches"]:
                return False
            made.append(self._window_of(cut, state["step"], state["batches"], state["last"], short=False))
            again = made[0].record.state(state["done"])["sources"]
            return again.keys() == saved.keys() and all(
                again[name]["waiting"] == saved[name]["waiting"] for name in saved
            )

        made: list[_Window] = []
        _, reports = self._together(read, (self._epoch, self._first_step, state["batches"]), follows)
        if all(report.follows for report in reports):
            made[0].served = state["done"] * self._options.accumulate
            made[0].short = self._share_filler(state["batches"], reports)
            return made[0]
        for reader, kept in zip(readers.values(), waiting, strict=True):
            reader.keep(kept)
        return self._fresh(self._first_step, None)

    def _together(
        self, read: Callable[[], tuple[Cut, bool]], place: Any, follows: Callable[[Cut], bool] | None = None
    ) -> tuple[Cut, list[_Report]]:
        """Read on every rank. If one fails, all raise."""
        try:
            cut, last = read()
            self._note_readers()
            facts = cut.batcher.count, sum(cut.counts), last, bool(self._filler), bool(follows and follows(cut))
        except Exception as error:
            self._place.gathered(_Report(f"{type(error).__name__}: {error}"))
            raise
        reports: list[_Report] = self._place.gathered(_Report(None, (*place, self._options.accumulate), *facts))
        for rank, report in enumerate(reports):
            if report.failure is not None:
                raise RuntimeError(f"The stream of rank {rank} failed, so all ranks stop. {report.failure}")
        if any(report.place != reports[0].place for report in reports):
            raise RuntimeError(
                "The ranks are not at the same place in their streams. Give all the same window and accumulate, and "
                "load states that were saved at the same step."
            )
        return cut, reports

    def _note_readers(self) -> None:
        """Keep the smallest sample as the filler, and say which sources have ended."""
        if holding := [reader for reader in self._readers.values() if reader.samples]:
            smallest = min(holding, key=lambda reader: float(reader.loads.min()))
            self._filler = [smallest.samples[int(smallest.loads.argmin())]]
        for name, reader in self._readers.items():
            if reader.ended and name not in self._announced and len(self._readers) > 1:
                self._announced.add(name)
                _log.warning("%s has ended after %d samples, and drops out of the stream.", reader.label, reader.read)

    def _share_filler(self, batches: int, reports: list[_Report]) -> bool:
        """Return whether any rank has an empty slot. One that has no sample at all gets a copy of another's filler."""
        lenders = [rank for rank, report in enumerate(reports) if report.has_filler]
        if batches and 0 < len(lenders) < len(reports):
            lent = self._place.gathered(self._filler if self.rank == lenders[0] else None)
            self._filler = self._filler or next(one for one in lent if one)
        return any(report.samples < batches for report in reports)

    def _window_of(self, cut: Cut, step: int, batches: int, last: bool, short: bool) -> _Window:
        readers, accumulate = self._readers.values(), self._options.accumulate
        samples = list(chain.from_iterable(one.samples[:count] for one, count in zip(readers, cut.counts, strict=True)))
        indices, offsets = np.empty(0, np.int64), np.zeros(batches + 1, np.int64)
        if samples:
            cut.batcher.make_at_least(batches)
            key = key_of(self._options.seed, self._epoch, step)
            indices, offsets = plan_one_rank(cut.batcher, self._options, self.rank, key)
        served_at = np.empty(len(samples), np.int64)
        served_at[indices] = np.repeat(np.arange(batches) // accumulate, np.diff(offsets))
        record = record_of(self._readers, cut, served_at, self._fields(step) | {"batches": batches, "last": last})
        ordered, bounds = [samples[index] for index in indices.tolist()], offsets.tolist()
        return _Window(cut, record, [ordered[bounds[at] : bounds[at + 1]] for at in range(batches)], step, last, short)


def position_of(stream: Stream) -> Callable[[], dict[str, Any]]:
    """A function that gives the state of now, whenever it is called. It costs next to nothing until then."""
    if (loaded := stream._loaded) is not None:
        return partial(dict, loaded)
    if (window := stream._window) is not None:
        return partial(window.record.state, stream._step - window.record.fields["step"])
    unread = {"done": 0, "sources": {}, "source_states": {}}
    return partial(sealed, "stream", FORMAT, stream._fields(stream._first_step) | unread)
