"""What the rest of the task needs of this package."""

from evenbatch.tasks.lidar.folders._database import database_of, grounds_of
from evenbatch.tasks.lidar.folders._frames import Frame, frames_to_test, read_frames
from evenbatch.tasks.lidar.folders._labels import TrainingLabels, camera_of, objects_in, plain_labels, training_labels
from evenbatch.tasks.lidar.folders._results import Scorer, guard_results, lack_2d_boxes, score_results, write_files
from evenbatch.tasks.lidar.folders._scans import Scans
