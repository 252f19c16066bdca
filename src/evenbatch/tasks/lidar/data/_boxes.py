"""Boxes, the overlap of rotated rectangles, and non-maximum suppression.

A rectangle is a row of x, y, length, width and an anticlockwise angle.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.kernels import helper, kernel
from evenbatch._support.types import Flags, Floats, Ints


@dataclass(frozen=True)
class Detections:
    """One scan's boxes, in mmdet3d's order: by class, or by CenterPoint's task, and then by score.

    When more than `max_num` were found, they are by score alone.

    Attributes:
        labels: Each box's class name.
        scores: From 0 to 1.
        boxes: Rows of x, y and z at the middle of the bottom, length, width, height and yaw, in the LiDAR's frame.
            A model that gives velocities adds two columns for them, along x and y.
        pillars: How many pillars the scan has.
        points_kept: How many points are in them.
    """

    labels: list[str]
    scores: Floats
    boxes: Floats
    pillars: int
    points_kept: int


@dataclass(frozen=True)
class Boxes:
    """The labels or the results of one scan. `rows` are as in `Detections`, with no velocity."""

    names: list[str]
    rows: Floats
    scores: Floats


def footprints(boxes: Floats) -> Floats:
    """Each box's rectangle, as seen from above."""
    return np.ascontiguousarray(boxes[:, [0, 1, 3, 4, 6]])


def overlaps(boxes: Floats, others: Floats) -> dict[str, Floats]:
    """Each pair's IoU from above, as "bev", and by volume, as "3d"."""
    floor = intersections(footprints(boxes), footprints(others))
    upright = shared_lengths(boxes[:, 2], boxes[:, 2] + boxes[:, 5], others[:, 2], others[:, 2] + others[:, 5])
    return {
        "bev": iou(floor, boxes[:, 3:5].prod(1), others[:, 3:5].prod(1)),
        "3d": iou(floor * upright, boxes[:, 3:6].prod(1), others[:, 3:6].prod(1)),
    }


def shared_lengths(starts: Floats, ends: Floats, other_starts: Floats, other_ends: Floats) -> Floats:
    """The length that each pair of intervals shares."""
    return (np.minimum.outer(ends, other_ends) - np.maximum.outer(starts, other_starts)).clip(0)


def iou(shared: Floats, sizes: Floats, other_sizes: Floats) -> Floats:
    return shared / np.maximum(np.add.outer(sizes, other_sizes) - shared, 1e-30)


def raised(boxes: Floats, metres: float) -> Floats:
    moved = boxes.copy()
    moved[:, 2] += metres
    return moved


def centres_inside(boxes: Floats, bounds: Sequence[float]) -> Flags:
    """As seen from above. `bounds` has the least x, y and z, then the greatest."""
    return np.all((boxes[:, :2] > bounds[:2]) & (boxes[:, :2] < bounds[3:5]), axis=1)


def points_in(points: NDArray[np.float32], boxes: Floats) -> list[Ints]:
    """For each box, the numbers of the points inside it."""
    xs, found = np.ascontiguousarray(points[:, 0]), []
    for x, y, z, length, width, height, yaw in boxes:
        near = np.flatnonzero(np.abs(xs - np.float32(x)) < (length + width) / 2)
        (dx, dy, up), cos, sin = (points[near, :3] - (x, y, z)).T, math.cos(yaw), math.sin(yaw)
        above = (np.abs(dx * cos + dy * sin) < length / 2) & (np.abs(dy * cos - dx * sin) < width / 2)
        found.append(near[above & (up > 0) & (up < height)])
    return found


def wrapped(angles: Floats, share_below: float, period: float) -> Floats:
    """Into one period, of which `share_below` lies below zero."""
    return angles - np.floor(angles / period + share_below) * period


@kernel
def intersections(ones: Floats, others: Floats) -> Floats:
    """The area that each pair shares."""
    areas, scratch = np.zeros((len(ones), len(others))), np.empty((2, 16, 2))
    for one in range(len(ones)):
        for other in range(len(others)):
            areas[one, other] = _shared(ones[one], others[other], scratch)
    return areas


@kernel
def suppress(boxes: Floats, most_overlap: float, most: int) -> Ints:
    """Of boxes that come best first, keep each whose IoU with those kept is not too high. It costs boxes × `most`."""
    kept, count, scratch = np.empty(min(most, len(boxes)), np.int64), 0, np.empty((2, 16, 2))
    for at in range(len(boxes)):
        if count == most:
            break
        box = boxes[at]
        for better in kept[:count]:
            area = _shared(boxes[better], box, scratch)
            if area > most_overlap * (box[2] * box[3] + boxes[better, 2] * boxes[better, 3] - area):
                break
        else:
            kept[count] = at
            count += 1
    return kept[:count]


@helper
def _shared(one: Floats, other: Floats, scratch: Floats) -> float:
    """Move to the frame of `one`, where its sides lie along the axes, and cut `other` by each side in turn."""
    dx, dy = other[0] - one[0], other[1] - one[1]
    reach = (one[2] + one[3] + other[2] + other[3]) / 2
    if not (min(one[2], one[3], other[2], other[3]) > 0 and dx * dx + dy * dy < reach * reach):
        return 0.0
    cos, sin = math.cos(one[4]), math.sin(one[4])
    x, y = dx * cos + dy * sin, dy * cos - dx * sin
    cos, sin = math.cos(other[4] - one[4]), math.sin(other[4] - one[4])
    for corner in range(4):
        along, across = other[2] * (0.5 if corner in (0, 3) else -0.5), other[3] * (0.5 if corner < 2 else -0.5)
        scratch[0, corner, 0], scratch[0, corner, 1] = x + along * cos - across * sin, y + along * sin + across * cos
    corners = 4
    for side in range(4):
        axis = side % 2
        corners = _cut(scratch[axis], corners, scratch[1 - axis], axis, 1.0 if side < 2 else -1.0, one[2 + axis] / 2)
    twice = 0.0
    for corner in range(corners):
        after = (corner + 1) % corners
        twice += scratch[0, corner, 0] * scratch[0, after, 1] - scratch[0, after, 0] * scratch[0, corner, 1]
    return abs(twice) / 2


@helper
def _cut(polygon: Floats, corners: int, out: Floats, axis: int, sign: float, limit: float) -> int:
    """Write the part of `polygon` where sign × its coordinate is within `limit`. Return its count of corners."""
    count = 0
    for corner in range(corners):
        after = (corner + 1) % corners
        here, there = limit - sign * polygon[corner, axis], limit - sign * polygon[after, axis]
        if here >= 0 and count < len(out):
            out[count, 0], out[count, 1] = polygon[corner, 0], polygon[corner, 1]
            count += 1
        if here * there < 0 and count < len(out):
            for value in range(2):
                start = polygon[corner, value]
                out[count, value] = start + (polygon[after, value] - start) * here / (here - there)
            count += 1
    return count
