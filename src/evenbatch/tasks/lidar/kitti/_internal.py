"""What the rest of the task needs of this package."""

from evenbatch.tasks.lidar.kitti._camera import Camera
from evenbatch.tasks.lidar.kitti._files import Frame, Objects, frames_to_test, labels_of, one_word, read_frames
from evenbatch.tasks.lidar.kitti._results import check_result_folder, score_results, write_objects
from evenbatch.tasks.lidar.kitti._scans import Scans
from evenbatch.tasks.lidar.kitti._score import scored
