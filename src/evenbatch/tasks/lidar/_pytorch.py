"""All the names of `__init__.py` and `_internal.py` that need PyTorch."""

from evenbatch.tasks.lidar._checkpoints import config_beside
from evenbatch.tasks.lidar._detection_task import DetectionTask
from evenbatch.tasks.lidar._start import load_to_train
from evenbatch.tasks.lidar._task import PillarTask, trainable
from evenbatch.tasks.lidar._test_runner import evaluate_detector, frames_to_test
from evenbatch.tasks.lidar.model._internal import PointPillars, boxes_in, load_weights, padded, pillars_of, unpadded
from evenbatch.tasks.lidar.onnx._internal import ExportedModule, export, gpu_of, run_on_tensors

__all__ = [
    "DetectionTask",
    "ExportedModule",
    "PillarTask",
    "PointPillars",
    "boxes_in",
    "config_beside",
    "evaluate_detector",
    "export",
    "frames_to_test",
    "gpu_of",
    "load_to_train",
    "load_weights",
    "padded",
    "pillars_of",
    "run_on_tensors",
    "trainable",
    "unpadded",
]
