"""Find the boxes in one scan, or in all of a folder. An exported file on one process needs no PyTorch for that."""

import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from evenbatch._support.launch import check_is_alone
from evenbatch.tasks import _defaults
from evenbatch.tasks.lidar._exported import Exported
from evenbatch.tasks.lidar.data._internal import CROWDED_OUT, Detections, Scan, check_scan, log_left_out, scan_of, sort
from evenbatch.tasks.lidar.folders._internal import (
    EvaluationSet,
    Frame,
    guard_results,
    labels_in,
    lack_2d_boxes,
    write_files,
)

if TYPE_CHECKING:
    from evenbatch.tasks.lidar.model._internal import PointPillars


def detect(
    scan: Scan | NDArray[Any] | str | os.PathLike[str], model: "PointPillars | Exported", *, device: str = "auto"
) -> Detections:
    """Find the boxes in a scan: a `Scan`, a file, or an array with a row for each point."""
    name = scan if isinstance(scan, str | os.PathLike) else None
    scan = scan_of(scan, model.config)
    check_scan(scan, model.config, model._sensor, name)
    pillars = sort(scan.points, model.config, training=False)
    log_left_out(pillars.crowded_out, CROWDED_OUT)
    if isinstance(model, Exported):
        model._session.use_device(device)
        return model._boxes_in(scan.points, pillars)
    from evenbatch.tasks.lidar._detection_task import boxes_in_scan

    return boxes_in_scan(scan.points, pillars, model, device)


def write_results(
    frames: Sequence[Frame],
    model: "PointPillars | Exported",
    out: str | os.PathLike[str],
    *,
    camera_view: bool | None = None,
    budget: float = _defaults.PILLARS,
    device: str = "auto",
    overwrite: bool = False,
) -> int:
    """Write a result file for each frame into the folder `out`, and return the count of boxes.

    A KITTI folder gets KITTI's format. The others get that of the custom layout's labels, with a score on each line.
    They take the place of all earlier results there at once. Any other file is replaced only with `overwrite`.
    """
    return detect_frames(frames, model, Path(out), camera_view, budget, device, overwrite)[2]


def detect_frames(
    frames: Sequence[Frame],
    model: "PointPillars | Exported",
    out: Path | None,
    camera_view: bool | None,
    budget: float,
    device: str,
    overwrite: bool = False,
) -> tuple[list[Detections], list[int], int]:
    """Each frame's boxes and its count of dropped points, and the count of all boxes, or of those written to `out`."""
    folder = None if out is None else guard_results(out, frames, (*model._files, *model.config._files), overwrite)
    all_round = folder is not None and lack_2d_boxes(frames, model.config.classes)
    evaluation = EvaluationSet(frames, model.config, model._sensor, camera_view=camera_view, scored=False)
    if all_round and all(frame.label_2 for frame in frames):  # the results will be scored in 3D, so must suit that
        evaluation.check_labels(list(map(labels_in, frames)), in_3d=True)
    results, dropped = _boxes_in_all(evaluation, model, budget, device), evaluation.survey.dropped.tolist()
    if folder is None:
        return results, dropped, sum(len(boxes.labels) for boxes in results)
    write = partial(write_files, folder, frames, results, all_round)
    if _is_alone():
        return results, dropped, write()
    from evenbatch.tasks.lidar._detection_task import on_first_rank

    return results, dropped, on_first_rank(write)


def score_model(
    frames: Sequence[Frame],
    model: "PointPillars | Exported",
    camera_view: bool | None,
    pictures: bool,
    budget: float,
    device: str,
) -> dict[str, Any]:
    """The metric of `DetectionTask`."""
    evaluation = EvaluationSet(frames, model.config, model._sensor, camera_view=camera_view, pictures=pictures)
    return evaluation.metric(_boxes_in_all(evaluation, model, budget, device))


def _boxes_in_all(
    evaluation: EvaluationSet, model: "PointPillars | Exported", budget: float, device: str
) -> list[Detections]:
    if isinstance(model, Exported):
        model._session.use_device(device)
        if _is_alone():  # the file takes one scan at a time, so there is nothing to plan
            console, indices = Console(stderr=True), range(len(evaluation.scans.frames))
            shown = track(indices, "Detecting", console=console, transient=True, disable=not console.is_terminal)
            scans = map(evaluation.scans.points, shown)
            return [model._boxes_in(points, sort(points, model.config, training=False)) for points in scans]
    from evenbatch.tasks.lidar._detection_task import boxes_in_batches

    return boxes_in_batches(evaluation, model, budget, device)


def _is_alone() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return False
    check_is_alone()
    return os.environ.get("WORLD_SIZE", "") in ("", "1")
