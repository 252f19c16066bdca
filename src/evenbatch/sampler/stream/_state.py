"""A stream's saved state, which docs/formats.md specifies.

It holds positions, never samples: those that were held when the current window was planned, and those of them that are
still waiting. From the first, the same plan is made again. From the second, the rest is planned anew if that fails.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from evenbatch._support.types import Ints
from evenbatch.sampler._codec import check_checksum, check_header, decoding, flags_in, sealed, text_of
from evenbatch.sampler.stream._reader import SourceReader
from evenbatch.sampler.stream._selection import Selection

# The entry of a source that no window has read. No stage has its share, so no window is made again from it.
UNREAD_SOURCE = {
    "first": 0,
    "read": 0,
    "ended": False,
    "held": "",
    "waiting": "",
    "taken": 0,
    "share": -1.0,
    "clock": 0.0,
}
_NEVER = np.iinfo(np.int64).max  # the step that serves a sample which was read beyond the window


@dataclass(frozen=True, eq=False)
class _SourceRecord:
    fields: dict[str, Any]
    source_state: Any
    places: Ints  # the positions of the samples in memory, counted from the first of them
    served_at: Ints  # the step of the window that serves each


class WindowRecord:
    """A planned window, without its samples. `served_at` is the step that serves each of the selection's."""

    def __init__(
        self, readers: Mapping[str, SourceReader], selection: Selection, served_at: Ints, fields: dict[str, Any]
    ) -> None:
        self.fields: dict[str, Any] = fields | {"reach": selection.fill}
        by_source = np.split(served_at, np.cumsum(selection.counts)[:-1])
        queue = selection.queue
        self._sources = {
            name: _record_of(reader, steps, share, clock)
            for (name, reader), steps, share, clock in zip(
                readers.items(), by_source, queue.shares, queue.clocks, strict=True
            )
        }

    def waiting(self, steps: int) -> dict[str, str]:
        """Each source's samples that are in memory and not yet served, after that many steps."""
        return {name: _set_of(source.places[source.served_at >= steps]) for name, source in self._sources.items()}

    def state(self, steps: int) -> dict[str, Any]:
        waiting = self.waiting(steps)
        sources = {name: source.fields | {"waiting": waiting[name]} for name, source in self._sources.items()}
        source_states = copy.deepcopy({name: source.source_state for name, source in self._sources.items()})
        return sealed("stream", self.fields | {"done": steps, "sources": sources, "source_states": source_states})


def _record_of(reader: SourceReader, served_at: Ints, share: float, clock: float) -> _SourceRecord:
    first = int(reader.positions[0]) if reader.samples else reader.read
    places = reader.positions - first
    particulars, source_state = reader.describe(first)
    fields = {"first": first, "read": reader.read, "ended": reader.ended, "held": _set_of(places)}
    fields |= {"taken": len(served_at), "share": share, "clock": clock}
    beyond = np.full(len(places) - len(served_at), _NEVER)
    return _SourceRecord(fields | particulars, source_state, places, np.append(served_at, beyond))


def check_state(state: Any) -> None:
    check_header(state, "stream")
    with decoding():
        check_checksum(state)
        source_states = state.get("source_states")  # which the checksum leaves out
        if not isinstance(source_states, Mapping) or source_states.keys() != state["sources"].keys():
            raise ValueError("source_states must have an entry for each source")


def positions_in(entry: Mapping[str, Any], name: str) -> Ints:
    """The set `name` of a source's entry: "held" or "waiting"."""
    return entry["first"] + np.flatnonzero(flags_in(entry[name]))


def _set_of(places: Ints) -> str:
    flags = np.zeros(places[-1] + 1 if len(places) else 0, bool)
    flags[places] = True
    return text_of(flags)
