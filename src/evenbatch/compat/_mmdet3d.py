"""The data structures and the runner that mmdeploy takes from mmdet3d, translated to and from ours."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from evenbatch._support.outputs import guard_file, starts_with
from evenbatch.tasks import lidar
from evenbatch.tasks.lidar._internal import (
    INPUTS,
    Sensor,
    boxes_in,
    check_scan,
    evaluate_detector,
    frames_to_test,
    import_mmengine,
    padded,
    pillars_of,
    scan_of,
    unpadded,
)

_METRIC = "Kitti metric/pred_instances_3d/KITTI/"
_METRICS_START = f'{{\n  "{_METRIC}'.encode()
_structures = import_mmengine("mmengine.structures")


@dataclass(frozen=True)
class LiDARInstance3DBoxes:
    tensor: Tensor  # rows of x, y and z at the middle of the bottom, length, width, height, yaw and any velocity

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, chosen: Any) -> "LiDARInstance3DBoxes":
        return LiDARInstance3DBoxes(self.tensor[chosen].view(-1, self.tensor.shape[1]))

    @classmethod
    def cat(cls, boxes: Sequence["LiDARInstance3DBoxes"]) -> "LiDARInstance3DBoxes":
        return cls(torch.cat([one.tensor for one in boxes]))

    def to(self, *arguments: Any, **options: Any) -> "LiDARInstance3DBoxes":
        return LiDARInstance3DBoxes(self.tensor.to(*arguments, **options))

    def cpu(self) -> "LiDARInstance3DBoxes":
        return self.to("cpu")

    @property
    def bottom_center(self) -> Tensor:
        return self.tensor[:, :3]

    @property
    def gravity_center(self) -> Tensor:
        return self.bottom_center + self.dims * self.tensor.new_tensor([0, 0, 0.5])

    @property
    def dims(self) -> Tensor:
        return self.tensor[:, 3:6]

    @property
    def yaw(self) -> Tensor:
        return self.tensor[:, 6]


class Detector:
    """mmengine's two steps, for either kind of model."""

    config: lidar.Config
    _sensor: Sensor

    def data_preprocessor(self, data: Mapping[str, Any], training: bool = False) -> dict[str, Any]:
        """Add the scans' `voxels`, `num_points` and `coors` to the inputs."""
        scans = data["inputs"]["points"]
        parts = padded(pillars_of([points.cpu().numpy() for points in scans], self.config, training), self.config)
        voxels = {name: part.to(scans[0].device) for name, part in zip(INPUTS, parts, strict=True)}
        return {**data, "inputs": {"points": scans, "voxels": voxels}}

    @torch.no_grad()
    def test_step(self, data: Mapping[str, Any]) -> list[Any]:
        """Return each scan's data sample, with its `pred_instances_3d`."""
        model: Any = self
        inputs, samples = data["inputs"], data["data_samples"]
        for points, sample in zip(inputs.get("points", ()), samples, strict=False):
            if not sample.get("surveyed"):
                scan = lidar.Scan(points.cpu().numpy(), 0, sample.get("doubt"))
                check_scan(scan, self.config, self._sensor, sample.get("lidar_path"))
        if "voxels" in inputs:
            voxels, counts, coors = (inputs["voxels"][name] for name in INPUTS)
            pillars = unpadded(voxels, counts, coors, len(samples))
        else:
            pillars = pillars_of([points.cpu().numpy() for points in inputs["points"]], self.config)
        results = [sample.clone() for sample in samples]
        for result, found in zip(results, boxes_in(pillars, model), strict=True):
            result.pred_instances_3d = _structures.InstanceData(
                bboxes_3d=LiDARInstance3DBoxes(torch.from_numpy(found.boxes).float()),
                scores_3d=torch.from_numpy(found.scores).float(),
                labels_3d=torch.tensor([self.config.classes.index(name) for name in found.labels], dtype=torch.int64),
            )
        return results


def packed(scans: Sequence[Any], config: lidar.Config, device: str, surveyed: bool = False) -> dict[str, Any]:
    """`surveyed` says that these scans have been checked already."""
    points, samples = [], []
    for given in scans:
        scan = scan_of(given, config)
        path = str(given) if isinstance(given, str | os.PathLike) else None
        facts = {"lidar_path": path, "doubt": scan._doubt, "surveyed": surveyed}
        points.append(torch.tensor(scan.points, device=device))
        samples.append(_structures.BaseDataElement(metainfo={name: fact for name, fact in facts.items() if fact}))
    return {"inputs": {"points": points}, "data_samples": samples}


@dataclass(frozen=True)
class DeployTestRunner:
    model: Any
    work_dir: Path
    _log_file: str | os.PathLike[str] | None
    _document: dict[str, Any]
    _device: str

    def test(self) -> dict[str, float]:
        """Return `KittiMetric`'s scores. `work_dir` gets `metrics.json`, and KITTI's files in `results`."""
        config, frames = lidar.read_config(self._document), frames_to_test(self._document)
        find, sensor = partial(self._detect, config), getattr(self.model, "_sensor", config._sensor)
        self.work_dir.mkdir(parents=True, exist_ok=True)
        output = guard_file(
            self.work_dir / "metrics.json", "mmdeploy test", is_earlier_output=starts_with(_METRICS_START)
        )
        scores = evaluate_detector(find, frames, config, self.work_dir / "results", sensor)
        metrics = {_METRIC + name: value for name, value in scores.items()}
        output.write(json.dumps(metrics, indent=2).encode())
        if self._log_file is not None:
            with Path(self._log_file).open("a", encoding="utf-8") as log:
                log.write(json.dumps(metrics) + "\n")
        return metrics

    def _detect(self, config: lidar.Config, scan: lidar.Scan) -> lidar.Detections:
        found = self.model.test_step(packed([scan], config, self._device, surveyed=True))[0].pred_instances_3d
        scores, boxes = (part.double().cpu().numpy() for part in (found.scores_3d, found.bboxes_3d.tensor))
        return lidar.Detections([config.classes[label] for label in found.labels_3d.tolist()], scores, boxes, 0, 0)
