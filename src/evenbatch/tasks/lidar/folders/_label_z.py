"""Tools differ on whether a label's z is its box's bottom or its centre. With the wrong one, no box matches in 3D."""

from collections.abc import Iterable, Sequence

import numpy as np

from evenbatch._support.types import Floats
from evenbatch.tasks.lidar.data._internal import Boxes, Doubt, Points, overlaps, points_in, refuse_or_warn
from evenbatch.tasks.lidar.folders._frames import Frame

_FEWEST_POINTS, _FEWEST_PAIRS = 20, 3
_FEWEST_BOXES, _MOST_EMPTY = 5, 0.8  # a far or hidden object may have no point


def check_hold_points(frame: Frame, scans: Iterable[tuple[Points, Floats]]) -> None:
    """Labels in another frame than their scans would teach a model to find empty space."""
    empty = [not len(inside) for points, boxes in scans if len(points) for inside in points_in(points, boxes)]
    if len(empty) >= _FEWEST_BOXES and np.mean(empty) > _MOST_EMPTY:
        raise ValueError(
            f"{frame.folder}: {sum(empty):,} of the {len(empty):,} labels that were checked hold no point. Give the "
            "labels in metres, in the frame of their scans. If the scans are not in metres, pass --length-scale."
        )


def check_against_points(frame: Frame, scans: Iterable[tuple[Points, Floats]]) -> None:
    """With the wrong z, one half of a box is empty, and the object goes on beyond its other end."""
    far = beyond = 0
    for points, boxes in scans:
        far += _points_between(points, boxes, *((0, 0.4) if frame._centred else (0.6, 1)))
        beyond += _points_between(points, boxes, *((1.1, 1.5) if frame._centred else (-0.5, -0.1)))
    if beyond <= 5 * far + _FEWEST_POINTS:
        return
    read, other = ("centre", "bottom") if frame._centred else ("bottom", "centre")
    finding = f"The labels' z is read as that of a box's {read}, but by the points it is its {other}."
    mend = (
        "KITTI's format needs the bottom, so add half of each height to y"
        if frame._kitti
        else f"Pass --label-z {other}"
    )
    remedy = f"{mend}. If it is the bottom, pass --label-z bottom."
    refuse_or_warn([[Doubt("label z", finding, remedy, overruled=frame._label_z is not None)]], [frame.folder])


def check_against_results(frame: Frame, labels: Sequence[Boxes], results: Sequence[Boxes]) -> None:
    """Refuse results that match their labels from above, but nearly all lie half a box higher or lower."""
    offsets = []
    for truth, guess in zip(labels, results, strict=True):
        label, result = np.nonzero(overlaps(truth.rows, guess.rows)["bev"] > 0.5)
        offsets += ((guess.rows[result, 2] - truth.rows[label, 2]) / truth.rows[label, 5].clip(1e-6)).tolist()
    for side, offset in (("above", 0.5), ("below", -0.5)):
        if len(offsets) >= _FEWEST_PAIRS and np.mean(np.abs(np.subtract(offsets, offset)) < 0.2) > 0.8:
            finding = f"The results lie half a box {side} their labels, as if only one side's z were a box's centre."
            remedy = (
                "Give both the same z: detect and evaluate each take --label-z centre. If both are at the bottom "
                "already, pass --label-z bottom."
            )
            refuse_or_warn([[Doubt("label z", finding, remedy, overruled=frame._label_z == "bottom")]], [frame.folder])


def _points_between(points: Points, boxes: Floats, low: float, high: float) -> int:
    """Count those over or under the boxes, between two shares of their height."""
    slabs = boxes.copy()
    slabs[:, 2], slabs[:, 5] = boxes[:, 2] + low * boxes[:, 5], (high - low) * boxes[:, 5]
    return sum(map(len, points_in(points, slabs)))
