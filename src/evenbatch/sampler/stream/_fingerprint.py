"""Know samples by their content: to see that two ranks or workers have the same ones, or that a resume does not."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Number
from os import PathLike
from typing import Any

import numpy as np

_DEEPEST = 8  # levels of nesting
_LEAST_SHARED = 16  # samples in another order, as fewer may be chance


def fingerprint(sample: Any) -> bytes | None:
    """A hash of the texts, numbers and arrays in a sample. It is None if the sample holds none."""
    content = _content(sample, _DEEPEST)
    return None if content is None else hashlib.sha256(content).digest()[:8]


def field_hashes(samples: Sequence[Any]) -> dict[str, str]:
    """A hash of each field that tells these samples apart. One may stay the same where another is augmented."""
    fields = [_fields(sample) for sample in samples]
    hashes = {}
    for name in fields[0] if fields else ():
        column = [fingerprint(sample.get(name)) or b"" for sample in fields]
        if len(set(column)) > 1:
            hashes[str(name)] = hashlib.sha256(b"".join(column)).hexdigest()[:16]
    return hashes


def share_a_field(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Whether two results of `field_hashes` agree in some field."""
    return bool(first.items() & second.items())


def same_samples(first: Sequence[bytes | None], second: Sequence[bytes | None]) -> bool:
    """Whether two runs of fingerprints share more than the duplicates within each can explain."""
    count = min(len(first), len(second))
    first, second = first[:count], second[:count]
    if first == second:
        return len(set(first) - {None}) > 1
    counts = [Counter(filter(None, prints)) for prints in (first, second)]
    shared = len(counts[0].keys() & counts[1].keys())
    duplicates = sum(counter.total() - len(counter) for counter in counts)
    return shared >= max(_LEAST_SHARED, count / 4, 4 * duplicates)


def _fields(sample: Any) -> Mapping[Any, Any]:
    if isinstance(sample, Mapping):
        return sample
    if isinstance(sample, tuple) and len(sample) <= _DEEPEST:
        return dict(enumerate(sample))
    return getattr(sample, "__dict__", None) or {"": sample}


def _content(value: Any, depth: int) -> bytes | None:
    if isinstance(value, bytes):
        return value
    if isinstance(value, str | Number | PathLike):
        return str(value).encode(errors="surrogatepass")
    if hasattr(value, "detach"):  # a tensor, perhaps of a type that NumPy lacks
        tensor = value.detach().cpu().to_dense()
        return bytes((tensor.float() if tensor.is_floating_point() else tensor).numpy().tobytes())
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        return _content(array.tolist(), depth) if array.dtype.hasobject else array.tobytes()
    if not depth:
        return None
    if isinstance(value, list | tuple) and set(map(type, value)) <= {int, float}:
        return repr(list(value)).encode()
    if isinstance(value, list | tuple):
        parts = list(value)
    else:
        named = value if isinstance(value, Mapping) else _public_attributes(value)
        parts = [named[name] for name in sorted(named, key=str)]
    contents = [content for part in parts if (content := _content(part, depth - 1)) is not None]
    return b"\0".join(contents) if contents else None


def _public_attributes(value: Any) -> dict[str, Any]:
    return {name: part for name, part in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
