"""What other layers need of this package, and users do not."""

from evenbatch.tasks.lidar._detect import boxes_in, evaluate_detector
from evenbatch.tasks.lidar._load import load_weights
from evenbatch.tasks.lidar._page import page
from evenbatch.tasks.lidar.config._internal import Section, check_same_model, read_document
from evenbatch.tasks.lidar.data._internal import finite_points, padded, pillars_of, unpadded
from evenbatch.tasks.lidar.kitti._internal import frames_to_test
from evenbatch.tasks.lidar.model._internal import PointPillars
from evenbatch.tasks.lidar.onnx._internal import INPUTS, OUTPUTS, Exported, Session
