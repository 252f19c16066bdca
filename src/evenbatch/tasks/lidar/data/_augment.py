"""Flip, turn, scale and shift a scan together with its boxes."""

import math

import numpy as np

from evenbatch._support.types import Floats
from evenbatch.tasks.lidar.config._internal import Augmentation
from evenbatch.tasks.lidar.data._boxes import wrapped
from evenbatch.tasks.lidar.data._scans import Points


def augmented(points: Points, boxes: Floats, how: Augmentation, rng: np.random.Generator) -> tuple[Points, Floats]:
    signs = np.where(rng.random(2) < how.flips, -1, 1)
    (turn, scale), shift = (rng.uniform(low, high) for low, high in (how.turn, how.scale)), rng.normal(0, how.shift)
    cos, sin = math.cos(turn), math.sin(turn)
    matrix = scale * np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) * [*signs, 1]

    points = points.take(rng.permutation(len(points)), axis=0) if how.shuffle else points.copy()
    points[:, :3] = np.einsum("pj,ij->pi", points[:, :3], matrix) + shift
    yaw = np.arctan2(signs[1] * np.sin(boxes[:, 6]), signs[0] * np.cos(boxes[:, 6])) + turn
    return points, np.column_stack(
        [boxes[:, :3] @ matrix.T + shift, boxes[:, 3:6] * scale, wrapped(yaw, 0.5, math.tau)]
    )
