"""Frames to run a model on, with the labels that score it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evenbatch.tasks.lidar.config._internal import Config, Sensor
from evenbatch.tasks.lidar.data._internal import Boxes, Detections, centres_inside, raised
from evenbatch.tasks.lidar.folders._frames import Frame
from evenbatch.tasks.lidar.folders._labels import numbers_among
from evenbatch.tasks.lidar.folders._results import Scorer
from evenbatch.tasks.lidar.folders._scans import Scans


class EvaluationSet:
    """Every file is read and checked at once, so that a bad one is named before the model runs.

    Unless they are `scored`, the frames need no labels.
    """

    def __init__(
        self,
        frames: Sequence[Frame],
        config: Config,
        sensor: Sensor,
        *,
        camera_view: bool | None = None,
        pictures: bool = True,
        scored: bool = True,
    ) -> None:
        if camera_view and not all(frame._kitti for frame in frames):
            raise ValueError(f"{frames[0].folder} is not in KITTI's layout, so has no camera. Leave --camera-view out.")
        self._config, self._view_stated = config, camera_view is not None
        self.scans = Scans(frames, config, camera_view)
        self.scorer = Scorer(frames if scored else [], config.classes, pictures)
        self.survey = self.scans.survey(False, sensor)
        if scored:
            self.check_labels(self.scorer.labels, in_3d=not self.scorer.pictured)

    def check_labels(self, labels: Sequence[Boxes], in_3d: bool) -> None:
        """Refuse labels that no box could match. KITTI's rules, unlike scores `in_3d`, leave out what is unseen."""
        config = self._config
        of_classes = (boxes.rows[numbers_among(boxes.names, config.classes) >= 0] for boxes in labels)
        rows = [raised(boxes, config._reading.units.z_shift) for boxes in of_classes]
        self.scans.check_labels(rows)
        if in_3d and not self._view_stated:
            self.scans.check_in_view(rows)

    def metric(self, results: Sequence[Detections]) -> dict[str, Any]:
        return self.scorer(results) | {"out_of_range": self._out_of_range()}

    def _out_of_range(self) -> dict[str, int]:
        """Each class's labels whose centres lie beside the grid, or that lie wholly over or under it."""
        config, counts = self._config, np.zeros(len(self._config.classes), int)
        bounds = config._architecture.grid.bounds
        for labels in self.scorer.labels:
            boxes, classes = (
                raised(labels.rows, config._reading.units.z_shift),
                numbers_among(labels.names, config.classes),
            )
            level = (boxes[:, 2] + boxes[:, 5] > bounds[2]) & (boxes[:, 2] < bounds[5])
            outside = ~(centres_inside(boxes, bounds) & level)
            counts += np.bincount(classes[outside & (classes >= 0)], minlength=len(counts))
        return dict(zip(config.classes, counts.tolist(), strict=True))
