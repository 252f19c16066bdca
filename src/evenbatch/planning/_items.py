"""An item stands for a sample while it is moved about: one int64, with its size class above its index.

An item carries its class with it, so no pass needs to look a size up in an array as long as the dataset.
"""

from typing import TypeVar

import numpy as np

from evenbatch._support.kernels import each, in_place_kernel, inlined, kernel, spans
from evenbatch._support.random import draw, key_of, shuffle_between
from evenbatch._support.types import Codes, Flags, Floats, Ints
from evenbatch.planning._size_classes import SizeClasses

INDEX_BITS = 32
_SEGMENT = 1 << 15  # items that fit a core's cache
_MOST_SEGMENTS = 1 << 10  # scattering over more than this misses the cache too
_Items = TypeVar("_Items", int, np.int64, Ints)


@inlined
def item_of(size_class: _Items, index: _Items | int) -> _Items:
    return size_class << INDEX_BITS | index


@inlined
def class_of(item: _Items) -> _Items:
    return item >> INDEX_BITS


@inlined
def index_of(item: _Items) -> _Items:
    return item & (1 << INDEX_BITS) - 1


@inlined
def blank(size_class: _Items) -> _Items:
    """An item that has a class, and no sample yet."""
    return size_class << INDEX_BITS


def grouped(classes: SizeClasses, groups: Ints, key: int | None) -> Ints:
    """Return every item, ordered by its class's group, and shuffled within the group unless `key` is None.

    A large group is first scattered at random over small segments, which are then shuffled in cache. That is a uniform
    shuffle, in linear time, without the cache miss for each sample that one long shuffle takes.
    """
    samples = len(classes.codes)
    length = samples + 1 if key is None else max(_SEGMENT, samples // _MOST_SEGMENTS)
    segments = np.bincount(groups, classes.counts).astype(np.int64) // length + 1
    first = np.cumsum(segments) - segments
    ranges = np.column_stack([first[groups], segments[groups]])
    parts = list(enumerate(spans(samples, samples)))
    cursors = np.zeros((len(parts), segments.sum() + 8), np.int64)  # 8 keeps threads off each other's cache lines

    def scatter(items: Ints) -> None:
        each(lambda part: _scatter(classes.codes, *part[1], ranges, key or 0, cursors[part[0]], items), parts)

    scatter(np.empty(0, np.int64))
    bounds = np.concatenate([[0], np.cumsum(cursors.sum(axis=0))])
    cursors[:] = bounds[:-1] + np.cumsum(cursors, axis=0) - cursors
    items = np.empty(samples, np.int64)
    scatter(items)
    if key is not None:
        inner_key = key_of(key, "segments")
        cuts = [np.searchsorted(bounds, span) for _, span in parts]
        each(lambda cut: shuffle_between(items, bounds[cut[0] : cut[1] + 1], inner_key), cuts)
    return items


def shuffled(classes: SizeClasses, key: int) -> Ints:
    return grouped(classes, np.zeros(len(classes.counts), np.int64), key)


def refill(items: Ints, classes: SizeClasses, key: int | None, groups: Ints | None = None) -> None:
    """Give each place a sample of the class that it already has: in order, or drawn at random with a `key`.

    With `groups`, a place holds the number of a group of classes instead.
    """
    groups = np.arange(len(classes.counts)) if groups is None else groups
    counts = np.bincount(groups, classes.counts).astype(np.int64)
    _refill(items, grouped(classes, groups, key), np.cumsum(counts) - counts)


def totals(items: Ints, offsets: Ints, values: Floats, padded: Flags) -> Floats:
    """For each column of `values`, and each batch: count × largest if padded, and otherwise their sum."""
    out = np.empty((len(padded), len(offsets) - 1))
    each(lambda span: _totals(items, offsets, *span, values, padded, out), spans(len(offsets) - 1, len(items)))
    return out


def indices_in_order(items: Ints, offsets: Ints, order: Ints, whole_items: bool = False) -> tuple[Ints, Ints]:
    """Return the sample indices, or the whole items, and the offsets of the batches taken in `order`."""
    new_offsets = np.zeros(len(offsets), np.int64)
    np.cumsum(np.diff(offsets)[order], out=new_offsets[1:])
    indices, mask = np.empty(len(items), np.int64), -1 if whole_items else index_of(-1)
    each(
        lambda span: _copy(items, offsets, order[span[0] : span[1]], mask, indices[new_offsets[span[0]] :]),
        spans(len(order), len(items)),
    )
    return indices, new_offsets


@in_place_kernel
def _scatter(codes: Codes, start: int, stop: int, ranges: Ints, key: int, cursors: Ints, items: Ints) -> None:
    """Put each sample in one of its class's segments. With no `items` to write to, only count. Linear."""
    span = codes[start:stop]
    for place in range(len(span)):  # unsigned indices spare the checks for negative ones
        size_class = np.uint64(span[place])
        segment = np.uint64(ranges[size_class, 0] + draw(key, start + place, ranges[size_class, 1]))
        if len(items):
            items[np.uint64(cursors[segment])] = item_of(np.int64(size_class), start + place)
        cursors[segment] += 1


@in_place_kernel
def _refill(items: Ints, supply: Ints, cursors: Ints) -> None:
    for place in range(len(items)):
        size_class = class_of(items[place])
        items[place] = supply[cursors[size_class]]
        cursors[size_class] += 1


@in_place_kernel
def _totals(items: Ints, offsets: Ints, start: int, stop: int, values: Floats, padded: Flags, out: Floats) -> None:
    for batch in range(start, stop):
        members = items[offsets[batch] : offsets[batch + 1]]
        for column in range(len(padded)):
            total = 0.0
            if padded[column]:
                for place in range(len(members)):
                    total = max(total, values[np.uint64(class_of(members[place])), column])
                total *= len(members)
            else:
                for place in range(len(members)):
                    total += values[np.uint64(class_of(members[place])), column]
            out[column, batch] = total


@kernel  # which is vectorised
def _copy(items: Ints, offsets: Ints, order: Ints, mask: int, indices: Ints) -> None:
    filled = 0
    for batch in order:
        source, target = items[offsets[batch] : offsets[batch + 1]], indices[filled:]
        for place in range(len(source)):
            target[place] = source[place] & mask
        filled += len(source)
