"""Find boxes through PyTorch: in batches, on any device and on several processes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from evenbatch._support.modes import evaluating
from evenbatch.distributed._internal import gathered, raise_on_all_ranks, rank_and_ranks
from evenbatch.tasks import _defaults
from evenbatch.tasks.lidar._exported import Exported
from evenbatch.tasks.lidar.data._internal import Detections, Points, Sorted
from evenbatch.tasks.lidar.folders._internal import EvaluationSet, Frame
from evenbatch.tasks.lidar.model._internal import Pillars, PointPillars, boxes_in, joined, pillars_of, scan_cost
from evenbatch.tasks.lidar.onnx._internal import ExportedModule
from evenbatch.training import Task
from evenbatch.training._internal import device_named, digest_of, predictions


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

    model: PointPillars | ExportedModule
    layout = "packed"
    unit = "pillars"

    def __init__(
        self,
        frames: Sequence[Frame],
        model: PointPillars | Exported,
        *,
        camera_view: bool | None = None,
        pictures: bool = True,
        _evaluation: EvaluationSet | None = None,
    ) -> None:
        self.model = ExportedModule(model._session, model.config) if isinstance(model, Exported) else model
        self._evaluation = _evaluation or EvaluationSet(
            frames, model.config, model._sensor, camera_view=camera_view, pictures=pictures
        )
        self.sizes, self.cost = self._evaluation.survey.pillars, scan_cost(model.config)

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> Pillars:
        """Read these frames' scans, and sort their points into pillars."""
        return pillars_of([self._evaluation.scans.points(index) for index in indices], self.model.config)

    def predict(self, batch: Pillars) -> list[Detections]:
        """Each scan's boxes."""
        with torch.autocast(batch.points.device.type, enabled=False):  # bf16 would move boxes by centimetres
            return boxes_in(batch, self.model)

    def metric(self, results: list[Detections]) -> dict[str, Any]:
        """`ap40` by class and view, and by level under KITTI's rules, and each class's labels `out_of_range`."""
        return self._evaluation.metric(results)

    def sample_key(self, index: int) -> str | None:
        """A hash of the scan's points, as in `PillarTask`."""
        return self._evaluation.survey.digests[index]

    def identity(self) -> dict[str, Any]:
        """The scans, the labels and the rules that score them."""
        digests, references = self._evaluation.survey.digests, self._evaluation.scorer.references()
        return {"scans": digest_of(digests), "labels": digest_of(references)}

    def merit(self, metric: dict[str, Any]) -> float | None:
        """The mean 3D score of the classes that have one. Of KITTI's levels it takes the moderate, as KITTI does."""
        scores = [views["3d"] for views in metric["ap40"].values() if views["3d"] is not None]
        return float(np.mean([ap["moderate"] if isinstance(ap, dict) else ap for ap in scores])) if scores else None


def boxes_in_scan(points: Points, pillars: Sorted, model: PointPillars, device: str) -> Detections:
    with evaluating(model.to(device_named(device))), torch.no_grad():
        return boxes_in(joined([(points, pillars)]), model)[0]


def boxes_in_batches(
    evaluation: EvaluationSet, model: PointPillars | Exported, budget: float, device: str
) -> list[Detections]:
    """The ranks share the frames, and all get every frame's boxes."""
    task = DetectionTask(evaluation.scans.frames, model, _evaluation=evaluation)
    return predictions(task, budget, _defaults.SCANS, device)


def on_first_rank(work: Callable[[], int]) -> int:
    """All ranks get its result, or its error."""
    is_first = rank_and_ranks()[0] == 0
    return gathered(raise_on_all_ranks(lambda: work() if is_first else 0))[0]
