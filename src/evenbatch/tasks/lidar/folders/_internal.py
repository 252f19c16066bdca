"""What the rest of the task needs of this package."""

from evenbatch.tasks.lidar.folders._database import database_of, grounds_of
from evenbatch.tasks.lidar.folders._frames import Frame, frames_to_test, read_frames
from evenbatch.tasks.lidar.folders._labels import TrainingLabels, camera_of, objects_in, training_labels
from evenbatch.tasks.lidar.folders._results import Scorer, check_result_folder, score_results, write_files
from evenbatch.tasks.lidar.folders._scans import Scans
