"""Sorts that give the same result on every machine, and take a fifth of the time of a stable `argsort`.

Each key is joined with its place in one integer. No two of those are equal, so NumPy's vectorised sort can be used.
"""

import numpy as np

from evenbatch._support.types import Codes, Floats, Ints


def order_of(keys: Ints | Codes) -> Ints:
    """A stable `argsort` of integers."""
    bits = len(keys).bit_length()
    if max(int(keys.max(initial=0)), -int(keys.min(initial=0))).bit_length() + bits > 62:
        return np.argsort(keys, kind="stable")
    joined: Ints = np.left_shift(keys, bits, dtype=np.int64)
    joined |= np.arange(len(keys), dtype=np.uint32)
    joined.sort()
    joined &= (1 << bits) - 1
    return joined


def ascending(values: Floats) -> Ints:
    """A stable `argsort` of floats, to seven digits."""
    scale = max(values.max(initial=0), -values.min(initial=0)) or 1
    bits = np.divide(values, scale, out=np.empty(len(values), np.float32)).view(np.int32)
    signs = bits >> 31  # a float's bits are a sign and a magnitude, and these steps make them two's complement
    bits &= 0x7FFFFFFF
    bits ^= signs
    bits -= signs
    return order_of(bits)


def numbered(keys: Ints) -> tuple[Ints, Ints]:
    """Number the distinct keys from the smallest up. Return each key's number, and the first place of each number."""
    if len(keys) and int(keys.max()) - int(least := keys.min()) < 2 * len(keys):  # count them, with no sort
        keys = keys - least
        firsts = np.full(keys.max() + 1, len(keys))
        np.minimum.at(firsts, keys, np.arange(len(keys)))
        used = firsts < len(keys)
        return (np.cumsum(used) - 1)[keys], firsts[used]
    order = order_of(keys)
    new = np.ones(len(keys), bool)
    new[1:] = np.diff(keys[order])
    numbers = np.empty(len(keys), np.int64)
    numbers[order] = np.cumsum(new) - 1
    return numbers, order[new]
