"""What other layers need of this package, and users do not."""

from evenbatch.tasks.lidar._detect import boxes_in, check_device, detect_frames, evaluate_detector
from evenbatch.tasks.lidar._load import starting_config
from evenbatch.tasks.lidar._page import page
from evenbatch.tasks.lidar._task import trainable
from evenbatch.tasks.lidar.config._internal import Section, check_same_model, read_document
from evenbatch.tasks.lidar.data._internal import log_doubts, padded, pillars_of, scan_of, unpadded
from evenbatch.tasks.lidar.folders._internal import frames_to_test
from evenbatch.tasks.lidar.model._internal import PointPillars, load_weights
from evenbatch.tasks.lidar.onnx._internal import INPUTS, OUTPUTS, Exported, Session, gpu_of
