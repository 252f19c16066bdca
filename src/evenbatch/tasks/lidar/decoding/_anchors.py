"""Anchors, and the boxes that a head's outputs stand for.

A box is x, y and z at the middle of its bottom, length, width, height and yaw. Anchors are numbered by row, column,
size and rotation. Only those that are needed are ever made.
"""

import math
from functools import reduce

import numpy as np

from evenbatch._support.types import Floats, Ints
from evenbatch.tasks.lidar.config._internal import Anchors, Selection
from evenbatch.tasks.lidar.data._internal import footprints, suppress, wrapped
from evenbatch.tasks.lidar.decoding._outputs import ArrayHead, Chosen, best_of, scores_of


def centres(anchors: Anchors, axis: int, cells: int) -> Floats:
    """Where each size's anchors lie along an axis: (sizes, cells)."""
    ranges = np.array(anchors.ranges)
    first, last = ranges[:, axis, None], ranges[:, axis + 3, None]
    if anchors.aligned:
        return first + (last - first) * (np.arange(cells) + (0 if anchors.on_corners else 0.5)) / cells
    return first + (last - first) * np.arange(cells) / max(cells - 1, 1)


def anchors_at(anchors: Anchors, shape: tuple[int, int], numbers: Ints) -> Floats:
    row, column, size, rotation = np.unravel_index(numbers, (*shape, len(anchors.sizes), len(anchors.rotations)))
    place = centres(anchors, 0, shape[1])[size, column], centres(anchors, 1, shape[0])[size, row]
    height = centres(anchors, 2, 1)[size, 0]
    return np.column_stack([*place, height, np.array(anchors.sizes)[size], np.array(anchors.rotations)[rotation]])


def encode(anchors: Floats, boxes: Floats) -> Floats:
    shift = boxes[:, :3] - anchors[:, :3]
    shift[:, 2] += (boxes[:, 5] - anchors[:, 5]) / 2
    return np.column_stack([shift / _units(anchors), np.log(boxes[:, 3:6] / anchors[:, 3:6]), (boxes - anchors)[:, 6]])


def decode(anchors: Floats, codes: Floats) -> Floats:
    sizes = anchors[:, 3:6] * np.exp(np.minimum(codes[:, 3:6], 80))
    place = anchors[:, :3] + codes[:, :3] * _units(anchors)
    place[:, 2] += (anchors[:, 5] - sizes[:, 2]) / 2
    return np.column_stack([place, sizes, anchors[:, 6] + codes[:, 6], codes[:, 7:]])  # anchors stand still


def best_anchors(head: ArrayHead, anchors: Anchors, rule: Selection) -> Chosen:
    """Decode the best anchors, and suppress overlaps within each class."""
    best = reduce(np.maximum, head.logits.T)  # `max` is several times slower along so short an axis
    numbers = best_of(best, rule.least_score, rule.candidates)
    scores, (codes, directions) = scores_of(head.logits[numbers]), head.at(numbers)
    boxes = decode(anchors_at(anchors, head.shape, numbers), codes.astype(float))
    flat = footprints(boxes) * [1, 1, 1, 1, rule.rotated]

    by_class = []
    for class_scores in scores.T:
        order = np.argsort(-class_scores, kind="stable")[: np.count_nonzero(class_scores > rule.least_score)]
        by_class.append(order[suppress(flat[order], rule.most_overlap, rule.most_boxes + 1)])
    kept, labels = np.concatenate(by_class), np.repeat(np.arange(len(by_class)), list(map(len, by_class)))
    if len(kept) > rule.most_boxes:
        order = np.argsort(-scores[kept, labels], kind="stable")[: rule.most_boxes]
        kept, labels = kept[order], labels[order]

    half_turn = wrapped(boxes[:, 6] - anchors.direction_offset, anchors.direction_limit, math.pi)
    boxes[:, 6] = half_turn + anchors.direction_offset + math.pi * directions.argmax(axis=1)
    return Chosen(labels, scores[kept, labels], boxes[kept])


def _units(anchors: Floats) -> Floats:
    diagonal = np.hypot(anchors[:, 3], anchors[:, 4])
    return np.column_stack([diagonal, diagonal, anchors[:, 5]])
