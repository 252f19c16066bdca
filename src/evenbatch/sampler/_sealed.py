"""What the states of mixtures and streams share: a kind, a format number and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

_UNCHECKED = ("checksum", "source_states")  # A stream's sources choose what their own states hold.


def sealed(kind: str, version: int, fields: Mapping[str, Any]) -> dict[str, Any]:
    state = {"kind": kind, "format": version, **fields}
    return state | {"checksum": _checksum(state)}


def check_seal(state: Any, kind: str, version: int) -> None:
    if not isinstance(state, Mapping) or state.get("kind") != kind:
        raise ValueError(f"state is not a {kind}'s. Pass what a {kind}'s state_dict() returned, or start without one.")
    if state.get("format") != version:
        raise ValueError(
            f"state has format {state.get('format')!r}, and this release reads {version}. Upgrade evenbatch."
        )
    try:
        intact = state.get("checksum") == _checksum(state)
    except TypeError:
        intact = False
    if not intact:
        raise ValueError("state is damaged: its checksum does not match. Pass what state_dict() returned, unchanged.")


def _checksum(state: Mapping[str, Any]) -> str:
    checked = {name: value for name, value in state.items() if name not in _UNCHECKED}
    return hashlib.sha256(json.dumps(checked, sort_keys=True).encode()).hexdigest()[:16]
