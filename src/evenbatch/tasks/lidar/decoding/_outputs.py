"""What either kind of head gives for a scan."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.types import Floats, Ints
from evenbatch.tasks.lidar.config._internal import Anchors, Centres

_BLOCKS_A_BOX = 16
_Array = TypeVar("_Array")  # NumPy's or PyTorch's


class Head(NamedTuple, Generic[_Array]):
    """A cell has a box for each anchor, or for each task. Boxes are numbered by row, column and then that."""

    shape: tuple[int, int]
    logits: _Array  # (anchors, classes), or with tasks (cells, classes)
    at: Callable[[_Array], tuple[_Array, _Array]]  # for some boxes, their values and the two for their direction


ArrayHead = Head[NDArray[Any]]


class Chosen(NamedTuple):
    classes: Ints
    scores: Floats
    boxes: Floats


def head_of(maps: Sequence[Any], settings: Anchors | Centres) -> Head[Any]:
    """Take one scan's three maps, as arrays or tensors, each of shape (channels, rows, columns)."""
    if (channels := list(map(len, maps))) != (wanted := list(settings.channels)):
        raise ValueError(f"The model gives {channels} channels, but the config needs {wanted}. Pass its own config.")
    classes, boxes, directions = maps
    _, rows, columns = classes.shape
    count = len(settings)

    def at(numbers: Any) -> tuple[Any, Any]:
        cells, places = numbers // count, numbers % count
        codes, turns = (part.reshape(count, -1, rows * columns)[places, :, cells] for part in (boxes, directions))
        return codes, turns

    by_cell = classes.reshape(-1, rows * columns).T
    return Head((rows, columns), by_cell.reshape(-1, settings.classes), at)


def scores_of(logits: NDArray[Any]) -> Floats:
    """The sigmoid, in a form that cannot overflow."""
    return np.exp(-np.logaddexp(0, -logits.astype(float)))


def best_of(logits: NDArray[Any], least_score: float, most: int | None) -> Ints:
    """The places of up to `most` logits whose scores are over `least_score`, best first. Ties go by place."""
    with np.errstate(divide="ignore"):
        least = float(np.log(least_score) - np.log1p(-least_score))
    places = np.flatnonzero(logits > least)
    if most is not None and len(places) > _BLOCKS_A_BOX * most:
        # An empty grid has many equal logits, on which `np.partition` is slow. The best blocks' maxima bound the rest.
        maxima = np.fmax.reduceat(logits, np.arange(0, len(logits), len(logits) // (_BLOCKS_A_BOX * most)))
        if (bound := -np.sort(-maxima)[most - 1]) > least:
            places = np.concatenate([np.flatnonzero(logits > bound), np.flatnonzero(logits == bound)[:most]])
    return places[np.argsort(-logits[places], kind="stable")][:most]
