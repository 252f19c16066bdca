"""A frame's labels as boxes in the LiDAR's frame, whichever layout it has."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from evenbatch._support.types import Floats, Ints
from evenbatch.tasks.lidar.data._internal import Boxes
from evenbatch.tasks.lidar.folders._custom import read_boxes
from evenbatch.tasks.lidar.folders._frames import Frame
from evenbatch.tasks.lidar.kitti._internal import (
    SCORE,
    Camera,
    Objects,
    class_key,
    difficulties,
    read_camera,
    read_objects,
)

_log = logging.getLogger("evenbatch")


class TrainingLabels(NamedTuple):
    """Those of one frame that are of the model's classes."""

    boxes: Floats
    classes: Ints
    difficulties: Ints  # KITTI's. In the custom layout all are 0


def camera_of(frame: Frame) -> Camera:
    return read_camera(frame._file("calib"), frame.image_2)


def objects_in(frame: Frame) -> Objects:
    return read_objects(frame._file("label_2"), scored=False)


def labels_in(frame: Frame, camera: Camera | None = None) -> Boxes:
    """By default a KITTI frame's own camera is read."""
    if not frame._kitti:
        return read_boxes(frame._file("label_2"), scored=False, centred=frame._centred)
    return seen_by(camera or camera_of(frame), objects_in(frame))


def seen_by(camera: Camera, objects: Objects) -> Boxes:
    return Boxes(objects.names, camera.boxes_of(objects.values), objects.values[:, SCORE])


def numbers_among(names: Iterable[str], classes: Sequence[str]) -> Ints:
    """Each name's class, or -1."""
    numbers = {class_key(name): number for number, name in enumerate(classes)}
    return np.array([numbers.get(class_key(name), -1) for name in names], np.int64)


def plain_labels(boxes: Floats, classes: Ints) -> tuple[list[list[float]], list[int]]:
    """What to hash. KITTI's boxes are worked out from the calibration, so their last bits depend on the machine."""
    return (boxes.round(5) + 0.0).tolist(), classes.tolist()


def distinct(names: Iterable[str]) -> list[str]:
    """Each class in its first spelling."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(class_key(name), name)
    return list(spellings.values())


def check_sizes(frame: Frame, boxes: Floats) -> None:
    if (boxes[:, 3:6] <= 0).any():
        raise ValueError(f"{frame.label_2} has a box with no height, width or length. Correct it.")


def check_distinct(classes: Sequence[str]) -> None:
    for name, number in zip(classes, numbers_among(classes, classes), strict=True):
        if number != classes.index(name) or classes.count(name) > 1:
            raise ValueError(f"No label can tell the classes {name!r} and {classes[number]!r} apart. Rename one.")


def other_classes(labels: Sequence[Boxes], classes: Sequence[str]) -> Counter[str]:
    counts = Counter(name for boxes in labels for name in boxes.names)
    numbers = numbers_among(counts, [*classes, "DontCare"])
    return Counter({name: count for (name, count), number in zip(counts.items(), numbers, strict=True) if number < 0})


def training_labels(frames: Sequence[Frame], classes: Sequence[str], camera_view: bool) -> list[TrainingLabels]:
    if not frames:
        raise ValueError("There are no frames to train on. Hold fewer of them out.")
    check_distinct(classes)
    labels, found = zip(*(_training_labels(frame, classes, camera_view) for frame in frames), strict=True)
    others = other_classes(labels, classes)
    if not any(len(own.classes) for own in found):
        raise ValueError(
            f"No label is one of {tuple(classes)}, among {sorted(others)}. Pass --from-labels, or a config with "
            "your class_names."
        )
    if others:
        listed = ", ".join(f"{count:,} {name}" for name, count in others.items())
        _log.info("Labels of other classes are background: %s.", listed)
    labelled = set(np.concatenate([frame.classes for frame in found]).tolist())
    if unlabelled := [name for number, name in enumerate(classes) if number not in labelled]:
        _log.warning("No frame has a label of the config's %s.", " or ".join(unlabelled))
    return list(found)


def _training_labels(frame: Frame, classes: Sequence[str], camera_view: bool) -> tuple[Boxes, TrainingLabels]:
    camera = camera_of(frame) if frame._kitti else None
    labels = seen_by(camera, objects := objects_in(frame)) if camera else labels_in(frame)
    numbers = numbers_among(labels.names, classes)
    levels, boxes = difficulties(objects.values) if camera else np.zeros_like(numbers), labels.rows[numbers >= 0]
    check_sizes(frame, boxes)
    if camera and camera_view and not camera.pictured(boxes)[1].all():
        raise ValueError(f"{frame.label_2} has a box that the camera cannot see. Pass --whole-scans.")
    return labels, TrainingLabels(boxes, numbers[numbers >= 0], levels[numbers >= 0])
