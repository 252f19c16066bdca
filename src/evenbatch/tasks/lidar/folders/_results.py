"""Score a folder's results, from a model or from files, and write them as files in the format of its labels."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from evenbatch._support.outputs import Inputs, OutputFolder, check_finished, guard_folder
from evenbatch.tasks.lidar.data._internal import Boxes, Detections
from evenbatch.tasks.lidar.folders._custom import read_boxes, text_of_boxes
from evenbatch.tasks.lidar.folders._frames import Frame, files_in, read_frames
from evenbatch.tasks.lidar.folders._label_z import check_against_results
from evenbatch.tasks.lidar.folders._labels import (
    camera_of,
    check_distinct,
    distinct,
    labels_in,
    numbers_among,
    objects_in,
    other_classes,
    plain_labels,
    seen_by,
)
from evenbatch.tasks.lidar.folders._precision import scored_in_3d
from evenbatch.tasks.lidar.kitti._internal import (
    AHEAD,
    Objects,
    class_key,
    have_2d_boxes,
    read_objects,
    scored,
    scored_in_full,
    text_of_objects,
)

_log = logging.getLogger("evenbatch")
_KITTI_CLASSES = ("Car", "Pedestrian", "Cyclist")


class Scorer:
    """Scores a model's boxes: by KITTI's rules where there are pictures, and otherwise in 3D alone.

    The labels are read at once, so that a bad one is named before the model runs.
    """

    def __init__(self, frames: Sequence[Frame], classes: Sequence[str], pictures: bool = True) -> None:
        check_distinct(classes)
        self._classes, self.labels = classes, list(map(labels_in, frames))
        self.pictured = pictures and _has_pictures(frames, classes)
        pictured = frames if self.pictured else []
        self._cameras, self._objects = list(map(camera_of, pictured)), list(map(objects_in, pictured))
        others = other_classes(self.labels, classes)
        listed = ", ".join(f"{count:,} {name}" for name, count in others.items())
        if others and not any((numbers_among(labels.names, classes) >= 0).any() for labels in self.labels):
            raise ValueError(
                f"No label is one of the model's classes, {list(classes)}, so there is nothing to score. The labels "
                f"are {listed}. Rename them, or give a config their names and evenbatch_rename_classes."
            )
        if others and not self.pictured:
            _log.warning("The model lacks these classes, so they get no score: %s.", listed)

    def references(self) -> Iterator[object]:
        """All that the scores depend on beside the results, in plain values."""
        yield self._classes, self.pictured
        for labels in self.labels:
            yield plain_labels(labels.rows, numbers_among(labels.names, self._classes))
        for objects in self._objects:
            yield objects.names, objects.values.tolist()

    def __call__(self, results: Sequence[Detections]) -> dict[str, Any]:
        if self.pictured:
            return scored(self._objects, self._seen(results), self._classes)
        boxes = [Boxes(found.labels, found.boxes[:, :7], found.scores) for found in results]
        return scored_in_3d(self.labels, boxes, self._classes)

    def in_full(self, results: Sequence[Detections]) -> dict[str, float]:
        """Every figure of mmdet3d's `KittiMetric`."""
        return scored_in_full(self._objects, self._seen(results), self._classes)

    def _seen(self, results: Sequence[Detections]) -> list[Objects]:
        return [camera.objects_of(found) for camera, found in zip(self._cameras, results, strict=True)]


def score_results(
    folder: str | os.PathLike[str],
    results: str | os.PathLike[str],
    split: str | os.PathLike[str] | Sequence[str] | None = None,
    *,
    pictures: bool = True,
    label_z: str | None = None,
) -> dict[str, Any]:
    """Score a folder of result files against a folder's labels. Both are in one format.

    Args:
        folder: As for `read_frames`. It needs only its labels.
        results: A folder with a file for each frame.
        split: As for `read_frames`.
        pictures: False scores a KITTI folder by its 3D boxes alone, as the custom layout always is. So does
            True, if its labels have no 2D boxes.
        label_z: As for `read_frames`.
    """
    check_finished(Path(results))
    frames, files = read_frames(folder, split, label_z=label_z), files_in(Path(results), ".txt")
    if missing := [frame.name for frame in frames if frame.name not in files]:
        raise ValueError(
            f"{results} has no file for {len(missing):,} of the {len(frames):,} frames, such as {missing[0]}.txt. Give "
            "a frame with no boxes an empty file, or list the frames to score with --split."
        )
    if split is None and (unknown := sorted(files.keys() - {frame.name for frame in frames})):
        raise ValueError(f"{files[unknown[0]]} has no label file. Remove it, or list the frames with --split.")
    labels = [labels_in(frame, AHEAD) for frame in frames]
    if frames[0]._kitti:
        objects = [read_objects(files[frame.name], scored=True) for frame in frames]
        boxes = [seen_by(AHEAD, frame_objects) for frame_objects in objects]
    else:
        boxes = [read_boxes(files[frame.name], scored=True, centred=frame._centred) for frame in frames]
    check_against_results(frames[0], labels, boxes)
    classes = distinct([*_KITTI_CLASSES, *other_classes(boxes, ())])
    if pictures and _has_pictures(frames, classes):
        return scored(list(map(objects_in, frames)), objects, classes)
    return scored_in_3d(labels, boxes, sorted(distinct(other_classes([*labels, *boxes], ()))))


def guard_results(out: Path, frames: Sequence[Frame], inputs: Inputs, overwrite: bool) -> OutputFolder:
    """`inputs` are those beside the frames' own files."""
    for folder in {path.parent for frame in frames for path in (frame.label_2, frame.calib) if path}:
        if out.exists() and out.samefile(folder):
            raise ValueError(f"{out} holds the frames' own files, which the results would replace. Name a new folder.")
    for frame in frames:
        if frame._kitti:
            camera_of(frame)  # so that a bad one is named before the model runs
    names = [f"{frame.name}.txt" for frame in frames]
    inputs = [*inputs, *(path for frame in frames for path in frame._files)]
    return guard_folder(out, "lidar detect", names, inputs=inputs, overwrite=overwrite, remove_earlier=True)


def write_files(out: OutputFolder, frames: Sequence[Frame], results: Sequence[Detections], all_round: bool) -> int:
    """Return the count of boxes. Unless `all_round`, KITTI's files leave out those that the camera cannot see."""
    texts = {}
    for frame, boxes in zip(frames, results, strict=True):
        if frame._kitti:
            texts[f"{frame.name}.txt"] = text_of_objects(camera_of(frame).objects_of(boxes, all_round))
        else:
            texts[f"{frame.name}.txt"] = text_of_boxes(boxes, frame._centred)
    out.write((name, text.encode()) for name, text in texts.items())
    return sum(text.count("\n") for text in texts.values())


def lack_2d_boxes(frames: Sequence[Frame], classes: Sequence[str]) -> bool:
    """Whether they have labels in KITTI's format that its rules cannot score."""
    labels = [objects_in(frame) for frame in frames if frame._kitti and frame.label_2]
    return bool(labels) and not have_2d_boxes(labels, classes)


def _has_pictures(frames: Sequence[Frame], classes: Sequence[str]) -> bool:
    if not frames or not all(frame._kitti for frame in frames):
        return False
    if lack_2d_boxes(frames, classes):
        _log.info("The labels have no 2D boxes that KITTI's rules would count, so the 3D boxes alone are scored.")
        return False
    counts = Counter(class_key(name) for frame in frames for name in objects_in(frame).names)
    if few := [name for name in classes if 0 < counts[class_key(name)] <= 40]:
        _log.info(
            "Under KITTI's rules a class needs over 40 labels to reach 100, which rules out %s. --no-pictures scores "
            "any number of labels.",
            " and ".join(few),
        )
    return True
