"""A stream's saved state, which docs/formats.md specifies.

It holds positions, never samples: those that were held when the current window was planned, and those of them that are
still waiting. From the first, the same plan is made again. From the second, the rest is planned anew if that fails.
"""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from evenbatch._support.types import Flags, Ints
from evenbatch.sampler._encoding import flags_in, text_of
from evenbatch.sampler._fingerprint import field_hashes
from evenbatch.sampler._reader import Reader
from evenbatch.sampler._sealed import sealed
from evenbatch.sampler._stream_window import Cut

FORMAT = 2
_HASHED = 8  # of a source's held samples, where their sizes cannot tell them apart


@dataclass(frozen=True, eq=False)
class Record:
    """A planned window, without its samples."""

    fields: dict[str, Any]
    sources: dict[str, dict[str, Any]]
    source_states: dict[str, Any]
    held: list[Ints]  # each source's positions, from its first
    served_at: list[Ints]  # the step of the window that serves each

    def state(self, steps: int) -> dict[str, Any]:
        sources = {
            name: fields | {"waiting": _text(held[served_at >= steps])}
            for (name, fields), held, served_at in zip(self.sources.items(), self.held, self.served_at, strict=True)
        }
        states = copy.deepcopy(self.source_states)
        return sealed("stream", FORMAT, self.fields | {"done": steps, "sources": sources, "source_states": states})


def record_of(readers: Mapping[str, Reader], cut: Cut, served_at: Ints, fields: dict[str, Any]) -> Record:
    sources, states, held, steps = {}, {}, [], []
    parts = np.split(served_at, np.cumsum(cut.counts)[:-1])
    for (name, reader), part, share, clock in zip(
        readers.items(), parts, cut.pace.shares, cut.pace.clocks, strict=True
    ):
        first = int(reader.positions[0]) if reader.samples else reader.read
        reader.forget_before(first)
        saved_at, states[name] = reader.saved(first)
        held.append(reader.positions - first)
        steps.append(np.append(part, np.full(len(reader.samples) - len(part), np.iinfo(np.int64).max)))
        sources[name] = {
            **{"saved_at": saved_at, "first": first, "read": reader.read, "ended": reader.ended},
            **{"held": _text(held[-1]), "sizes": _hash(reader.sizes), "taken": len(part)},
            **{"share": share, "clock": clock, "contents": _contents(reader)},
        }
    return Record(fields | {"reach": cut.pace.fill}, sources, states, held, steps)


def restore(reader: Reader, saved: Mapping[str, Any], source_state: Any, check_samples: bool) -> Flags:
    """Make the reader hold what it held, and return which of those samples are still waiting."""
    positions = _positions(saved, "held")

    def are_saved(samples: list[Any], sizes: list[Any]) -> bool:
        if reader.read != saved["read"] or _hash(sizes) != saved["sizes"]:
            return False
        contents = saved.get("contents") if check_samples else None
        return not contents or bool(contents.items() & field_hashes(_spread(samples)).items())

    if saved["ended"] and not len(positions):
        reader.read = saved["read"]
    elif saved["read"]:
        samples, sizes = reader.read_again((saved["saved_at"], source_state), positions, saved["read"])
        if reader.resumable and saved["saved_at"] and not are_saved(samples, sizes):
            reader.distrust_state()
            samples, sizes = reader.read_again((0, None), positions, saved["read"])
        if not are_saved(samples, sizes):
            raise ValueError(
                f"{reader.label} is not repeatable: from position {saved['first']:,} on, its samples are not those "
                "that were saved. Give it the same files, seed, epoch and workers. If it changes its samples at "
                "random and keeps their order and sizes, pass check_samples=False."
            )
        waiting = np.isin(positions, _positions(saved, "waiting"))
        reader.hold(samples, sizes, positions, served=~waiting)
    reader.ended = saved["ended"]
    return np.isin(reader.positions, _positions(saved, "waiting"))


def check_source_states(state: Mapping[str, Any]) -> None:
    """The checksum leaves them out."""
    states = state.get("source_states")
    if not isinstance(states, Mapping) or states.keys() != state["sources"].keys():
        raise ValueError(
            "state is damaged: source_states must have an entry for each source. Pass what state_dict() returned, "
            "unchanged."
        )


def _contents(reader: Reader) -> dict[str, str]:
    """Hashes of some held samples, if most have one size, as in a corpus that was packed beforehand."""
    sizes = reader.sizes
    if len(sizes) < 2 or (sizes == np.median(sizes, axis=0)).all(axis=1).mean() < 0.75:
        return {}
    return field_hashes(_spread(reader.samples))


def _spread(samples: list[Any]) -> list[Any]:
    return [samples[place] for place in np.linspace(0, len(samples) - 1, min(len(samples), _HASHED), dtype=int)]


def _positions(saved: Mapping[str, Any], name: str) -> Ints:
    return saved["first"] + np.flatnonzero(flags_in(saved[name]))


def _text(places: Ints) -> str:
    flags = np.zeros(places[-1] + 1 if len(places) else 0, bool)
    flags[places] = True
    return text_of(flags)


def _hash(sizes: ArrayLike) -> str:
    return hashlib.sha256((np.asarray(sizes, "<f8") + 0).tobytes()).hexdigest()[:16]
