"""mmdet3d's `ObjectSample`: paste labelled objects of other scans into a scan, wherever they meet no other box.

mmdet3d cuts the objects out beforehand, into files. Here they are cut from the training scans and kept in memory.
"""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from evenbatch._support.types import Floats, Ints
from evenbatch.tasks.lidar.data._boxes import footprints, intersections, points_in
from evenbatch.tasks.lidar.data._scans import Points


class Cutout(NamedTuple):
    """One labelled object, where it stood in its own scan."""

    box: Floats
    points: Points
    frame: int  # that scan's number


class Database(NamedTuple):
    cutouts: Mapping[int, Sequence[Cutout]]  # by the number of their class
    wanted: Mapping[int, int]  # how many objects of each class a scan is filled up to, in the order of pasting
    rate: float

    def without(self, frames: Container[int]) -> "Database":
        kept = {
            number: [cutout for cutout in cutouts if cutout.frame not in frames]
            for number, cutouts in self.cutouts.items()
        }
        return self._replace(cutouts=kept)


def pasted(
    points: Points, boxes: Floats, classes: Ints, database: Database, ground: Floats | None, rng: np.random.Generator
) -> tuple[Points, Floats, Ints]:
    """`ground` is a plane to stand the objects on, as a unit normal that points up, and an offset."""
    own, new = len(boxes), list[Points]()
    for number, wanted in database.wanted.items():
        cutouts = database.cutouts[number]
        count = min(round(database.rate * (wanted - np.count_nonzero(classes == number))), len(cutouts))
        if count > 0:
            kept = _free([cutouts[at] for at in rng.choice(len(cutouts), count, replace=False)], boxes)
            boxes = np.vstack([boxes, *(cutout.box for cutout in kept)])
            classes, new = np.append(classes, np.full(len(kept), number)), [*new, *(one.points.copy() for one in kept)]
    if ground is not None:
        for box, inside in zip(boxes[own:], new, strict=True):
            above = box[:3] @ ground[:3] + ground[3]
            box[2] -= above
            inside[:, 2] -= above
    covered = np.concatenate([np.zeros(0, np.int64), *points_in(points, boxes[own:])])
    return np.concatenate([*new, np.delete(points, covered, axis=0)]), boxes, classes


def _free(drawn: list[Cutout], boxes: Floats) -> list[Cutout]:
    """In turn, drop each that meets a box of the scan, or another that has not been dropped."""
    shapes = footprints(np.vstack([*(cutout.box for cutout in drawn), boxes]))
    meets, present = intersections(shapes[: len(drawn)], shapes) > 0, np.ones(len(shapes), bool)
    for at, row in enumerate(meets):
        row[at] = False
        present[at] = not (row & present).any()
    return [cutout for cutout, kept in zip(drawn, present, strict=False) if kept]
