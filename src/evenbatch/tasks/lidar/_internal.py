"""What other layers need of this package, and users do not. The names in `_pytorch.py` are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from evenbatch.tasks.lidar._detect import detect_frames, score_model
from evenbatch.tasks.lidar._exported import INPUTS, OUTPUTS, Session
from evenbatch.tasks.lidar._extra import require_pytorch
from evenbatch.tasks.lidar._page import page
from evenbatch.tasks.lidar.config._internal import Section, Sensor, check_same_model, import_mmengine, read_document
from evenbatch.tasks.lidar.data._internal import check_scan, scan_of

if TYPE_CHECKING:
    from evenbatch.tasks.lidar._pytorch import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name.startswith("_"):  # the import system asks every module for __path__
            raise AttributeError(name)
        require_pytorch()
        return getattr(import_module("evenbatch.tasks.lidar._pytorch"), name)
