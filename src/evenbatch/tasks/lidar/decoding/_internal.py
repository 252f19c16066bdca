"""What the rest of the task needs of this package."""

from evenbatch.tasks.lidar.decoding._anchors import anchors_at, centres, encode
from evenbatch.tasks.lidar.decoding._detections import detections_of
from evenbatch.tasks.lidar.decoding._outputs import Head, head_of
