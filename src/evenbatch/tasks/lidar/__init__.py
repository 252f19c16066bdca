"""LiDAR: PointPillars from mmdet3d's configs and checkpoints, trained, scored by KITTI's rules, and run as ONNX."""

from evenbatch._support.extras import require

require("lidar", "torch", "accelerate", "mmengine", "onnx", "onnxruntime")

from evenbatch.tasks.lidar._anchors import Detections
from evenbatch.tasks.lidar._config import Config, read_config
from evenbatch.tasks.lidar._detect import DetectionTask, detect, write_results
from evenbatch.tasks.lidar._export import export
from evenbatch.tasks.lidar._kitti import Frame, read_frames
from evenbatch.tasks.lidar._model import load
from evenbatch.tasks.lidar._pillars import voxelize
from evenbatch.tasks.lidar._scans import Scan, read_scan
from evenbatch.tasks.lidar._score import score_results
from evenbatch.tasks.lidar._task import PillarTask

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
