"""What other layers need of this package, and users do not."""

from evenbatch.tasks.lidar._detect import boxes_in, check_device, detect_frames, evaluate_detector
from evenbatch.tasks.lidar._load import config_beside, load_to_train
from evenbatch.tasks.lidar._page import page
from evenbatch.tasks.lidar._task import trainable
from evenbatch.tasks.lidar.config._internal import Section, Sensor, check_same_model, import_mmengine, read_document
from evenbatch.tasks.lidar.data._internal import check_scan, padded, pillars_of, scan_of, unpadded
from evenbatch.tasks.lidar.folders._internal import frames_to_test
from evenbatch.tasks.lidar.model._internal import PointPillars, load_weights
from evenbatch.tasks.lidar.onnx._internal import INPUTS, OUTPUTS, Exported, Session, gpu_of
