"""Find the boxes in one scan, or in all of a folder."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from numpy.typing import NDArray

from evenbatch._support.modes import evaluating
from evenbatch.distributed._internal import gathered, rank_and_ranks, together
from evenbatch.tasks import _defaults
from evenbatch.tasks.lidar.config._internal import Config, Sensor
from evenbatch.tasks.lidar.data._internal import (
    CROWDED_OUT,
    Detections,
    Pillars,
    Scan,
    check_scan,
    joined,
    log_left_out,
    pillars_of,
    raised,
    scan_of,
    sort,
)
from evenbatch.tasks.lidar.folders._internal import Frame, Scans, Scorer, guard_results, lack_2d_boxes, write_files
from evenbatch.tasks.lidar.model._internal import scan_cost, selected
from evenbatch.tasks.lidar.onnx._internal import Exported, Model
from evenbatch.training import Task
from evenbatch.training._internal import device_named, digest_of, predictions, progress


def detect(scan: Scan | NDArray[Any] | str | os.PathLike[str], model: Model, *, device: str = "auto") -> Detections:
    """Find the boxes in a scan: a `Scan`, a file, or an array with a row for each point."""
    check_device(model, device)
    name = scan if isinstance(scan, str | os.PathLike) else None
    place, scan = device_named(device), scan_of(scan, model.config)
    check_scan(scan, model.config, model._sensor, name)
    found = sort(scan.points, model.config, training=False)
    log_left_out(found.crowded_out, CROWDED_OUT)
    with evaluating(model.to(place)), torch.no_grad():
        return boxes_in(joined([(scan.points, found)]), model)[0]


class DetectionTask(Task):
    """Frames to evaluate on. Sizes are pillars, and the metric is AP40 for the config's classes.

    Args:
        frames: As from `read_frames`.
        model: As from `load`.
        camera_view: Cut a KITTI folder's scans to what the camera sees. By default they are cut if the config reads
            `velodyne_reduced`.
        pictures: False scores a KITTI folder by its 3D boxes alone, as the custom layout always is. So does True, if
            its labels have no 2D boxes.
    """

    model: Model
    layout = "packed"
    unit = "pillars"

    def __init__(
        self,
        frames: Sequence[Frame],
        model: Model,
        *,
        camera_view: bool | None = None,
        pictures: bool = True,
        _labelled: bool = True,
    ) -> None:
        if camera_view and not all(frame._kitti for frame in frames):
            raise ValueError(f"{frames[0].folder} is not in KITTI's layout, so has no camera. Leave --camera-view out.")
        self.model, self._scans = model, Scans(frames, model.config, camera_view)
        self._scorer = Scorer(frames if _labelled else [], model.config.classes, pictures)
        survey = self._scans.survey(False, model._sensor)
        self.sizes, self.cost = survey.pillars, scan_cost(model.config)
        self._dropped, self._digests = survey.dropped, survey.digests
        _check_labels(self._scans, self._scorer, model.config, view_stated=camera_view is not None)

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> Pillars:
        """Read these frames' scans, and sort their points into pillars."""
        return pillars_of([self._scans.points(index) for index in indices], self.model.config)

    def predict(self, batch: Pillars) -> list[Detections]:
        """Each scan's boxes."""
        with torch.autocast(batch.points.device.type, enabled=False):  # bf16 would move boxes by centimetres
            return boxes_in(batch, self.model)

    def metric(self, results: list[Detections]) -> dict[str, Any]:
        """`ap40` by class and view, and by level under KITTI's rules."""
        return self._scorer(results)

    def sample_key(self, index: int) -> str | None:
        """A hash of the scan's points, as in `PillarTask`."""
        return self._digests[index]

    def identity(self) -> dict[str, Any]:
        """The scans, the labels and the rules that score them."""
        return {"scans": digest_of(self._digests), "labels": digest_of(self._scorer.references())}

    def merit(self, metric: dict[str, Any]) -> float | None:
        """The mean 3D score of the classes that have one. Of KITTI's levels it takes the moderate, as KITTI does."""
        scores = [views["3d"] for views in metric["ap40"].values() if views["3d"] is not None]
        return float(np.mean([ap["moderate"] if isinstance(ap, dict) else ap for ap in scores])) if scores else None


def write_results(
    frames: Sequence[Frame],
    model: Model,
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
    model: Model,
    out: Path | None,
    camera_view: bool | None,
    budget: float,
    device: str,
    overwrite: bool = False,
) -> tuple[list[Detections], list[int], int]:
    """Each frame's boxes and its count of dropped points, and the count of all boxes, or of those written to `out`."""
    check_device(model, device)
    inputs = (*model._files, *model.config._files)
    folder = None if out is None else guard_results(out, frames, inputs, overwrite)
    all_round = folder is not None and lack_2d_boxes(frames, model.config.classes)
    # Results for labels that will be scored in 3D must suit them, as a model's own scores must.
    labelled = all_round and all(frame.label_2 for frame in frames)
    task = DetectionTask(frames, model, camera_view=camera_view, _labelled=labelled)
    results = predictions(task, budget, _defaults.SCANS, device)
    count = sum(len(found.labels) for found in results)
    if folder is not None:
        is_first = rank_and_ranks()[0] == 0
        count = gathered(together(lambda: write_files(folder, frames, results, all_round) if is_first else 0))[0]
    return results, task._dropped.tolist(), count


def evaluate_detector(
    find: Callable[[Scan], Detections], frames: Sequence[Frame], config: Config, out: Path, sensor: Sensor
) -> dict[str, float]:
    """Give all of KITTI's scores and `write_results`' files for any detector, one scan at a time."""
    if not all(frame._kitti for frame in frames):
        raise ValueError(f"{frames[0].folder} is not in KITTI's layout. Score it with evenbatch lidar evaluate.")
    if lack_2d_boxes(frames, config.classes):
        raise ValueError(
            f"The labels in {frames[0].folder} have no 2D boxes that KITTI's metric would count. Score their 3D boxes "
            "with evenbatch lidar evaluate."
        )
    folder = guard_results(out, frames, config._files, overwrite=False)
    scans, scorer, results = Scans(frames, config), Scorer(frames, config.classes), []
    scans.survey(False, sensor)
    _check_labels(scans, scorer, config, view_stated=False)
    with progress("Testing", 0, len(frames)) as advance:
        for index in range(len(frames)):
            results.append(find(Scan(scans.points(index))))
            advance("")
    write_files(folder, frames, results, all_round=False)
    return scorer.in_full(results)


def _check_labels(scans: Scans, scorer: Scorer, config: Config, view_stated: bool) -> None:
    boxes = [raised(rows, config._reading.units.z_shift) for rows in scorer.boxes()]
    scans.check_labels(boxes)
    if boxes and not scorer.pictured and not view_stated:
        scans.check_in_view(boxes)


def check_device(model: Model, device: str) -> None:
    """An exported file may stay on the CPU under "auto", but not when a GPU is asked for by name."""
    if (place := device_named(device)).type == "cuda" and isinstance(model, Exported) and str(device).lower() != "auto":
        model.cuda(place)


def boxes_in(pillars: Pillars, model: Model) -> list[Detections]:
    counts = [pillars.counts[pillars.coors[:, 0] == scan] for scan in range(pillars.scans)]
    heads = model._heads(send_to_device(pillars, next(model.parameters(), torch.empty(0)).device))
    return [selected(head, model.config, len(own), int(own.sum())) for head, own in zip(heads, counts, strict=True)]
