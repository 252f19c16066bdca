"""First-fit decreasing for samples with several sizes, at about log(classes) steps a sample.

Filling one bin at a time, always with the first sample left that fits, gives the same bins as first fit does. That
sample is found in a binary tree whose leaves are the classes in Z-order, so that each node covers a small box of sizes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.kernels import helper, in_place_kernel
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._items import blank
from evenbatch.planning._sorting import ascending, order_of
from evenbatch.planning.packed._instance import Instance

_VISITS = 2048  # nodes that a search may open. Only many dimensions come near it


class FirstFit:
    def __init__(self, instance: Instance, counts: Ints) -> None:
        self._limits, self._counts = instance.limits, counts
        sizes = np.ascontiguousarray(instance.sizes[:-1, :-1].T)
        self.shares = sizes / self._limits[:, None]  # (columns, classes), of each limit
        bits = max(1, (len(counts).bit_length() + 4) // len(self._limits))
        cells = (sizes / np.maximum(sizes.max(axis=1), 1e-300)[:, None] * ((1 << bits) - 1)).astype(np.int64)
        code = np.zeros(len(counts), np.int64)
        for bit in reversed(range(bits)):
            for column in cells:
                code = code << 1 | column >> bit & 1
        leaves = 1 << (len(counts) - 1).bit_length()
        self._leaf = np.empty(len(counts), np.int64)
        self._leaf[order_of(code)] = leaves + np.arange(len(counts))
        self._least = np.column_stack([_tree_of_minima(self._leaf, column, np.inf) for column in sizes])

    def packed(self, weights: Floats) -> tuple[Ints, Ints]:
        """Take the classes from the largest weight down. Return items that hold only a class, and the bins' offsets."""
        order = ascending(-weights)
        leaf, samples = self._leaf[order], int(self._counts.sum())
        first = _tree_of_minima(leaf, np.arange(len(order)), len(order))
        places, offsets = np.empty(samples, np.int64), np.zeros(samples + 1, np.int64)
        scratch = np.empty(len(self._limits)), np.empty(64, np.int64)
        bins = _pack(self._least, first, leaf, self._counts[order], self._limits, *scratch, places, offsets)
        return blank(order[places]), offsets[: bins + 1].copy()


def _tree_of_minima(leaf: Ints, values: NDArray[Any], nothing: float) -> NDArray[Any]:
    """Node k has the children 2k and 2k + 1, and the root is 1."""
    level = 1 << (len(leaf) - 1).bit_length()
    tree = np.full(2 * level, nothing, values.dtype)
    tree[leaf] = values
    while level := level // 2:
        np.minimum(tree[2 * level : 4 * level : 2], tree[2 * level + 1 : 4 * level : 2], out=tree[level : 2 * level])
    return tree


@in_place_kernel
def _pack(
    least: Floats,
    first: Ints,
    leaf: Ints,
    left: Ints,
    limits: Floats,
    room: Floats,
    stack: Ints,
    places: Ints,
    offsets: Ints,
) -> int:
    """A class is known by its place in the order. A node holds its `least` sizes and its `first` class left."""
    bins = filled = 0
    while filled < len(places):
        for column in range(len(limits)):
            room[column] = limits[column]
        while True:
            place = _first_that_fits(least, first, leaf, room, stack)
            if place == len(leaf):
                break
            node = leaf[place]
            while left[place] and _fits(least, node, room):
                for column in range(len(limits)):
                    room[column] -= least[node, column]
                places[filled] = place
                left[place] -= 1
                filled += 1
            if not left[place]:
                first[node] = len(leaf)
                while node > 1 and first[node >> 1] == place:
                    first[node >> 1] = min(first[node], first[node ^ 1])
                    node >>= 1
        bins += 1
        offsets[bins] = filled
    return bins


@helper
def _first_that_fits(least: Floats, first: Ints, leaf: Ints, room: Floats, stack: Ints) -> int:
    """Branch and bound, trying the child with the earlier class first. Returns `len(leaf)` if nothing fits."""
    best, depth, visits = len(leaf), 1, 0
    stack[0] = 1
    while depth and visits < _VISITS:
        depth -= 1
        node = stack[depth]
        if first[node] < best and _fits(least, node, room):
            visits += 1
            if _fits(least, leaf[first[node]], room):
                best = first[node]
            else:
                earlier = 2 * node + (first[2 * node + 1] < first[2 * node])
                stack[depth], stack[depth + 1] = earlier ^ 1, earlier
                depth += 2
    return best


@helper
def _fits(least: Floats, node: int, room: Floats) -> bool:
    fits = True
    for column in range(len(room)):
        fits &= least[node, column] <= room[column]
    return fits
