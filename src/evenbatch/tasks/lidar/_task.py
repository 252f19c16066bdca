"""Train PointPillars on a folder of labelled scans."""

import json
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evenbatch._support.reading.text import Fault, named
from evenbatch._support.types import Flags, Floats
from evenbatch.tasks.lidar._load import store
from evenbatch.tasks.lidar.config._internal import Augmentation, Config, augmentation_of, refusal
from evenbatch.tasks.lidar.data._internal import Pillars, augmented, joined, pasted, sort
from evenbatch.tasks.lidar.folders._internal import Frame, Scans, database_of, grounds_of, training_labels
from evenbatch.tasks.lidar.model._internal import (
    RANDOM,
    PointPillars,
    Targets,
    log_misfits,
    loss_of,
    scan_cost,
    targets_of,
)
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
        camera_view: Cut a KITTI folder's scans to what the camera sees, since KITTI labels nothing else.
        augment: Paste objects into the scans, and flip, turn and scale them, as the config says.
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
        config, self.model, self._augment = model.config, trainable(model), augment
        self._how, self._scans = _augmentation(config, without), Scans(frames, config, bool(camera_view))
        self._labels = training_labels(frames, config.classes, camera_view)
        boxes, classes, _ = map(np.concatenate, zip(*self._labels, strict=True))
        if not (inside := _inside(boxes, config._architecture.grid.bounds)).any():
            raise ValueError(
                f"No label is in the config's point_cloud_range, {list(config._architecture.grid.bounds)}. Give the "
                "labels in metres from the sensor, or change the range."
            )
        log_misfits(boxes[inside], classes[inside], config)
        if config._unfollowed:
            _log.info("The flags take the place of these settings of the config: %s.", ", ".join(config._unfollowed))
        survey = self._scans.survey(True, None if self.model._source == RANDOM else model._intensity)
        self.sizes, self.cost = survey.pillars, scan_cost(config)
        if survey.pillars.any():
            model._intensity = float(f"{np.median(survey.intensities[survey.pillars > 0]):.3g}")
        self._scans.check_label_z([own.boxes for own in self._labels])
        pasting = self._how.pasting if augment else None
        self._database = pasting and database_of(self._scans, self._labels, config.classes, pasting)
        self._grounds = grounds_of(frames) if pasting and pasting.on_ground else [None] * len(frames)

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> _Batch:
        """These frames' pillars and targets, augmented if there is an `rng`."""
        config, scans, targets = self.model.config, [], []
        for index in indices:
            points, (boxes, classes, _) = self._scans.points(index), self._labels[index]
            if self._database and rng is not None:
                points, boxes, classes = pasted(points, boxes, classes, self._database, self._grounds[index], rng)
            if self._augment and rng is not None:
                points, boxes = augmented(points, boxes, self._how, rng)
            inside = _inside(boxes, self._how.box_bounds)
            scans.append((points, sort(points, config, training=True, bounds=self._how.bounds)))
            targets.append(targets_of(boxes[inside], classes[inside], config))
        return joined(scans), targets

    def loss(self, batch: _Batch) -> tuple[Tensor, int]:
        """The focal, box and direction losses, summed, and the count of positive anchors."""
        return self._losses(batch).sum(), sum(_counts(batch))

    def predict(self, batch: _Batch) -> list[tuple[float, int]]:
        """Each scan's loss, and its count of targets."""
        return list(zip(self._losses(batch).tolist(), _counts(batch), strict=True))

    def metric(self, results: list[tuple[float, int]]) -> dict[str, Any]:
        """The mean loss."""
        return mean_loss(results)

    def blocks(self) -> list[torch.nn.Module]:
        """None, since the sparse convolutions read the layers' weights and do not call the layers."""
        return []

    def identity(self) -> dict[str, Any]:
        """The labels, the config, the first weights and how the scans are read."""
        # The boxes' sizes are as they were read, so they are the same on every machine. Their places are not.
        labels = ((boxes[:, 3:6].tolist(), classes.tolist()) for boxes, classes, _ in self._labels)
        data = zip((frame.name for frame in self._scans.frames), labels, strict=True)
        config = json.dumps(self.model.config.to_dict(), sort_keys=True)
        reading = self.model.config._reading
        return {
            "data": digest_of(data),
            "config": digest_of([config]),
            "model": self.model._source,
            "scales": {"intensity": reading.intensity_scale, "length": reading.length_scale},
            "label_z": "centre" if any(frame._centred for frame in self._scans.frames) else "bottom",
        }

    def export(self, folder: Path) -> None:
        """Write the weights and the config."""
        store(self.model, folder)

    def _losses(self, batch: _Batch) -> Tensor:
        heads, objective = self.model._heads(batch[0]), self.model.config._objective
        return torch.stack([loss_of(head, own, objective) for head, own in zip(heads, batch[1], strict=True)])


def trainable(model: Model) -> PointPillars:
    if not isinstance(model, PointPillars):
        raise ValueError("An exported file cannot be trained. Pass the checkpoint or the run that it came from.")
    with named((config := model.config)._name):
        if not config._architecture.trainable:
            raise Fault(
                "training is not supported for CenterPoint, MVXFasterRCNN or boxes with velocity. Train it in "
                "mmdet3d, or use a VoxelNet config, such as the built-in one. detect and export do run it."
            )
        if config._reading.sweeps:
            raise Fault("training does not merge sweeps. Take LoadPointsFromMultiSweeps out of the config.")
        if not config._objective.matchers:
            raise Fault("model.train_cfg.assigner is missing. Add it, to train.")
    return model


def _inside(boxes: Floats, bounds: Sequence[float]) -> Flags:
    return np.all((boxes[:, :2] > bounds[:2]) & (boxes[:, :2] < bounds[3:5]), axis=1)


def _counts(batch: _Batch) -> list[int]:
    return [max(len(targets.positive), 1) for targets in batch[1]]  # a scan with no objects is one target


def _augmentation(config: Config, without: Collection[str]) -> Augmentation:
    plan = config._architecture
    left_out = {name.lower() for name in ([without] if isinstance(without, str) else without)}
    with named(config._name):
        for norm in (plan.encoder.norm, *plan.norms):
            if "Sync" in norm.kind and norm.kind.lower() not in left_out:
                raise refusal(norm.kind)
        return augmentation_of(config.to_dict(), config._reading, plan.grid.bounds, left_out)
