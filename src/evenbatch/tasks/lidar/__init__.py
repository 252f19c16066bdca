"""LiDAR: pillar models from mmdet3d's configs and checkpoints, trained, scored, and run as ONNX.

An exported file runs without PyTorch, so the names that need it are imported when they are first used.
"""

from typing import TYPE_CHECKING, Any

from evenbatch.tasks.lidar import _internal
from evenbatch.tasks.lidar._detect import detect, write_results
from evenbatch.tasks.lidar._load import load
from evenbatch.tasks.lidar.config._internal import Config, read_config
from evenbatch.tasks.lidar.data._internal import Detections, Scan, read_scan, voxelize
from evenbatch.tasks.lidar.folders._internal import Frame, read_frames, score_results

if TYPE_CHECKING:
    from evenbatch.tasks.lidar._detection_task import DetectionTask
    from evenbatch.tasks.lidar._task import PillarTask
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


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_internal, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
