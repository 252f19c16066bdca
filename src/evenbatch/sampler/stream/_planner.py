"""Read a stream's sources and plan its next window, in step with the other ranks.

The ranks meet once a window, on the caller's thread, to learn who has failed or run dry.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from evenbatch._support.random import key_of
from evenbatch.planning._internal import Options, check_step_size, plan_one_rank
from evenbatch.sampler._ranks import RankGroup
from evenbatch.sampler._weights import Stages
from evenbatch.sampler.stream._fair_queue import FairQueue
from evenbatch.sampler.stream._overlap import Fingerprints, OverlapCheck, check_same_shards
from evenbatch.sampler.stream._reader import SourceReader
from evenbatch.sampler.stream._selection import Selection, select, selection_of, sizes_of
from evenbatch.sampler.stream._state import UNREAD_SOURCE, WindowRecord, positions_in

_log = logging.getLogger("evenbatch")


class _Report(NamedTuple):
    """What a rank tells the others of its next window."""

    position: tuple[int, ...]  # in the stream, which must be the same on all
    batches: int  # that it needs
    samples: int
    last: bool
    has_filler: bool
    replayed: bool  # it has made the saved window again
    fingerprints: Fingerprints
    shared_facts: dict[str, dict[str, Any]]  # of each source, the first time that the ranks meet


@dataclass(eq=False)
class StreamWindow:
    selection: Selection
    record: WindowRecord
    batches: list[list[Any]]
    step: int  # the stream's, at its start
    last: bool
    needs_fillers: bool = False  # some rank has an empty slot
    served: int = 0  # batches


class StreamPlanner:
    """Makes one epoch's windows in turn, or again from a state. `steps` is a window's length."""

    def __init__(
        self,
        readers: dict[str, SourceReader],
        stages: Stages,
        by: str,
        steps: int,
        options: Options,
        group: RankGroup,
    ) -> None:
        self._readers, self._stages, self._by, self._steps = readers, stages, by, steps
        self._options, self._group = options, group
        compared = {name: reader for name, reader in readers.items() if reader.must_be_divided and reader.check_samples}
        self._overlap = OverlapCheck(compared, group) if compared else None
        self._shards_compared = False
        self.epoch, self.sets_epochs = 0, False
        self.filler: list[Any] = []
        self._step_size_checked = False
        self._announced: set[str] = set()  # the sources that have ended

    def begin(self, epoch: int) -> None:
        self.epoch, self._announced = epoch, set()
        for reader in self._readers.values():
            reader.begin(epoch)
        self.tell_epoch()

    def tell_epoch(self) -> None:
        if self.sets_epochs:
            for reader in self._readers.values():
                reader.tell_epoch(self.epoch)

    def fields(self, step: int) -> dict[str, Any]:
        ranks = {"rank": self._group.rank, "ranks": self._group.ranks}
        return ranks | {"epoch": self.epoch, "sets_epochs": self.sets_epochs, "step": step, "by": self._by}

    def following(self, window: StreamWindow | None, step: int) -> StreamWindow:
        """The window that begins at `step`, after one that has been served."""
        if window is None:
            return self._fresh(step, None)
        for reader, count in zip(self._readers.values(), window.selection.counts, strict=True):
            reader.release(count)
        window.batches.clear()  # so that its samples are freed before more are read
        window.served, window.step = 0, step
        return self._fresh(step, window.selection)

    def resumed(self, state: Mapping[str, Any]) -> StreamWindow:
        """Carry on with the saved window if every rank makes it again, or else begin a new one with its rest."""
        step = state["step"] + state["done"]
        with self._reading():
            selection = self._restored(state)
            window = self._replayed(state, selection)
            report = self._report(selection, step, state["batches"], state["last"], replayed=window is not None)
        reports = self._exchange(report)
        if window is not None and all(report.replayed for report in reports):
            self._step_size_checked = True
            window.served = state["done"] * self._options.accumulate
            window.needs_fillers = self._share_filler(state["batches"], reports)
            return window
        for name, entry in state["sources"].items():
            if reader := self._readers.get(name):
                reader.keep(np.isin(reader.positions, positions_in(entry, "waiting")))
        return self._fresh(step, None)

    def _restored(self, state: Mapping[str, Any]) -> Selection:
        """Have the readers hold what they held, and select the saved window's samples among those."""
        entries = [state["sources"].get(name, UNREAD_SOURCE) for name in self._readers]
        for (name, reader), entry in zip(self._readers.items(), entries, strict=True):
            if entry is not UNREAD_SOURCE:
                reader.restore(entry, state["source_states"][name])
        readers = list(self._readers.values())
        counts = [min(entry["taken"], len(reader.samples)) for entry, reader in zip(entries, readers, strict=True)]
        queue = FairQueue(state["by"], [entry["share"] for entry in entries], [entry["clock"] for entry in entries])
        return selection_of(readers, counts, self._options, queue, state["reach"])

    def _replayed(self, state: Mapping[str, Any], selection: Selection) -> StreamWindow | None:
        """The saved window, if these settings plan it so that its first steps serve the same samples."""
        shares, steps_in_stage = self._stages.at(state["step"])
        if selection.queue.shares != list(shares.values()) or selection.queue.by != self._by:
            return None
        steps, odd_batches = divmod(state["batches"], self._options.accumulate)
        if odd_batches or not state["done"] <= steps <= steps_in_stage or selection.batcher.count > state["batches"]:
            return None
        window = self._planned(selection, state["step"], state["batches"], state["last"])
        waiting = {name: entry["waiting"] for name, entry in state["sources"].items()}
        return window if window.record.waiting(state["done"]) == waiting else None

    def _fresh(self, step: int, previous: Selection | None) -> StreamWindow:
        readers, accumulate = list(self._readers.values()), self._options.accumulate
        shares, steps_in_stage = self._stages.at(step)
        batches = int(min(self._steps, steps_in_stage)) * accumulate
        queue, fill = FairQueue(self._by, list(shares.values()), [0.0] * len(shares)), 1.0
        if previous is not None and previous.queue.shares == queue.shares:
            queue, fill = previous.queue, previous.fill
        with self._reading():
            for reader in readers:
                reader.begin_window()
            selection = select(readers, self._options, queue, fill, batches)
            if not self._step_size_checked:  # on the first window, so never in the middle of a run
                check_step_size(self._options, sizes_of(readers, selection.counts))
                self._step_size_checked = True
            last = queue.is_empty_after(readers, selection.counts) and not self._drawn_later(step, selection)
            report = self._report(selection, step, batches, last)
        reports = self._exchange(report)

        last = all(report.last for report in reports)
        needed = max(report.batches for report in reports)
        if not (needed or last):  # only a later stage has samples left
            return self._fresh(step + int(steps_in_stage), None)
        if last or min(report.samples for report in reports) < batches:
            batches = -(-needed // accumulate) * accumulate
        needs_fillers = self._share_filler(batches, reports)
        window = self._planned(selection, step, batches, last)
        window.needs_fillers = needs_fillers
        return window

    def _drawn_later(self, step: int, selection: Selection) -> bool:
        """Whether a later stage gives a share to a source that has samples left."""
        later = [shares for first, shares in zip(self._stages.firsts, self._stages.shares, strict=True) if first > step]
        return any(
            reader.has_more_than(count) and any(shares[name] for shares in later)
            for (name, reader), count in zip(self._readers.items(), selection.counts, strict=True)
        )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """A rank that fails inside sends its error in place of its report, so that all ranks raise."""
        try:
            if self._overlap:
                self._overlap.prepare()
            yield
        except Exception as error:
            self._group.gathered(f"{type(error).__name__}: {error}")
            raise

    def _report(self, selection: Selection, step: int, batches: int, last: bool, replayed: bool = False) -> _Report:
        fingerprints = self._overlap.check_workers() if self._overlap else {}
        self._choose_filler()
        self._announce_ended()
        position = (self.epoch, step, batches, self._options.accumulate)
        needed, samples = selection.batcher.count, sum(selection.counts)
        compares = self._group.connected and not self._shards_compared
        facts = {reader.label: reader.shared_facts() for reader in self._readers.values() if compares}
        return _Report(position, needed, samples, last, bool(self.filler), replayed, fingerprints, facts)

    def _exchange(self, report: _Report) -> list[_Report]:
        reports = self._group.gathered(report)
        for rank, failure in enumerate(reports):
            if isinstance(failure, str):
                raise RuntimeError(f"The stream of rank {rank} failed, so all ranks stop. {failure}")
        if any(other.position != report.position for other in reports):
            raise RuntimeError(
                "The ranks are not at the same place in their streams. Give all the same window and accumulate, and "
                "load states that were saved at the same step."
            )
        check_same_shards([other.shared_facts for other in reports])
        self._shards_compared = True
        if self._overlap:
            self._overlap.check_ranks([other.fingerprints for other in reports])
        return reports

    def _choose_filler(self) -> None:
        """The smallest sample in memory, or else the one that was chosen before."""
        candidates = [smallest for reader in self._readers.values() if (smallest := reader.smallest())]
        if candidates:
            _, sample = min(candidates, key=lambda candidate: candidate[0])
            self.filler = [sample]

    def _announce_ended(self) -> None:
        for name, reader in self._readers.items():
            if reader.ended and name not in self._announced and len(self._readers) > 1:
                self._announced.add(name)
                _log.warning("%s has ended after %d samples, and drops out of the stream.", reader.label, reader.read)

    def _share_filler(self, batches: int, reports: list[_Report]) -> bool:
        """Return whether any rank has an empty slot. One that has no sample at all gets a copy of another's filler."""
        lenders = [rank for rank, report in enumerate(reports) if report.has_filler]
        if batches and 0 < len(lenders) < len(reports):
            lent = self._group.gathered(self.filler if self._group.rank == lenders[0] else None)
            self.filler = self.filler or lent[lenders[0]]
        return any(report.samples < batches for report in reports)

    def _planned(self, selection: Selection, step: int, batches: int, last: bool) -> StreamWindow:
        samples = []
        for reader, count in zip(self._readers.values(), selection.counts, strict=True):
            samples += reader.samples[:count]
        indices, offsets = np.empty(0, np.int64), np.zeros(batches + 1, np.int64)
        if samples:
            selection.batcher.make_at_least(batches)
            key = key_of(self._options.seed, self.epoch, step)
            indices, offsets = plan_one_rank(selection.batcher, self._options, self._group.rank, key)
        served_at = np.empty(len(samples), np.int64)
        served_at[indices] = np.repeat(np.arange(batches) // self._options.accumulate, np.diff(offsets))
        fields = self.fields(step) | {"batches": batches, "last": last}
        record = WindowRecord(self._readers, selection, served_at, fields)
        ordered = [samples[index] for index in indices.tolist()]
        planned = [ordered[start:stop] for start, stop in pairwise(offsets.tolist())]
        return StreamWindow(selection, record, planned, step, last)
