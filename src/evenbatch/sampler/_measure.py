"""A sample's size, where the user gave no function for it: what it occupies in a batch, if that is plain."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Number
from typing import Any

_LONGEST_MEAN_WORD = 24  # characters
_MOST_CHANNELS, _MOST_FEATURES = 8, 8192  # fewer rows that are wider than this are a waveform, and not frames


def size_of(sample: Any) -> int:
    """The length of a text, of ids or of frames. Nested ids, such as multiple choices, are rows × the longest."""
    if isinstance(sample, str | bytes):
        return len(sample)
    if isinstance(sample, list | tuple):
        return _sequence_size(sample)
    return _array_size(sample) if getattr(sample, "ndim", 1) > 1 else length_of(sample)


def length_of(sample: Any) -> int:
    """`len`, but for a dict, whose keys nobody means to count."""
    if type(sample) is not list and isinstance(sample, Mapping):
        raise TypeError(
            "The sample is a dict, whose len is its number of keys. Pass size=, such as "
            'size=lambda sample: len(sample["input_ids"]).'
        )
    return len(sample)


def _sequence_size(parts: Sequence[Any]) -> int:
    if not parts or (_is_number(parts[0]) and _is_number(parts[-1])):
        return len(parts)
    if all(isinstance(part, str) for part in parts):
        if isinstance(parts, list) and _are_words(parts):
            return len(parts)
        raise _ambiguous(f"holds {len(parts)} texts", "sum(map(len, sample))")
    if not all(isinstance(part, list | tuple) or getattr(part, "ndim", 0) for part in parts):
        kinds = " and ".join(sorted({type(part).__name__ for part in parts}))
        raise _ambiguous(f"is a {type(parts).__name__} of {kinds}", "len(sample[0])")
    if all(_holds_ids(part) for part in parts):
        return len(parts) * max(map(size_of, parts))
    if isinstance(parts, list) and all(len(part) == len(parts[0]) and _is_number(part[0]) for part in parts):
        return _frames((len(parts), len(parts[0])))
    raise _ambiguous(f"has {len(parts)} parts", "len(sample[0])")


def _array_size(array: Any) -> int:
    return math.prod(array.shape) if _holds_ids(array) else _frames(tuple(array.shape))


def _frames(shape: tuple[int, ...]) -> int:
    if len(shape) > 2 or (shape[0] <= _MOST_CHANNELS and shape[1] > _MOST_FEATURES):
        raise _ambiguous(f"has shape {shape}", "sample.shape[-1]")
    return shape[0]


def _is_number(value: Any) -> bool:
    return type(value) is int or isinstance(value, Number) or getattr(value, "ndim", None) == 0


def _holds_ids(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not value or _holds_ids(value[0])
    return isinstance(value, Integral) or "int" in str(getattr(value, "dtype", ""))


def _are_words(texts: Sequence[str]) -> bool:
    short = sum(map(len, texts)) <= _LONGEST_MEAN_WORD * len(texts)
    return short and not any(" " in text.strip() for text in texts)


def _ambiguous(what: str, example: str) -> TypeError:
    return TypeError(
        f"The sample {what}, so its len may not be its size. Pass size=, such as size=lambda sample: {example}, or "
        "size=len if that is right."
    )
