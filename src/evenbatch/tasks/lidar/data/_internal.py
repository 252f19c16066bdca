"""What the rest of the task needs of this package."""

from evenbatch.tasks.lidar.data._augment import augmented
from evenbatch.tasks.lidar.data._boxes import (
    Boxes,
    Detections,
    centres_inside,
    footprints,
    intersections,
    iou,
    overlaps,
    points_in,
    raised,
    shared_lengths,
    suppress,
    wrapped,
)
from evenbatch.tasks.lidar.data._doubts import Doubt, refuse_or_warn
from evenbatch.tasks.lidar.data._paste import Cutout, Database, pasted
from evenbatch.tasks.lidar.data._pillars import Sorted, sort, voxelize, voxels_of
from evenbatch.tasks.lidar.data._scans import (
    CROWDED_OUT,
    NOT_FINITE,
    SCAN_ENDINGS,
    Points,
    Scan,
    log_left_out,
    read_scan,
    scan_of,
)
from evenbatch.tasks.lidar.data._units import check_scan, doubts_about, ground_under, intensities_agree, top_intensity
