"""The boxes that CenterPoint's outputs stand for: those at each task's best cells."""

from itertools import accumulate, pairwise

import numpy as np

from evenbatch._support.types import Flags, Floats, Ints
from evenbatch.tasks.lidar.config._internal import Centres, Selection
from evenbatch.tasks.lidar.data._internal import footprints, suppress
from evenbatch.tasks.lidar.decoding._outputs import ArrayHead, Chosen, best_of, scores_of


def best_centres(head: ArrayHead, centres: Centres, rule: Selection) -> Chosen:
    """By task, and then by score."""
    by_task = []
    for task, (first, stop) in enumerate(pairwise(accumulate(centres.tasks, initial=0))):
        logits = head.logits[:, first:stop].ravel()
        places = best_of(logits, rule.least_score, rule.candidates)
        scores, (cells, classes) = scores_of(logits[places]), np.divmod(places, stop - first)
        boxes, kept = np.zeros((0, centres.values)), np.zeros(0, np.int64)
        while len(boxes) < len(cells) and len(kept) < rule.most_boxes:  # a worse box never suppresses a better one
            boxes = np.vstack([boxes, _decoded(head, centres, task, cells[len(boxes) :][: 2 * rule.most_boxes])])
            kept = _kept(boxes, rule, task)
        kept = kept[_inside(boxes[kept], rule.bounds[-1])]
        boxes[:, 2] -= boxes[:, 5] / 2
        by_task.append((first + classes[kept], scores[kept], boxes[kept]))
    return Chosen(*map(np.concatenate, zip(*by_task, strict=True)))


def _decoded(head: ArrayHead, centres: Centres, task: int, cells: Ints) -> Floats:
    """Here z is still that of a box's centre."""
    codes, turns = (part.astype(float) for part in head.at(cells * len(centres) + task))
    place = (np.column_stack(np.divmod(cells, head.shape[1])[::-1]) + codes[:, :2]) * centres.cell + centres.origin
    sizes = np.exp(np.minimum(codes[:, 3:6], 80)) if centres.logarithmic else codes[:, 3:6]
    return np.column_stack([place, codes[:, 2], sizes, np.arctan2(turns[:, 0], turns[:, 1]), codes[:, 6:]])


def _kept(boxes: Floats, rule: Selection, task: int) -> Ints:
    near = np.flatnonzero(_inside(boxes, rule.bounds[0]))[: rule.most_compared]
    if rule.distances is None:
        return near[suppress(footprints(boxes[near]), rule.most_overlap, rule.most_boxes)]
    return near[_apart(boxes[near, :2], rule.distances[task], rule.most_boxes)]


def _inside(boxes: Floats, bounds: tuple[float, ...]) -> Flags:
    return np.all((boxes[:, :3] >= bounds[:3]) & (boxes[:, :3] <= bounds[3:]), axis=1)


def _apart(places: Floats, squared: float, most: int) -> list[int]:
    """Of places that come best first, keep each that is not near one that was kept.

    mmdet3d calls the limit a radius, but compares it with the square of the distance.
    """
    kept: list[int] = []
    left = np.arange(len(places))
    while len(left) and len(kept) < most:
        kept.append(left[0])
        left = left[1:][np.square(places[left[1:]] - places[left[0]]).sum(axis=1) > squared]
    return kept
