"""Train PointPillars on a KITTI folder."""

import json
import logging
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evenbatch._support.reading.text import Fault, named
from evenbatch._support.types import Floats, Ints
from evenbatch.tasks.lidar._load import store
from evenbatch.tasks.lidar.config._internal import Augmentation, Config, augmentation_of, refusal
from evenbatch.tasks.lidar.data._internal import Pillars, augmented, joined, sort
from evenbatch.tasks.lidar.kitti._internal import Camera, Frame, Objects, Scans, labels_of, one_word
from evenbatch.tasks.lidar.model._internal import PointPillars, Targets, loss_of, scan_cost, targets_of
from evenbatch.tasks.lidar.onnx._internal import Model
from evenbatch.training import Task
from evenbatch.training._internal import digest_of, mean_loss

_log = logging.getLogger("evenbatch")
_Batch = tuple[Pillars, list[Targets]]


class PillarTask(Task):
    """Frames to train on. Sizes are pillars, before augmentation, and the loss is for each positive anchor.

    Args:
        frames: As from `read_frames`.
        model: As from `load`, but not an exported file.
        camera_view: Cut the scans to what the camera sees, since KITTI labels nothing else.
        augment: Flip, turn and scale the scans.
        without: Steps of the config's training pipeline to leave out, such as "ObjectSample".
    """

    model: PointPillars
    layout = "packed"
    unit = "pillars"

    def __init__(
        self,
        frames: Sequence[Frame],
        model: Model,
        *,
        camera_view: bool = True,
        augment: bool = True,
        without: Collection[str] = (),
    ) -> None:
        if not isinstance(model, PointPillars):
            raise ValueError("An exported file cannot be trained. Pass the checkpoint or the run that it came from.")
        self.model, self._augment, self._camera_view = model, augment, camera_view
        self._how = _augmentation(model.config, without)
        self._scans, labels = Scans(frames, model.config, bool(camera_view)), labels_of(frames)
        self._classes = {one_word(name).lower(): number for number, name in enumerate(model.config.classes)}
        self._labels = list(map(self._boxes, frames, self._scans.cameras, labels))
        others = Counter(
            name for objects in labels for name in objects.names if name.lower() not in {*self._classes, "dontcare"}
        )
        if not any(len(classes) for _, classes in self._labels):
            raise ValueError(f"No label is one of {model.config.classes}, among {sorted(others)}. Correct class_names.")
        if others:
            _log.info(
                "Labels of other classes are background: %s.", ", ".join(f"{n:,} {name}" for name, n in others.items())
            )
        self.sizes, self.cost = self._scans.pillars(training=True), scan_cost(model.config)

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> _Batch:
        config, bounds, scans, targets = self.model.config, self._how.box_bounds, [], []
        for index in indices:
            points, (boxes, classes) = self._scans.points(index), self._labels[index]
            if self._augment and rng is not None:
                points, boxes = augmented(points, boxes, self._how, rng)
            inside = ((boxes[:, :2] > bounds[:2]) & (boxes[:, :2] < bounds[3:5])).all(axis=1)
            scans.append((points, sort(points, config, training=True, bounds=self._how.bounds)))
            targets.append(targets_of(boxes[inside], classes[inside], config))
        return joined(scans), targets

    def loss(self, batch: _Batch) -> tuple[Tensor, int]:
        return self._losses(batch).sum(), sum(_counts(batch))

    def predict(self, batch: _Batch) -> list[tuple[float, int]]:
        """Each scan's loss, and its count of targets."""
        return list(zip(self._losses(batch).tolist(), _counts(batch), strict=True))

    def metric(self, results: list[tuple[float, int]]) -> dict[str, Any]:
        return mean_loss(results)

    def blocks(self) -> list[torch.nn.Module]:
        return []  # the sparse convolutions read the layers' weights, and do not call the layers

    def identity(self) -> dict[str, Any]:
        # The boxes' sizes are as they were read, so they are the same on every machine. Their places are not.
        labels = ((boxes[:, 3:6].tolist(), classes.tolist()) for boxes, classes in self._labels)
        data = zip((frame.name for frame in self._scans.frames), labels, strict=True)
        config = json.dumps(self.model.config.to_dict(), sort_keys=True)
        return {"data": digest_of(data), "config": digest_of([config]), "model": self.model._source}

    def export(self, folder: Path) -> None:
        store(self.model, folder)

    def _losses(self, batch: _Batch) -> Tensor:
        heads, objective = self.model._heads(batch[0]), self.model.config._objective
        return torch.stack([loss_of(head, own, objective) for head, own in zip(heads, batch[1], strict=True)])

    def _boxes(self, frame: Frame, camera: Camera, objects: Objects) -> tuple[Floats, Ints]:
        classes = np.array([self._classes.get(name.lower(), -1) for name in objects.names], np.int64)
        boxes = camera.boxes_of(objects.values[classes >= 0])
        if (boxes[:, 3:6] <= 0).any():
            raise ValueError(f"{frame.label_2} has a box with no height, width or length. Correct it.")
        if self._camera_view and not camera.pictured(boxes)[1].all():
            raise ValueError(f"{frame.label_2} has a box that the camera cannot see. Pass --whole-scans.")
        return boxes, classes[classes >= 0]


def _counts(batch: _Batch) -> list[int]:
    return [max(len(targets.positive), 1) for targets in batch[1]]  # a scan with no objects is one target


def _augmentation(config: Config, without: Collection[str]) -> Augmentation:
    plan = config._architecture
    left_out = {name.lower() for name in ([without] if isinstance(without, str) else without)}
    with named(config._name):
        if not config._objective.matchers:
            raise Fault("model.train_cfg.assigner is missing. Add it, to train.")
        for norm in (plan.encoder.norm, *plan.norms):
            if "Sync" in norm.kind and norm.kind.lower() not in left_out:
                raise refusal(norm.kind)
        return augmentation_of(config.to_dict(), config._reading, plan.grid.bounds, left_out)
