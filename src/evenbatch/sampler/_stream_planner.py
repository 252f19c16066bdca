"""Read a stream's sources and plan its next window, in step with the other ranks.

The ranks meet once a window, on the caller's thread, to learn who has failed or run dry.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from evenbatch._support.random import key_of
from evenbatch.planning._internal import Options, plan_one_rank
from evenbatch.sampler._iterables import tell_epoch
from evenbatch.sampler._overlap import Fingerprints, OverlapCheck
from evenbatch.sampler._ranks import Place
from evenbatch.sampler._reader import Reader
from evenbatch.sampler._stream_state import Record, record_of, restore
from evenbatch.sampler._stream_window import Cut, Pace, cut_of, is_last, next_cut
from evenbatch.sampler._weights import Stages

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
    fingerprints: Fingerprints | None = None


@dataclass(eq=False)
class Window:
    cut: Cut
    record: Record
    batches: list[list[Any]]
    step: int  # the stream's, at its start
    last: bool
    short: bool  # some rank has an empty slot
    served: int = 0  # batches


class StreamPlanner:
    """Makes one epoch's windows in turn, or again from a state. `steps` is a window's length."""

    def __init__(
        self,
        readers: dict[str, Reader],
        stages: Stages,
        by: str,
        steps: int,
        options: Options,
        place: Place,
        check_samples: bool,
    ) -> None:
        self._readers, self._stages, self._by, self._steps = readers, stages, by, steps
        self._options, self._place = options, place
        self._overlap = OverlapCheck(readers, place) if check_samples else None
        self.epoch, self.sets_epochs = 0, False
        self.filler: list[Any] = []
        self._announced: set[str] = set()  # the sources that have ended

    def begin(self, epoch: int) -> None:
        self.epoch, self._announced = epoch, set()
        for reader in self._readers.values():
            reader.rewind()
        self.tell_epoch()

    def tell_epoch(self) -> None:
        if self.sets_epochs:
            for reader in self._readers.values():
                tell_epoch(reader.source, self.epoch)

    def fields(self, step: int) -> dict[str, Any]:
        place = {
            "rank": self._place.rank,
            "ranks": self._place.ranks,
            "epoch": self.epoch,
            "sets_epochs": self.sets_epochs,
        }
        return place | {"step": step, "by": self._by}

    def following(self, window: Window | None, step: int) -> Window:
        """The window that begins at `step`, after one that has been served."""
        pace = None
        if window:
            pace = window.cut.pace
            for reader, count in zip(self._readers.values(), window.cut.counts, strict=True):
                reader.release(count)
            window.batches.clear()  # so that its samples are freed before more are read
            window.served, window.step = 0, step
        return self._fresh(step, pace)

    def _fresh(self, step: int, pace: Pace | None) -> Window:
        readers, accumulate = list(self._readers.values()), self._options.accumulate
        named, left = self._stages.at(step)
        shares, batches = list(named.values()), int(min(self._steps, left)) * accumulate
        if pace is None or pace.shares != shares:
            pace = Pace(shares, [0.0] * len(shares))

        def read() -> tuple[Cut, bool]:
            for reader in readers:
                reader.save()
            cut = next_cut(readers, self._options, self._by, pace, batches)
            return cut, is_last(readers, cut.counts, cut.pace) and not self._drawn_later(step, cut)

        cut, reports = self._together(read, (self.epoch, step, batches))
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

    def resumed(self, state: Mapping[str, Any]) -> Window:
        """Follow the saved window if every rank makes it again. Otherwise its rest opens a new one."""
        readers, saved, waiting = self._readers, state["sources"], []
        step = state["step"] + state["done"]
        shares, left = self._stages.at(state["step"])

        def read() -> tuple[Cut, bool]:
            for name, reader in readers.items():
                if name in saved:
                    waiting.append(restore(reader, saved[name], state["source_states"][name], bool(self._overlap)))
                else:
                    waiting.append(np.zeros(0, bool))
            entries = [saved.get(name, {"share": -1.0, "clock": 0.0, "taken": 0}) for name in readers]
            pace = Pace([one["share"] for one in entries], [one["clock"] for one in entries], state["reach"])
            counts = [min(one["taken"], len(held)) for one, held in zip(entries, waiting, strict=True)]
            return cut_of(list(readers.values()), counts, self._options, pace), state["last"]

        def follows(cut: Cut) -> bool:
            same = cut.pace.shares == list(shares.values()) and state["by"] == self._by
            steps, rest = divmod(state["batches"], self._options.accumulate)
            if not same or rest or not state["done"] <= steps <= left or cut.batcher.count > state["batches"]:
                return False
            made.append(self._window_of(cut, state["step"], state["batches"], state["last"], short=False))
            again = made[0].record.state(state["done"])["sources"]
            return again.keys() == saved.keys() and all(
                again[name]["waiting"] == saved[name]["waiting"] for name in saved
            )

        made: list[Window] = []
        _, reports = self._together(read, (self.epoch, step, state["batches"]), follows)
        if all(report.follows for report in reports):
            made[0].served = state["done"] * self._options.accumulate
            made[0].short = self._share_filler(state["batches"], reports)
            return made[0]
        for reader, kept in zip(readers.values(), waiting, strict=True):
            reader.keep(kept)
        return self._fresh(step, None)

    def _together(
        self, read: Callable[[], tuple[Cut, bool]], place: Any, follows: Callable[[Cut], bool] | None = None
    ) -> tuple[Cut, list[_Report]]:
        """Read on every rank. If one fails, all raise."""
        try:
            if self._overlap:
                self._overlap.prepare()
            cut, last = read()
            fingerprints = self._overlap.check_workers() if self._overlap else {}
            self._note_readers()
            facts = cut.batcher.count, sum(cut.counts), last, bool(self.filler), bool(follows and follows(cut))
        except Exception as error:
            self._place.gathered(_Report(f"{type(error).__name__}: {error}"))
            raise
        reports: list[_Report] = self._place.gathered(
            _Report(None, (*place, self._options.accumulate), *facts, fingerprints)
        )
        for rank, report in enumerate(reports):
            if report.failure is not None:
                raise RuntimeError(f"The stream of rank {rank} failed, so all ranks stop. {report.failure}")
        if any(report.place != reports[0].place for report in reports):
            raise RuntimeError(
                "The ranks are not at the same place in their streams. Give all the same window and accumulate, and "
                "load states that were saved at the same step."
            )
        if self._overlap:
            self._overlap.check_ranks([report.fingerprints or {} for report in reports])
        return cut, reports

    def _note_readers(self) -> None:
        """Keep the smallest sample as the filler, and say which sources have ended."""
        if holding := [reader for reader in self._readers.values() if reader.samples]:
            smallest = min(holding, key=lambda reader: float(reader.loads.min()))
            self.filler = [smallest.samples[int(smallest.loads.argmin())]]
        for name, reader in self._readers.items():
            if reader.ended and name not in self._announced and len(self._readers) > 1:
                self._announced.add(name)
                _log.warning("%s has ended after %d samples, and drops out of the stream.", reader.label, reader.read)

    def _share_filler(self, batches: int, reports: list[_Report]) -> bool:
        """Return whether any rank has an empty slot. One that has no sample at all gets a copy of another's filler."""
        lenders = [rank for rank, report in enumerate(reports) if report.has_filler]
        if batches and 0 < len(lenders) < len(reports):
            lent = self._place.gathered(self.filler if self._place.rank == lenders[0] else None)
            self.filler = self.filler or next(one for one in lent if one)
        return any(report.samples < batches for report in reports)

    def _window_of(self, cut: Cut, step: int, batches: int, last: bool, short: bool) -> Window:
        readers, accumulate = self._readers.values(), self._options.accumulate
        samples = list(chain.from_iterable(one.samples[:count] for one, count in zip(readers, cut.counts, strict=True)))
        indices, offsets = np.empty(0, np.int64), np.zeros(batches + 1, np.int64)
        if samples:
            cut.batcher.make_at_least(batches)
            key = key_of(self._options.seed, self.epoch, step)
            indices, offsets = plan_one_rank(cut.batcher, self._options, self._place.rank, key)
        served_at = np.empty(len(samples), np.int64)
        served_at[indices] = np.repeat(np.arange(batches) // accumulate, np.diff(offsets))
        record = record_of(self._readers, cut, served_at, self.fields(step) | {"batches": batches, "last": last})
        ordered, bounds = [samples[index] for index in indices.tolist()], offsets.tolist()
        return Window(cut, record, [ordered[bounds[at] : bounds[at + 1]] for at in range(batches)], step, last, short)
