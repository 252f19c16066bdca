"""What the rest of the task needs of this package."""

from evenbatch.tasks.lidar.data._augment import augmented
from evenbatch.tasks.lidar.data._boxes import Detections, intersections, suppress, wrapped
from evenbatch.tasks.lidar.data._pickles import plain_values, read_checkpoint
from evenbatch.tasks.lidar.data._pillars import Pillars, joined, padded, pillars_of, scans_in, sort, unpadded, voxelize
from evenbatch.tasks.lidar.data._scans import (
    CROWDED_OUT,
    NOT_FINITE,
    Points,
    Scan,
    finite_points,
    log_left_out,
    read_scan,
)
