"""How every sampler's state is written and checked. docs/formats.md specifies it, so it must not change.

A state is JSON with a kind, a format number and a checksum. Its arrays are text.
"""

import base64
import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from evenbatch._support.types import Flags, Ints

Kind = Literal["epoch", "mixture", "stream"]
FORMAT = 2
_MOST_BYTES = 1 << 30  # of one array, decompressed
_NAMES = {"epoch": "an epoch's", "mixture": "a mixture's", "stream": "a stream's"}
# A stream's sources choose what their own states hold, and the recent targets have a checksum of their own.
_UNCHECKED = ("checksum", "source_states", "recent_targets")


def kind_of_state(state: Any) -> str | None:
    """None if it is no sampler's. An epoch's state does not name its kind."""
    if not isinstance(state, Mapping) or "format" not in state:
        return None
    return str(state.get("kind", "epoch"))


def sealed(kind: Kind, fields: Mapping[str, Any]) -> dict[str, Any]:
    state = {**fields, "kind": kind, "format": FORMAT}
    return state | {"checksum": checksum_of(state)}


def check_header(state: Any, kind: Kind) -> None:
    if (given := kind_of_state(state)) is None:
        raise ValueError("state has no format number, so it is not a sampler's. Pass what state_dict() returned.")
    if given != kind:
        raise ValueError(
            f"state is {_NAMES.get(given, repr(given))}, and not {_NAMES[kind]}. Resume with the data that it had, or "
            "start without a state."
        )
    if state["format"] not in range(1, FORMAT + 1):
        raise ValueError(
            f"state has format {state['format']!r}, and this release reads up to {FORMAT}. Upgrade evenbatch."
        )


def check_checksum(fields: Mapping[str, Any]) -> None:
    """Call it inside `decoding`."""
    if fields["checksum"] != checksum_of(fields):
        raise ValueError("its checksum does not match")


@contextmanager
def decoding() -> Iterator[None]:
    """Whatever goes wrong inside is damage to the state."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, zlib.error) as error:
        reason = str(error) if type(error) is ValueError else repr(error)
        raise ValueError(f"state is damaged: {reason}. Pass what state_dict() returned, unchanged.") from None


def checksum_of(state: Mapping[str, Any]) -> str:
    checked = {name: value for name, value in state.items() if name not in _UNCHECKED}
    return hashlib.sha256(json.dumps(checked, sort_keys=True).encode()).hexdigest()[:16]


def text_of(array: NDArray[Any]) -> str:
    """Its bytes in base 64, with flags eight to a byte."""
    return base64.b64encode((np.packbits(array) if array.dtype == bool else array).data).decode()


def numbers_in(text: str, dtype: DTypeLike) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text, validate=True), dtype)


def flags_in(text: str, count: int | None = None) -> Flags:
    """`count` flags, or else those up to the last that is set."""
    packed = numbers_in(text, np.uint8)
    if count is not None and len(packed) != (count + 7) // 8:
        raise ValueError(f"a set of {count} samples has {len(packed)} bytes")
    flags = np.unpackbits(packed, count=count).view(bool)
    return trimmed(flags) if count is None else flags


def trimmed(flags: Flags) -> Flags:
    return flags[: len(flags) - int(flags[::-1].argmax())] if flags.any() else flags[:0]


def compressed(array: NDArray[Any]) -> str:
    return base64.b64encode(zlib.compress(array.tobytes())).decode()


def decompressed(text: str, dtype: DTypeLike) -> NDArray[Any]:
    stream = zlib.decompressobj()
    data = stream.decompress(base64.b64decode(text, validate=True), _MOST_BYTES)
    if not stream.eof:
        raise ValueError(f"an array is cut short, or is over the limit of {_MOST_BYTES:,} bytes")
    return np.frombuffer(data, dtype)


def compressed_ints(values: ArrayLike) -> str:
    """Their differences, which repeat where the numbers follow a pattern."""
    return compressed(np.diff(np.asarray(values, np.int64), prepend=0).astype("<i8"))


def ints_in(text: str) -> Ints:
    return np.cumsum(decompressed(text, "<i8"), dtype=np.int64)
