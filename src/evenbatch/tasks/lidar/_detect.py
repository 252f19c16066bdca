"""Find the boxes in one scan, or in all of a KITTI folder."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from numpy.typing import NDArray

from evenbatch._support.modes import evaluating
from evenbatch.distributed._internal import rank_and_ranks, together
from evenbatch.tasks import _defaults
from evenbatch.tasks.lidar.config._internal import Config
from evenbatch.tasks.lidar.data._internal import (
    CROWDED_OUT,
    Detections,
    Pillars,
    Scan,
    finite_points,
    joined,
    log_left_out,
    pillars_of,
    sort,
)
from evenbatch.tasks.lidar.kitti._internal import Frame, Scans, check_result_folder, labels_of, scored, write_objects
from evenbatch.tasks.lidar.model._internal import scan_cost, selected
from evenbatch.tasks.lidar.onnx._internal import Model
from evenbatch.training import Task
from evenbatch.training._internal import device_named, predictions, progress


def detect(scan: Scan | NDArray[Any] | str | os.PathLike[str], model: Model, *, device: str = "auto") -> Detections:
    """Find the boxes in a scan: a `Scan`, a file, or an array with a row for each point."""
    place, points = device_named(device), finite_points(scan, model.config)
    found = sort(points, model.config, training=False)
    log_left_out(found.crowded_out, CROWDED_OUT)
    with evaluating(model.to(place)), torch.no_grad():
        return boxes_in(joined([(points, found)]), model)[0]


class DetectionTask(Task):
    """Frames to evaluate on. Sizes are pillars, and the metric is KITTI's AP40 for the config's classes.

    Args:
        frames: As from `read_frames`.
        model: As from `load`.
        camera_view: Cut the scans to what the camera sees. By default they are cut if the config reads
            `velodyne_reduced`.
    """

    model: Model
    layout = "packed"
    unit = "pillars"

    def __init__(
        self, frames: Sequence[Frame], model: Model, *, camera_view: bool | None = None, _labelled: bool = True
    ) -> None:
        self.model, self._scans = model, Scans(frames, model.config, camera_view)
        self._labels = labels_of(frames) if _labelled else []
        self.sizes, self.cost = self._scans.pillars(training=False), scan_cost(model.config)

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> Pillars:
        return pillars_of([self._scans.points(index) for index in indices], self.model.config)

    def predict(self, batch: Pillars) -> list[Detections]:
        with torch.autocast(batch.points.device.type, enabled=False):  # bf16 would move boxes by centimetres
            return boxes_in(batch, self.model)

    def metric(self, results: list[Detections]) -> dict[str, Any]:
        return scored(self._labels, self._scans.objects_of(results), self.model.config.classes)

    def merit(self, metric: dict[str, Any]) -> float:
        """The mean over the classes of the moderate 3D score, by which KITTI ranks."""
        return float(np.mean([views["3d"]["moderate"] for views in metric["ap40"].values()]))


def write_results(
    frames: Sequence[Frame],
    model: Model,
    out: str | os.PathLike[str],
    *,
    camera_view: bool | None = None,
    budget: float = _defaults.PILLARS,
    device: str = "auto",
) -> int:
    """Write a KITTI result file for each frame into the folder `out`, and return the count of boxes."""
    task = DetectionTask(frames, model, camera_view=camera_view, _labelled=False)
    check_result_folder(Path(out), frames)
    objects = task._scans.objects_of(predictions(task, budget, _defaults.SCANS, device))
    together(lambda: write_objects(Path(out), frames, objects) if rank_and_ranks()[0] == 0 else None)
    return sum(len(found.names) for found in objects)


def evaluate_detector(
    find: Callable[[Scan], Detections], frames: Sequence[Frame], config: Config, out: Path
) -> dict[str, Any]:
    """Give `DetectionTask`'s metric and `write_results`' files for any detector, one scan at a time."""
    scans, labels, results = Scans(frames, config), labels_of(frames), []
    check_result_folder(out, frames)
    scans.pillars(training=False)  # so that a bad scan is named first
    with progress("Testing", 0, len(frames)) as advance:
        for index in range(len(frames)):
            results.append(find(Scan(scans.points(index))))
            advance("")
    write_objects(out, frames, objects := scans.objects_of(results))
    return scored(labels, objects, config.classes)


def boxes_in(pillars: Pillars, model: Model) -> list[Detections]:
    counts = [pillars.counts[pillars.coors[:, 0] == scan] for scan in range(pillars.scans)]
    heads = model._heads(send_to_device(pillars, next(model.parameters(), torch.empty(0)).device))
    return [selected(head, model.config, len(own), int(own.sum())) for head, own in zip(heads, counts, strict=True)]
