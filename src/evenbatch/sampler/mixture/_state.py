"""How far a mixture has come, and its saved state, which docs/formats.md specifies.

A source's passes, laid end to end, give every serving a position. A state names the positions that were served, so it
outlives the plan that it came from. It also holds the start of the current window, from which that plan is made again.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from evenbatch._support.types import Flags, Ints
from evenbatch.sampler._codec import check_checksum, check_header, decoding, flags_in, sealed, text_of, trimmed
from evenbatch.sampler.mixture._sources import Source

_log = logging.getLogger("evenbatch")


@dataclass(frozen=True, eq=False)
class Cursor:
    """One source's progress."""

    first: int = 0  # the first position that has not been served
    served: Flags = field(default_factory=lambda: np.zeros(0, bool))  # from there on
    samples: int = 0
    size: float = 0.0
    share: float = 0.0  # that it was last drawn at
    owed: float = 0.0  # what it lacks of that share
    served_text: str = ""  # `served` as a state holds it

    @property
    def passed(self) -> int:
        return self.first + int(np.count_nonzero(self.served))

    def next_positions(self, count: int) -> Ints:
        gaps, end = self.first + np.flatnonzero(~self.served)[:count], self.first + len(self.served)
        return np.append(gaps, np.arange(end, end + count - len(gaps)))

    def past(self, positions: Ints) -> Self:
        """With these served too. They are in ascending order."""
        if not len(positions):
            return self
        served = np.zeros(max(len(self.served), int(positions[-1]) + 1 - self.first) + 1, bool)
        served[: len(self.served)] = self.served
        served[positions - self.first] = True
        gap = int(served.argmin())
        served = trimmed(served[gap:]).copy()
        return replace(self, first=self.first + gap, served=served, served_text=text_of(served))

    def owing(self, owed: float) -> "Cursor":
        return Cursor(self.first, self.served, self.samples, self.size, self.share, owed, self.served_text)

    def fields(self) -> dict[str, Any]:
        fields = vars(self).copy()
        fields["served"] = fields.pop("served_text")
        return fields


@dataclass(frozen=True, eq=False)
class Progress:
    step: int
    cursors: list[Cursor]

    def fields(self) -> list[Any]:
        return [self.step, *(cursor.fields() for cursor in self.cursors)]


def state_of(sources: Sequence[Source], seed: int, by: str, window: Progress, now: Progress) -> dict[str, Any]:
    described = {
        source.name: {
            "samples": len(source.sizes),
            "sizes": source.fingerprint,
            "window": before.fields(),
            "now": cursor.fields(),
        }
        for source, before, cursor in zip(sources, window.cursors, now.cursors, strict=True)
    }
    fields = {"seed": seed, "by": by, "step": now.step, "window_step": window.step, "sources": described}
    return sealed("mixture", fields)


def _check_not_renamed(gone: Mapping[str, Any], added: Sequence[Source]) -> None:
    """A source's shuffle depends on its name. Equal sizes say nothing, as any corpus that was packed has them."""
    old_names = {(entry["samples"], entry["sizes"]): name for name, entry in gone.items() if entry["now"]["samples"]}
    for source in added:
        old = old_names.get((len(source.sizes), source.fingerprint))
        if old is not None and np.ptp(source.sizes, axis=0).any():
            raise ValueError(
                f"{source.name!r} has the sizes that {old!r} had, and under a new name its samples would be served "
                f"again. Call it {old!r}. If it is other data, keep {old!r} too, with a weight of 0."
            )


def read_state(state: Mapping[str, Any], sources: Sequence[Source], seed: int, by: str) -> tuple[Progress, Progress]:
    """Return the progress at the start of the saved window, and at the saved step."""
    check_header(state, "mixture")
    with decoding():
        check_checksum(state)
    saved, names = state["sources"], [source.name for source in sources]
    if state["seed"] != seed:
        raise ValueError(
            f"state was saved with seed {state['seed']}, and seed is {seed}, so the sources' shuffles differ. Pass "
            f"seed={state['seed']}."
        )
    if saved.keys().isdisjoint(names):
        raise ValueError(f"state is of the sources {list(saved)}, and these are {names}. Keep each source's name.")
    for source in sources:
        then = saved.get(source.name)
        if then and (then["samples"], then["sizes"]) != (len(source.sizes), source.fingerprint):
            raise ValueError(
                f"state was saved for other sizes of {source.name!r} ({then['samples']:,} samples then, "
                f"{len(source.sizes):,} now). Pass the same sizes in the same order, or give the source a new name to "
                "start it afresh."
            )
    if gone := sorted(saved.keys() - set(names)):
        _check_not_renamed({name: saved[name] for name in gone}, [new for new in sources if new.name not in saved])
        _log.warning("The sources %s are gone, and their positions are forgotten. A weight of 0 would keep them.", gone)

    def cursor(name: str, when: str) -> Cursor:
        if name not in saved:
            return Cursor()
        fields = saved[name][when]
        loaded = Cursor(**fields | {"served": flags_in(fields["served"]), "served_text": fields["served"]})
        return loaded if state["by"] == by else loaded.owing(0.0)

    return (
        Progress(state["window_step"], [cursor(name, "window") for name in names]),
        Progress(state["step"], [cursor(name, "now") for name in names]),
    )
