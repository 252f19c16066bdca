"""What other layers need of this package, and users do not."""

from evenbatch.tasks.lidar._config import check_same_model
from evenbatch.tasks.lidar._detect import boxes_in, check_result_folder, finite_points, pillars_of, write_objects
from evenbatch.tasks.lidar._documents import read_document
from evenbatch.tasks.lidar._frames import Scans
from evenbatch.tasks.lidar._model import load_weights
from evenbatch.tasks.lidar._network import PointPillars
from evenbatch.tasks.lidar._page import page
from evenbatch.tasks.lidar._pickles import plain_values
from evenbatch.tasks.lidar._pillars import padded, unpadded
from evenbatch.tasks.lidar._pipeline import dataset_of
from evenbatch.tasks.lidar._runtime import INPUTS, OUTPUTS, Exported, Session
from evenbatch.tasks.lidar._score import labels_of, scored
from evenbatch.tasks.lidar._section import Section, kind_of

__all__ = [
    "INPUTS",
    "OUTPUTS",
    "Exported",
    "PointPillars",
    "Scans",
    "Section",
    "Session",
    "boxes_in",
    "check_result_folder",
    "check_same_model",
    "dataset_of",
    "finite_points",
    "kind_of",
    "labels_of",
    "load_weights",
    "padded",
    "page",
    "pillars_of",
    "plain_values",
    "read_document",
    "scored",
    "unpadded",
    "write_objects",
]
