"""Arrays as text, for the states that are saved as JSON. docs/formats.md specifies it, so it must not change."""

import base64
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from evenbatch._support.types import Flags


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
