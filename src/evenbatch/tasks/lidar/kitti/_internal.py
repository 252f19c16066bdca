"""What the rest of the task needs of this package."""

from evenbatch.tasks.lidar.kitti._camera import AHEAD, Camera, read_camera
from evenbatch.tasks.lidar.kitti._files import (
    MOST_OBJECTS,
    SCORE,
    Objects,
    class_key,
    fields_in,
    is_number,
    label_fields,
    lines_in,
    numbers_of,
    one_word,
    read_objects,
    text_of_objects,
)
from evenbatch.tasks.lidar.kitti._score import difficulties, have_2d_boxes, least_overlap, scored, scored_in_full
