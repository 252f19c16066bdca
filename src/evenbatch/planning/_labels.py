"""Number the labels that users give their samples, such as buckets and prompts."""

from collections import defaultdict
from itertools import count
from typing import Any

import numpy as np

from evenbatch._support.types import Ints
from evenbatch.planning._sorting import numbered, order_of


def label_codes(name: str, labels: Any, samples: int) -> Ints:
    """Number the labels in the order in which they first appear, so that their type does not matter."""
    remedy = "Pass a number, a string or a shape for each sample."
    if isinstance(labels, str | bytes | dict | set) or not hasattr(labels, "__len__"):
        raise TypeError(f"{name} is a {type(labels).__name__}. {remedy}")
    if hasattr(labels, "__array__"):
        labels = np.atleast_1d(np.asarray(labels))
    if len(labels) != samples:
        raise ValueError(f"{name} has {len(labels):,} labels, and sizes has {samples:,} samples. {remedy}")
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "iub" and labels.size:
        return _integer_codes(labels.reshape(samples, -1).astype(np.int64))

    labels = labels.tolist() if isinstance(labels, np.ndarray) else labels
    try:
        codes, distinct = _hashed_codes(labels)
    except TypeError:
        distinct = None
    if distinct is None or any(map(_holds_tensor, distinct)):
        try:
            codes, distinct = _hashed_codes(map(_plain, labels))
        except TypeError as error:
            raise TypeError(f"{name} holds a label that cannot be compared ({error}). {remedy}") from None
    for code, label in enumerate(distinct):
        if label != label:
            raise ValueError(f"{name}[{int(np.argmax(codes == code))}] is {label}, which equals no label. {remedy}")
    return codes


def _integer_codes(table: Ints) -> Ints:
    codes, firsts = numbered(table[:, 0])
    for column in table.T[1:]:
        codes, firsts = numbered(numbered(column)[0] * len(firsts) + codes)
    return order_of(order_of(firsts))[codes]


def _hashed_codes(labels: Any) -> tuple[Ints, Any]:
    numbers: defaultdict[Any, int] = defaultdict(count().__next__)
    return np.fromiter(map(numbers.__getitem__, labels), np.int64), list(numbers)


def _holds_tensor(label: Any) -> bool:
    """A tensor hashes by its identity, so equal ones would be different labels."""
    if isinstance(label, tuple):
        return any(map(_holds_tensor, label))
    return hasattr(label, "tolist") and not isinstance(label, np.generic)


def _plain(label: Any) -> Any:
    label = label.tolist() if hasattr(label, "tolist") else label
    return tuple(map(_plain, label)) if isinstance(label, list | tuple) else label
