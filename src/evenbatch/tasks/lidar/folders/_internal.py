"""What the rest of the task needs of this package."""

from evenbatch.tasks.lidar.folders._database import database_of, grounds_of
from evenbatch.tasks.lidar.folders._evaluation import EvaluationSet
from evenbatch.tasks.lidar.folders._fitting import fitted_config, have_kittis_classes
from evenbatch.tasks.lidar.folders._frames import NO_NUSCENES, Frame, read_frames
from evenbatch.tasks.lidar.folders._labels import (
    TrainingLabels,
    camera_of,
    labels_in,
    objects_in,
    plain_labels,
    training_labels,
)
from evenbatch.tasks.lidar.folders._results import guard_results, lack_2d_boxes, score_results, write_files
from evenbatch.tasks.lidar.folders._scans import Scans
