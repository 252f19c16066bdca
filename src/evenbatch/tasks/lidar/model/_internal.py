"""What the rest of the task needs of this package."""

from evenbatch.tasks.lidar.model._anchors import Head, head_of, selected
from evenbatch.tasks.lidar.model._encoder import affine
from evenbatch.tasks.lidar.model._network import PointPillars, scan_cost
from evenbatch.tasks.lidar.model._targets import Targets, loss_of, targets_of
