"""LiDAR: pillar models from mmdet3d's configs and checkpoints, trained, scored, and run as ONNX."""

from evenbatch._support.extras import require

require("lidar", "torch", "accelerate", "mmengine", "onnx", "onnxruntime", "PIL")


from evenbatch.tasks.lidar._detect import DetectionTask, detect, write_results
from evenbatch.tasks.lidar._load import load
from evenbatch.tasks.lidar._task import PillarTask
from evenbatch.tasks.lidar.config._internal import Config, read_config
from evenbatch.tasks.lidar.data._internal import Detections, Scan, read_scan, voxelize
from evenbatch.tasks.lidar.folders._internal import Frame, read_frames, score_results
from evenbatch.tasks.lidar.onnx._internal import export

__all__ = [
    "Config",
    "DetectionTask",
    "Detections",
    "Frame",
    "PillarTask",
    "Scan",
    "detect",
    "export",
    "load",
    "read_config",
    "read_frames",
    "read_scan",
    "score_results",
    "voxelize",
    "write_results",
]
