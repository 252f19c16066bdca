"""Score a folder's results, from a model or from files, and write them as files in the format of its labels."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evenbatch._support.files import write_whole
from evenbatch.tasks.lidar.data._internal import Boxes, Detections
from evenbatch.tasks.lidar.folders._custom import read_boxes, text_of_boxes
from evenbatch.tasks.lidar.folders._frames import Frame, files_in, read_frames
from evenbatch.tasks.lidar.folders._labels import boxes_in, camera_of, objects_in, other_classes, seen_by
from evenbatch.tasks.lidar.folders._precision import scored_in_3d
from evenbatch.tasks.lidar.kitti._internal import AHEAD, Objects, read_objects, scored, scored_in_full, text_of_objects

_KITTI_CLASSES = ("Car", "Pedestrian", "Cyclist")


class Scorer:
    """Scores a model's boxes: by KITTI's rules where there are pictures, and otherwise in 3D alone.

    The labels are read at once, so that a bad one is named before the model runs.
    """

    def __init__(self, frames: Sequence[Frame], classes: Sequence[str], pictures: bool = True) -> None:
        pictured = frames if pictures and all(frame._kitti for frame in frames) else []
        self._cameras, self._objects = list(map(camera_of, pictured)), list(map(objects_in, pictured))
        self._classes, self.labels = classes, [] if pictured else list(map(boxes_in, frames))
        if others := other_classes(self.labels, classes):
            listed = ", ".join(f"{count:,} {name}" for name, count in others.items())
            logging.getLogger("evenbatch").warning("The model lacks these classes, so they get no score: %s.", listed)

    def __call__(self, results: Sequence[Detections]) -> dict[str, Any]:
        if self._cameras:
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
    label_z: str = "bottom",
) -> dict[str, Any]:
    """Score a folder of result files against a folder's labels. Both are in one format.

    Args:
        folder: As for `read_frames`. It needs only its labels.
        results: A folder with a file for each frame.
        split: As for `read_frames`.
        pictures: False scores a KITTI folder by its 3D boxes alone, as the custom layout always is.
        label_z: As for `read_frames`.
    """
    frames, files = read_frames(folder, split, label_z=label_z), files_in(Path(results), ".txt")
    if missing := [frame.name for frame in frames if frame.name not in files]:
        raise ValueError(
            f"{results} has no file for {len(missing):,} of the {len(frames):,} frames, such as {missing[0]}.txt. Give "
            "a frame with no boxes an empty file, or list the frames to score with --split."
        )
    if split is None and (unknown := sorted(files.keys() - {frame.name for frame in frames})):
        raise ValueError(f"{files[unknown[0]]} has no label file. Remove it, or list the frames with --split.")
    if frames[0]._kitti:
        objects = [read_objects(files[frame.name], scored=True) for frame in frames]
        if pictures:
            return scored(list(map(objects_in, frames)), objects, _KITTI_CLASSES)
        found = [seen_by(AHEAD, own) for own in objects]
    else:
        found = [read_boxes(files[frame.name], scored=True, centred=frame._centred) for frame in frames]
    labels, classes = [boxes_in(frame, AHEAD) for frame in frames], dict[str, str]()
    for name in other_classes([*labels, *found], ()):
        classes.setdefault(name.lower(), name)
    return scored_in_3d(labels, found, sorted(classes.values()))


def check_result_folder(out: Path, frames: Sequence[Frame]) -> None:
    inputs = {path.parent for frame in frames for path in (frame.label_2, frame.calib) if path}
    inputs |= {frame.folder for frame in frames if not frame._kitti}  # a scan's labels may lie beside it
    if out.exists() and any(out.samefile(folder) for folder in inputs):
        raise ValueError(f"{out} holds the frames' own files, which the results would replace. Name a new folder.")
    for frame in frames:
        if frame._kitti:
            camera_of(frame)  # so that a bad one is named before the model runs
    out.mkdir(parents=True, exist_ok=True)


def write_files(out: Path, frames: Sequence[Frame], results: Sequence[Detections]) -> int:
    """Return the count of boxes. KITTI's files leave out those that the camera cannot see."""
    count = 0
    for frame, found in zip(frames, results, strict=True):
        text = (
            text_of_objects(camera_of(frame).objects_of(found))
            if frame._kitti
            else text_of_boxes(found, frame._centred)
        )
        write_whole(out / f"{frame.name}.txt", text.encode())
        count += text.count("\n")
    return count
