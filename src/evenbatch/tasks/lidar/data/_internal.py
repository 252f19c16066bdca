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

__all__ = [
    "CROWDED_OUT",
    "NOT_FINITE",
    "Detections",
    "Pillars",
    "Points",
    "Scan",
    "augmented",
    "finite_points",
    "intersections",
    "joined",
    "log_left_out",
    "padded",
    "pillars_of",
    "plain_values",
    "read_checkpoint",
    "read_scan",
    "scans_in",
    "sort",
    "suppress",
    "unpadded",
    "voxelize",
    "wrapped",
]
