"""A scan's boxes, from either kind of head."""

import numpy as np

from evenbatch.tasks.lidar.config._internal import Anchors, Config
from evenbatch.tasks.lidar.data._internal import Detections, raised
from evenbatch.tasks.lidar.decoding._anchors import best_anchors
from evenbatch.tasks.lidar.decoding._centres import best_centres
from evenbatch.tasks.lidar.decoding._outputs import ArrayHead


def detections_of(head: ArrayHead, config: Config, pillars: int, points: int) -> Detections:
    """A scan with no pillars has no boxes."""
    settings, rule = config._architecture.head, config._selection
    if not pillars:
        return Detections([], np.zeros(0), np.zeros((0, settings.values)), 0, 0)
    best = best_anchors(head, settings, rule) if isinstance(settings, Anchors) else best_centres(head, settings, rule)
    boxes = raised(best.boxes, -config._reading.units.z_shift)  # back in the frame of the user's scans
    return Detections([config.classes[number] for number in best.classes], best.scores, boxes, pillars, points)
