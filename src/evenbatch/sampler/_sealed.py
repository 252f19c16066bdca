"""What the states of mixtures and streams share: a kind, a format number and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

# A stream's sources choose what their own states hold, and the recent targets have a checksum of their own.
_UNCHECKED = ("checksum", "source_states", "recent_targets")


def sealed(kind: str, version: int, fields: Mapping[str, Any]) -> dict[str, Any]:
    state = {"kind": kind, "format": version, **fields}
    return state | {"checksum": checksum_of(state)}


def check_seal(state: Any, kind: str, version: int) -> None:
    if not isinstance(state, Mapping) or state.get("kind") != kind:
        raise ValueError(f"state is not a {kind}'s. Pass what a {kind}'s state_dict() returned, or start without one.")
    if state.get("format") not in range(1, version + 1):
        raise ValueError(
            f"state has format {state.get('format')!r}, and this release reads up to {version}. Upgrade evenbatch."
        )
    try:
        intact = state.get("checksum") == checksum_of(state)
    except TypeError:
        intact = False
    if not intact:
        raise ValueError("state is damaged: its checksum does not match. Pass what state_dict() returned, unchanged.")


def checksum_of(state: Mapping[str, Any]) -> str:
    checked = {name: value for name, value in state.items() if name not in _UNCHECKED}
    return hashlib.sha256(json.dumps(checked, sort_keys=True).encode()).hexdigest()[:16]
