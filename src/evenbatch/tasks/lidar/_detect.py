"""Find the boxes in one scan, or in all of a KITTI folder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from numpy.typing import NDArray

from evenbatch._support.files import write_whole
from evenbatch._support.modes import evaluating
from evenbatch.distributed._internal import rank_and_ranks, together
from evenbatch.tasks import _defaults
from evenbatch.tasks.lidar._anchors import Detections, selected
from evenbatch.tasks.lidar._config import Config
from evenbatch.tasks.lidar._frames import CROWDED_OUT, NOT_FINITE, Scans, log_left_out, scan_cost
from evenbatch.tasks.lidar._kitti import Frame, Objects, result_text
from evenbatch.tasks.lidar._model import Model
from evenbatch.tasks.lidar._pillars import Pillars, joined, sort
from evenbatch.tasks.lidar._scans import Points, Scan, read_scan, scan_of
from evenbatch.tasks.lidar._score import labels_of, scored
from evenbatch.training import Task
from evenbatch.training._internal import accelerator_on, predictions

Given = Scan | NDArray[Any] | str | os.PathLike[str]


def detect(scan: Given, model: Model, *, device: str = "auto") -> Detections:
    """Find the boxes in a scan: a `Scan`, a file, or an array with a row for each point."""
    config, place = model.config, accelerator_on(device).device
    points = finite_points(scan, config)
    found = sort(points, config._architecture.grid, config._reading.bounds, training=False)
    log_left_out(found.crowded_out, CROWDED_OUT)
    with evaluating(model.to(place)), torch.no_grad():
        return boxes_in(send_to_device(joined([(points, found)]), place), model)[0]


def finite_points(scan: Given, config: Config) -> Points:
    if isinstance(scan, str | os.PathLike):
        scan = read_scan(scan, config)
    elif not isinstance(scan, Scan):
        scan = scan_of(np.asarray(scan), config._reading)
    log_left_out(scan.dropped, NOT_FINITE)
    return scan.points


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
        self.model, cut = model, model.config._reading.camera_view if camera_view is None else camera_view
        self._scans, self._labels = Scans(frames, model.config, cut), labels_of(frames) if _labelled else []
        self.sizes, self.cost = self._scans.pillars(training=False), scan_cost(model.config)

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> Pillars:
        return pillars_of([self._scans.points(index) for index in indices], self.model.config)

    def predict(self, batch: Pillars) -> list[Detections]:
        with torch.autocast(batch.points.device.type, enabled=False):  # bf16 would move boxes by centimetres
            return boxes_in(batch, self.model)

    def metric(self, results: list[Detections]) -> dict[str, Any]:
        return scored(self._labels, self._objects(results), self.model.config.classes)

    def _objects(self, results: list[Detections]) -> list[Objects]:
        return [camera.objects_of(found) for camera, found in zip(self._scans.cameras, results, strict=True)]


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
    objects = task._objects(predictions(task, budget, _defaults.SCANS, device))
    together(lambda: write_objects(Path(out), frames, objects) if rank_and_ranks()[0] == 0 else None)
    return sum(len(found.names) for found in objects)


def check_result_folder(out: Path, frames: Sequence[Frame]) -> None:
    inputs = {path.parent for frame in frames for path in (frame.label_2, frame.calib) if path}
    if out.exists() and any(out.samefile(folder) for folder in inputs):
        raise ValueError(f"{out} holds the frames' own files, which the results would replace. Name a new folder.")
    out.mkdir(parents=True, exist_ok=True)


def write_objects(out: Path, frames: Sequence[Frame], objects: Sequence[Objects]) -> None:
    for frame, found in zip(frames, objects, strict=True):
        write_whole(out / f"{frame.name}.txt", result_text(found).encode())


def pillars_of(scans: Sequence[Points], config: Config, training: bool = False) -> Pillars:
    grid, bounds = config._architecture.grid, config._reading.bounds
    return joined([(points, sort(points, grid, bounds, training)) for points in scans])


def boxes_in(pillars: Pillars, model: Model) -> list[Detections]:
    counts = [pillars.counts[pillars.coors[:, 0] == scan] for scan in range(pillars.scans)]
    heads = model._heads(pillars)
    return [selected(head, model.config, len(own), int(own.sum())) for head, own in zip(heads, counts, strict=True)]
