"""What either kind of head gives for a scan, whether PyTorch or an exported file ran it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from evenbatch._support.types import Floats, Ints
from evenbatch.tasks.lidar.config._internal import Anchors, Centres


class Head(NamedTuple):
    """A cell has a box for each anchor, or for each task. Boxes are numbered by row, column and then that."""

    shape: tuple[int, int]
    logits: Tensor  # (anchors, classes), or with tasks (cells, classes)
    at: Callable[[Tensor], tuple[Tensor, Tensor]]  # for some boxes, their values and the two for their direction


class Chosen(NamedTuple):
    classes: Ints
    scores: Floats
    boxes: Floats


def head_of(maps: Sequence[Tensor], settings: Anchors | Centres) -> Head:
    """Take one scan's three maps, each of shape (channels, rows, columns)."""
    classes, boxes, directions = maps
    if (channels := list(map(len, maps))) != (wanted := list(settings.channels)):
        raise ValueError(f"The model gives {channels} channels, but the config needs {wanted}. Pass its own config.")

    def at(numbers: Tensor) -> tuple[Tensor, Tensor]:
        count = len(settings)
        codes, turns = (
            own_values(one.flatten(1)[:, numbers // count].T, numbers, count) for one in (boxes, directions)
        )
        return codes, turns

    return Head((classes.shape[1], classes.shape[2]), classes.permute(1, 2, 0).reshape(-1, settings.classes), at)


def own_values(rows: Tensor, numbers: Tensor, count: int) -> Tensor:
    """Each box's row has the values of all `count` boxes of its cell. Keep its own."""
    return rows.unflatten(1, (count, -1))[torch.arange(len(numbers), device=numbers.device), numbers % count]
