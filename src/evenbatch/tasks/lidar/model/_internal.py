"""What the rest of the task needs of this package."""

from evenbatch.tasks.lidar.model._anchor_head import AnchorHead
from evenbatch.tasks.lidar.model._centre_head import CentreHead, layers_of
from evenbatch.tasks.lidar.model._encoder import PillarEncoder, affine
from evenbatch.tasks.lidar.model._network import RANDOM, PointPillars, scan_cost
from evenbatch.tasks.lidar.model._outputs import boxes_in
from evenbatch.tasks.lidar.model._pickles import plain_values
from evenbatch.tasks.lidar.model._pillars import Pillars, joined, padded, pillars_of, scans_in, unpadded
from evenbatch.tasks.lidar.model._sparse import Layer, Map, convolved, folded, folded_all, matrix_of, suits_tiles
from evenbatch.tasks.lidar.model._targets import Targets, check_anchors_fit, loss_of, targets_of
from evenbatch.tasks.lidar.model._weights import load_weights
from evenbatch.tasks.lidar.model._winograd import OF_INPUTS, OF_KERNEL, TILE, TO_OUTPUTS
