"""The sampler's saved state, which docs/formats.md specifies.

A state names the samples that were served, and not only a step number, so it outlives the plan that it came from.
Encoding that set takes a pass over the samples, so it is done at only a few marks in an epoch. Each mark also encodes
the samples up to the next mark, in order. Between marks, a state is those same two strings and a count, and its
checksum builds on the mark's.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evenbatch._support.checks import array_of, checked_sizes
from evenbatch._support.types import Flags
from evenbatch.planning import Plan
from evenbatch.sampler._codec import FORMAT, check_header, decoding, flags_in, numbers_in, text_of

_MARKS = 32
_CHUNK = 1 << 20
_INDEX = np.dtype("<u4")


@dataclass(frozen=True, eq=False)
class Saved:
    """What a state says."""

    epoch: int
    step: int  # finished steps of the plan that was being followed
    before: Flags | None  # the samples that had been served when that plan was made
    served: Flags


class StateWriter:
    """Writes the state at any step of one plan."""

    def __init__(self, plan: Plan, epoch: int, samples: int, fingerprint: str, before: Flags | None) -> None:
        self._plan, self._before, self._samples = plan, before, samples
        self._stride = len(plan) // _MARKS + 1
        self._mark, self._served, self._hash = -1, np.zeros(0, bool), ""
        self._fields: dict[str, Any] = {
            "format": FORMAT,
            "samples": samples,
            "sizes": fingerprint,
            "epoch": epoch,
            "before": None if before is None else text_of(before),
        }

    def state(self, step: int) -> dict[str, Any]:
        mark = step // self._stride * self._stride
        if mark != self._mark:
            self._move_to(mark)
        taken = self._start_of(step) - self._start_of(mark)
        return {**self._fields, "step": step, "taken": taken, "checksum": _checksum(self._hash, step, taken)}

    def _move_to(self, mark: int) -> None:
        if not 0 <= self._mark < mark:
            self._mark = 0
            self._served = np.zeros(self._samples, bool) if self._before is None else self._before.copy()
        indices, start = self._plan.indices, self._start_of(mark)
        self._served[indices[self._start_of(self._mark) : start]] = True
        self._fields["served"] = text_of(self._served)
        self._fields["next"] = text_of(indices[start : self._start_of(mark + self._stride - 1)].astype(_INDEX))
        self._mark, self._hash = mark, _hash_of(self._fields)

    def _start_of(self, step: int) -> int:
        return int(self._plan.offsets[min(step, len(self._plan)) * self._plan.slots])


def fingerprint_of(table: NDArray[Any]) -> str:
    """A hash of the sizes' values, whatever type held them."""
    digest = hashlib.sha256()
    for start in range(0, len(table), _CHUNK):
        digest.update(np.ascontiguousarray(table[start : start + _CHUNK], "<f8").data)
    return digest.hexdigest()


def sizes_hash(sizes: ArrayLike) -> str:
    """The hash that an epoch's state holds."""
    return fingerprint_of(checked_sizes(array_of(sizes)))


def read_state(state: Mapping[str, Any], samples: int, fingerprint: str) -> Saved:
    check_header(state, "epoch")
    with decoding():
        saved, made_for = _decoded(state), (state["samples"], state["sizes"])
    if made_for != (samples, fingerprint):
        raise ValueError(
            f"state was saved for other sizes ({made_for[0]:,} samples then, {samples:,} now). Pass the same sizes in "
            "the same order, or start the epoch again without the state."
        )
    return saved


def with_fingerprint(state: Mapping[str, Any], fingerprint: str) -> dict[str, Any]:
    """The same position for sizes that have been measured anew. A damaged state is refused, and not sealed again."""
    read_state(state, state["samples"], state["sizes"])
    renewed = {**state, "sizes": fingerprint}
    return renewed | {"checksum": _checksum(_hash_of(renewed), state["step"], state["taken"])}


def _decoded(state: Mapping[str, Any]) -> Saved:
    for name in ("samples", "epoch", "step", "taken"):
        if not isinstance(state[name], int) or state[name] < 0:
            raise ValueError(f"{name} is {state[name]!r}")
    if state.get("checksum", (expected := _checksum(_hash_of(state), state["step"], state["taken"]))) != expected:
        raise ValueError("its checksum does not match")
    served, following = flags_in(state["served"], state["samples"]), numbers_in(state["next"], _INDEX)
    if state["taken"] > len(following):
        raise ValueError("next is too short")
    served[following[: state["taken"]]] = True
    before = None if state["before"] is None else flags_in(state["before"], state["samples"])
    return Saved(state["epoch"], state["step"], before, served)


def _hash_of(fields: Mapping[str, Any]) -> str:
    """Of the fields that change only at a mark."""
    names = ("samples", "sizes", "epoch", "before", "served", "next")
    return hashlib.sha256(
        ",".join("" if fields[name] is None else str(fields[name]) for name in names).encode()
    ).hexdigest()


def _checksum(hash_: str, step: int, taken: int) -> str:
    return hashlib.sha256(f"{hash_},{step},{taken}".encode()).hexdigest()[:16]
