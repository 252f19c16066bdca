"""Work out a config's classes, anchors, range and grid from a folder's labels."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from evenbatch._support.types import Floats, Ints
from evenbatch.tasks.lidar.config._internal import Config, LabelledClass, with_classes, with_grid
from evenbatch.tasks.lidar.data._internal import Boxes, raised
from evenbatch.tasks.lidar.folders._frames import Frame
from evenbatch.tasks.lidar.folders._labels import (
    check_sizes,
    distinct,
    labels_in,
    numbers_among,
    objects_in,
    other_classes,
)

_log = logging.getLogger("evenbatch")
_KITTI_NAMES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc", "DontCare")
_MOST_CELLS = 640 * 640  # about twice KITTI's grid. A scan's time and memory grow with the cells
_SPARE = 1.05  # augmentation scales a scan by as much
_WIDEST_STEP = 1.5  # from one anchor to the next, in widths of an object. At 2, an object could touch none
_LARGEST_CELL = 1  # metres


def have_kittis_classes(frames: Sequence[Frame]) -> bool:
    """Whether they are in KITTI's layout, and name no class that KITTI lacks."""
    return all(frame._kitti and (numbers_among(objects_in(frame).names, _KITTI_NAMES) >= 0).all() for frame in frames)


def fitted_config(config: Config, frames: Sequence[Frame] | None, point_range: Sequence[float] | None) -> Config:
    """With no `frames`, only the range changes. `point_range` is in the labels' frame, and a config in the model's."""
    grid, z_shift = config._architecture.grid, config._reading.units.z_shift
    if not config._architecture.trainable:
        raise ValueError(f"{config._name} cannot be trained. Use a VoxelNet config, such as the built-in one.")
    across, upright = (None, None) if point_range is None else _parts_of(point_range, z_shift)
    if frames is None:
        bounds = _joined(across or _across(grid.bounds), upright or grid.bounds[2::3])
        config = with_grid(config, bounds, grid.cell[:2])
    else:
        labels = [labels_in(frame) for frame in frames]
        names = _class_names(labels, config.classes)
        boxes, numbers = _labels_of(frames, labels, names)
        boxes = raised(boxes, z_shift)
        classes = [_usual(name, boxes[numbers == number]) for number, name in enumerate(names)]
        bounds = _joined(across or _reach(boxes), upright or _heights(boxes, config))
        cell = _cell(bounds, classes, config)
        most_labels = max(len(frame_labels.names) for frame_labels in labels)
        config = with_classes(with_grid(config, bounds, (cell, cell)), classes, most_labels)
        listed = (f"{name} of {' × '.join(map(str, size))} m at z = {z - z_shift:.2f}" for name, size, z in classes)
        _log.info("The classes and their anchors come from the labels: %s.", ", ".join(listed))
    grid = config._architecture.grid
    shown = ",".join(f"{value:zg}" for value in np.subtract(grid.bounds, [0, 0, z_shift] * 2).round(6))
    _log.info("The range is %s, in %s × %s cells of %g m.", shown, grid.shape[2], grid.shape[1], grid.cell[0])
    return config


def _parts_of(point_range: Sequence[float], z_shift: float) -> tuple[list[float], list[float] | None]:
    """The least and the greatest x and y, and those of z if they are given."""
    values = [float(value) for value in point_range]
    least, most = values[: len(values) // 2], values[len(values) // 2 :]
    if len(values) not in (4, 6) or not np.isfinite(values).all() or not np.less(least, most).all():
        raise ValueError(
            f"The range is {values}. Give the least x, y and z and then the greatest, such as 0,-20,-3,40,20,1. The "
            "two of z may be left out."
        )
    return [*least[:2], *most[:2]], [least[2] + z_shift, most[2] + z_shift] if len(values) == 6 else None


def _across(bounds: Sequence[float]) -> list[float]:
    return [*bounds[:2], *bounds[3:5]]


def _joined(across: Sequence[float], upright: Sequence[float]) -> list[float]:
    return [*across[:2], upright[0], *across[2:], upright[1]]


def _class_names(labels: Sequence[Boxes], known: Sequence[str]) -> list[str]:
    """Those that the config has come first, in its order, so that a model of the same classes keeps its head."""
    names = sorted(distinct(other_classes(labels, ())))
    if not names:
        raise ValueError("No training frame has a label. Add labels, or hold fewer frames out.")
    places = numbers_among(names, known)
    return [*(known[place] for place in np.sort(places[places >= 0])), *np.array(names, object)[places < 0]]


def _labels_of(frames: Sequence[Frame], labels: Sequence[Boxes], names: Sequence[str]) -> tuple[Floats, Ints]:
    """All frames' boxes of those classes, and each one's class."""
    boxes, classes = [], []
    for frame, frame_labels in zip(frames, labels, strict=True):
        numbers = numbers_among(frame_labels.names, names)
        boxes.append(frame_labels.rows[numbers >= 0])
        classes.append(numbers[numbers >= 0])
        check_sizes(frame, boxes[-1])
    return np.concatenate(boxes), np.concatenate(classes)


def _usual(name: str, boxes: Floats) -> LabelledClass:
    medians = np.median(boxes, axis=0).round(2)
    return LabelledClass(name, tuple(medians[3:6].clip(0.01).tolist()), float(medians[2]))


def _reach(boxes: Floats) -> list[float]:
    """A square round the sensor that holds every box, or its front half if no label is behind."""
    corners = np.abs(boxes[:, :2]).max(axis=1) + np.hypot(boxes[:, 3], boxes[:, 4]) / 2
    reach = math.ceil(_SPARE * corners.max())
    return [-reach if (boxes[:, 0] <= 0).any() else 0, -reach, reach, reach]


def _heights(boxes: Floats, config: Config) -> list[float]:
    """A range of z that holds every box, with its middle as far over the labels as the config's is over its ground.

    The encoder measures a point's height from that middle, so trained weights then see the heights that they know.
    """
    plan = config._architecture
    low, high = plan.grid.bounds[2::3]
    ground = min(row[2] for row in plan.anchors.ranges)
    middle = round(float(np.median(boxes[:, 2])) + (low + high) / 2 - ground, 1)
    needed = max((boxes[:, 2] + boxes[:, 5]).max() - middle, middle - boxes[:, 2].min())
    half = max((high - low) / 2, math.ceil(10 * _SPARE * needed) / 10)
    return [middle - half, middle + half]


def _cell(bounds: Sequence[float], classes: Sequence[LabelledClass], config: Config) -> float:
    """The config's cell, which its weights know, unless a class is too narrow for it or the grid would be too large."""
    plan = config._architecture
    stride = plan.grid.shape[2] / plan.head_shape[1]  # cells from one anchor to the next
    width, name = min((min(size[:2]), name) for name, size, _ in classes)
    along, across = bounds[3] - bounds[0], bounds[4] - bounds[1]
    coarsest = _WIDEST_STEP * width / stride
    cell = plan.grid.cell[0] if plan.grid.cell[0] <= coarsest else round(width / stride, 2)
    finest = math.sqrt(along * across / max(_MOST_CELLS, math.prod(plan.grid.shape)))
    cell = max(cell, math.ceil(100 * finest - 1e-6) / 100, 0.01)
    if cell > min(coarsest, _LARGEST_CELL):
        raise ValueError(
            f"A range of {along:,.0f} × {across:,.0f} m needs cells of {cell:g} m, which are too coarse for {name}, "
            f"{width:g} m wide. Pass a smaller --range. The labels must be in metres from the sensor."
        )
    return cell
