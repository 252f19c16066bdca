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
from evenbatch.tasks.lidar.config._internal import Config
from evenbatch.tasks.lidar.data._internal import (
    CROWDED_OUT,
    Detections,
    Pillars,
    Scan,
    joined,
    log_doubts,
    log_left_out,
    pillars_of,
    scan_of,
    sort,
)
from evenbatch.tasks.lidar.folders._internal import Frame, Scans, Scorer, check_result_folder, write_files
from evenbatch.tasks.lidar.model._internal import scan_cost, selected
from evenbatch.tasks.lidar.onnx._internal import Exported, Model
from evenbatch.training import Task
from evenbatch.training._internal import device_named, predictions, progress


def detect(scan: Scan | NDArray[Any] | str | os.PathLike[str], model: Model, *, device: str = "auto") -> Detections:
    """Find the boxes in a scan: a `Scan`, a file, or an array with a row for each point."""
    check_device(model, device)
    place, scan = device_named(device), scan_of(scan, model.config)
    found = sort(scan.points, model.config, training=False)
    log_doubts(scan, model.config, model._intensity)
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
        pictures: False scores a KITTI folder by its 3D boxes alone, as the custom layout always is.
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
        self.sizes, self._dropped, _ = self._scans.survey(training=False, intensity=model._intensity)
        self.cost = scan_cost(model.config)
        if self._scorer.labels:
            self._scans.check_label_z([boxes.rows for boxes in self._scorer.labels])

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
) -> int:
    """Write a result file for each frame into the folder `out`, and return the count of boxes.

    A KITTI folder gets KITTI's format. The others get that of the custom layout's labels, with a score on each line.
    """
    return detect_frames(frames, model, Path(out), camera_view, budget, device)[2]


def detect_frames(
    frames: Sequence[Frame], model: Model, out: Path | None, camera_view: bool | None, budget: float, device: str
) -> tuple[list[Detections], list[int], int]:
    """Each frame's boxes and its count of dropped points, and the count of all boxes, or of those written to `out`."""
    check_device(model, device)
    task = DetectionTask(frames, model, camera_view=camera_view, _labelled=False)
    if out is not None:
        check_result_folder(out, frames)
    results = predictions(task, budget, _defaults.SCANS, device)
    count = sum(len(found.labels) for found in results)
    if out is not None:
        count = gathered(together(lambda: write_files(out, frames, results) if rank_and_ranks()[0] == 0 else 0))[0]
    return results, task._dropped.tolist(), count


def evaluate_detector(
    find: Callable[[Scan], Detections], frames: Sequence[Frame], config: Config, out: Path, intensity: float
) -> dict[str, float]:
    """Give all of KITTI's scores and `write_results`' files for any detector, one scan at a time."""
    if not all(frame._kitti for frame in frames):
        raise ValueError(f"{frames[0].folder} is not in KITTI's layout. Score it with evenbatch lidar evaluate.")
    scans, scorer, results = Scans(frames, config), Scorer(frames, config.classes), []
    check_result_folder(out, frames)
    scans.survey(training=False, intensity=intensity)
    with progress("Testing", 0, len(frames)) as advance:
        for index in range(len(frames)):
            results.append(find(Scan(scans.points(index))))
            advance("")
    write_files(out, frames, results)
    return scorer.in_full(results)


def check_device(model: Model, device: str) -> None:
    """An exported file may stay on the CPU under "auto", but not when a GPU is asked for by name."""
    if (place := device_named(device)).type == "cuda" and isinstance(model, Exported) and str(device).lower() != "auto":
        model.cuda(place)


def boxes_in(pillars: Pillars, model: Model) -> list[Detections]:
    counts = [pillars.counts[pillars.coors[:, 0] == scan] for scan in range(pillars.scans)]
    heads = model._heads(send_to_device(pillars, next(model.parameters(), torch.empty(0)).device))
    return [selected(head, model.config, len(own), int(own.sum())) for head, own in zip(heads, counts, strict=True)]
