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
from evenbatch.tasks.lidar._checkpoints import store
from evenbatch.tasks.lidar._exported import Exported
from evenbatch.tasks.lidar._load import CANNOT_TRAIN
from evenbatch.tasks.lidar.config._internal import Augmentation, Config, augmentation_of, check_filter, refusal
from evenbatch.tasks.lidar.data._internal import augmented, centres_inside, intensities_agree, pasted, raised, sort
from evenbatch.tasks.lidar.folders._internal import (
    Frame,
    Scans,
    TrainingLabels,
    database_of,
    grounds_of,
    plain_labels,
    training_labels,
)
from evenbatch.tasks.lidar.model._internal import (
    Pillars,
    PointPillars,
    Targets,
    check_anchors_fit,
    joined,
    loss_of,
    scan_cost,
    targets_of,
)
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
        without: Steps of the config's training pipeline to leave out, such as "ObjectSample", or that step's
            "use_ground_plane".
        freeze_norm: Keep batch norm's statistics as they are. By default a trained model's are kept, unless the
            scans' intensities are on another scale than those that it learnt.
    """

    model: PointPillars
    layout = "packed"
    unit = "pillars"

    def __init__(
        self,
        frames: Sequence[Frame],
        model: PointPillars | Exported,
        *,
        camera_view: bool = True,
        augment: bool = True,
        without: Collection[str] = (),
        freeze_norm: bool | None = None,
    ) -> None:
        self.model = model = trainable(model)
        config, learnt = model.config, model._has_learnt
        if freeze_norm and not learnt:
            raise ValueError("Random weights have no batch norm statistics to keep. Leave --freeze-norm out.")
        self._augment, self._camera_view = augment, bool(camera_view) and any(frame._kitti for frame in frames)
        self._left_out = {name.lower() for name in ([without] if isinstance(without, str) else without)}
        self._how, self._scans = _augmentation(config, self._left_out), Scans(frames, config, bool(camera_view))
        z_shift = config._reading.units.z_shift
        self._labels = [
            labels._replace(boxes=raised(labels.boxes, z_shift))
            for labels in training_labels(frames, config.classes, camera_view)
        ]
        _check_labels_fit(self._labels, config)
        pasting = self._how.pasting if augment else None
        on_ground = pasting and pasting.on_ground and "use_ground_plane" not in self._left_out
        self._grounds = grounds_of(frames, z_shift) if on_ground else [None] * len(frames)
        if config._unfollowed:
            _log.info("The flags take the place of these settings of the config: %s.", ", ".join(config._unfollowed))

        survey = self._scans.survey(True, model._sensor, learnt)
        if not learnt and config._reading.has_intensity:
            self._scans.check_one_scale(survey)
        self._scans.check_labels([labels.boxes for labels in self._labels], training=True)
        self.sizes, self.cost, self._digests = survey.pillars, scan_cost(config), survey.digests
        if crowded := np.count_nonzero(survey.crowded_out):
            _log.info("%s scans have more pillars than max_voxels, so each use draws that many.", f"{crowded:,}")
        self._database = self._whole_database = pasting and database_of(
            self._scans, self._labels, config.classes, pasting
        )

        sensor = survey.sensor() if survey.pillars.any() else model._sensor
        if freeze_norm is None:
            freeze_norm = learnt and intensities_agree(sensor.intensity, model._sensor.intensity)
        model._sensor, self._frozen_norms = sensor, freeze_norm

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> _Batch:
        """These frames' pillars and targets, augmented if there is an `rng`."""
        config, scans, targets = self.model.config, [], []
        for index in indices:
            points, (boxes, classes, _) = self._scans.points(index), self._labels[index]
            if self._database and rng is not None:
                points, boxes, classes = pasted(points, boxes, classes, self._database, self._grounds[index], rng)
            if self._augment and rng is not None:
                points, boxes = augmented(points, boxes, self._how, rng)
            pillars = sort(points, config, training=True, bounds=self._how.bounds)
            if pillars.crowded_out and rng is not None and not (self._augment and self._how.shuffle):
                points = rng.permutation(points)  # in a file's order, one whole part of the scene would be dropped
                pillars = sort(points, config, training=True, bounds=self._how.bounds)
            inside = centres_inside(boxes, self._how.box_bounds)
            scans.append((points, pillars))
            targets.append(targets_of(boxes[inside], classes[inside], config))
        return joined(scans), targets

    def loss(self, batch: _Batch) -> tuple[Tensor, int]:
        """The focal, box and direction losses, summed, and the count of positive anchors."""
        if self.model._frozen_norms != self._frozen_norms:  # only now, since a validation task may share the model
            self.model._frozen_norms = self._frozen_norms
            self.model.train(self.model.training)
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

    def sample_key(self, index: int) -> str | None:
        """A hash of the scan's points, so that a copy under another name or in another format is the same frame."""
        return self._digests[index]

    def hold_out(self, indices: Sequence[int]) -> None:
        """Paste no object of these frames."""
        self._database = self._whole_database and self._whole_database.without(set(indices))

    def identity(self) -> dict[str, Any]:
        """The labels, the scans, the config, the first weights, and how the scans are read and varied."""
        # Stored runs have the first five, whose values must stay as they are.
        sizes = ((boxes[:, 3:6].tolist(), classes.tolist()) for boxes, classes, _ in self._labels)
        config, units = self.model.config, self.model.config._reading.units
        return {
            "data": digest_of(zip((frame.name for frame in self._scans.frames), sizes, strict=True)),
            "config": config_digest(config),
            "model": self.model._source,
            "scales": {"intensity": units.intensity_scale, "length": units.length_scale},
            "label_z": "centre" if any(frame._centred for frame in self._scans.frames) else "bottom",
            "z_shift": units.z_shift,
            "labels": digest_of(plain_labels(boxes, classes) for boxes, classes, _ in self._labels),
            "scans": digest_of(self._digests),
            "camera_view": self._camera_view,
            "augment": self._augment,
            "without": sorted(self._left_out),
            "freeze_norm": self._frozen_norms,
        }

    def export(self, folder: Path) -> None:
        """Write the weights and the config."""
        store(self.model, folder)

    def _losses(self, batch: _Batch) -> Tensor:
        heads, objective = self.model._heads(batch[0]), self.model.config._objective
        return torch.stack([loss_of(head, targets, objective) for head, targets in zip(heads, batch[1], strict=True)])


def config_digest(config: Config) -> str:
    return digest_of([json.dumps(json.loads(config._stored), sort_keys=True)])


def trainable(model: PointPillars | Exported) -> PointPillars:
    if not isinstance(model, PointPillars):
        raise ValueError(CANNOT_TRAIN)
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


def _check_labels_fit(labels: Sequence[TrainingLabels], config: Config) -> None:
    boxes, classes, _ = map(np.concatenate, zip(*labels, strict=True))
    bounds = config._architecture.grid.bounds
    if not (inside := centres_inside(boxes, bounds)).any():
        raise ValueError(
            f"No label is in the config's point_cloud_range, {list(bounds)}. Give the labels in metres from the "
            "sensor, or pass --range."
        )
    if outside := np.count_nonzero(~inside):
        _log.info("%s of the %s labels are outside the config's point_cloud_range.", f"{outside:,}", f"{len(boxes):,}")
    check_anchors_fit(boxes[inside], classes[inside], config)


def _counts(batch: _Batch) -> list[int]:
    return [max(len(targets.positive), 1) for targets in batch[1]]  # a scan with no objects is one target


def _augmentation(config: Config, left_out: Collection[str]) -> Augmentation:
    plan = config._architecture
    with named(config._name):
        for norm in (plan.encoder.norm, *plan.norms):
            if "Sync" in norm.kind and norm.kind.lower() not in left_out:
                raise refusal(norm.kind)
        how = augmentation_of(config.to_dict(), config._reading, plan.grid.bounds, left_out)
        if config._checks_ranges:
            check_filter("the training pipeline's PointsRangeFilter", how.bounds, plan.grid)
            check_filter("the training pipeline's ObjectRangeFilter", how.box_bounds, plan.grid, axes=2)
        return how
