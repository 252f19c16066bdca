import math
from itertools import product

import numpy as np
import pytest
import shapely

from evenbatch.tasks import lidar
from evenbatch.tasks.lidar.config._augmentation import Augmentation
from evenbatch.tasks.lidar.data._augment import augmented
from evenbatch.tasks.lidar.data._boxes import intersections, suppress

from support import synthetic_lidar
from support.synthetic_lidar import polygon


def rectangles(seed, count):
    return np.random.default_rng(seed).uniform([-4, -4, 0.1, 0.1, -7], [4, 4, 6, 3, 7], (count, 5))


def test_overlaps_are_shapelys_even_for_boxes_that_coincide_touch_or_nest():
    awkward = [[x, 0, side, 2, turn * math.pi / 4] for x, side, turn in product((0, 1, 2), (2, 4), range(5))]
    boxes = np.concatenate([rectangles(0, 50), awkward])
    shapes = np.array([polygon(*box) for box in boxes])
    wanted = shapely.area(shapely.intersection(shapes[:, None], shapes, grid_size=1e-10))
    assert intersections(boxes, boxes) == pytest.approx(wanted, abs=1e-7)
    assert not intersections(boxes, np.array([[0.0, 0, -1, -1, 0], [0, 0, 0, 2, 0]])).any()


@pytest.mark.parametrize("limit", [0.01, 0.3])
def test_suppression_is_greedy(limit):
    boxes, kept = rectangles(1, 80), []
    shapes = [polygon(*box) for box in boxes]
    for at, shape in enumerate(shapes):
        if all((shape & shapes[other]).area <= limit * (shape | shapes[other]).area for other in kept):
            kept.append(at)
    assert suppress(boxes, limit, 80).tolist() == kept
    assert suppress(boxes, limit, 3).tolist() == kept[:3]


@pytest.mark.parametrize("most", [999, 40])
def test_pillars_come_in_the_order_met_each_with_its_first_points(most):
    edges = [[0, -12, -3, 1], [24, 0, 0, 1], [1, 12, 0, 1], [1, 1, 1, 1], [-1e-6, 0, 0, 1], [3e38, -3e38, 0, 1]]
    points, cells = np.concatenate([edges, synthetic_lidar.scan(0)[0]], dtype=np.float32), {}
    for point in points:
        x, y, z = np.floor((point[:3].astype(float) - synthetic_lidar.RANGE[:3]) / synthetic_lidar.CELL)
        if 0 <= x < 48 and 0 <= y < 48 and z == 0 and ((0, 0, y, x) in cells or len(cells) < most):
            cells.setdefault((0, 0, y, x), []).append(point)
    config = lidar.read_config(synthetic_lidar.document() | {"evenbatch_max_pillars": most})
    voxels, counts, coors = lidar.voxelize(points, config)
    assert list(map(tuple, coors)) == list(cells)
    assert counts.tolist() == [min(len(held), 6) for held in cells.values()]
    assert np.array_equal(voxels, [(held + [np.zeros(4)] * 6)[:6] for held in cells.values()])


@pytest.mark.parametrize("seed", range(6))
def test_augmentation_moves_points_and_boxes_together(seed):
    points, boxes = synthetic_lidar.scan(seed)
    nose = boxes[:, :3] + np.column_stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6]), [0] * 3]) * boxes[:, 3:4]
    points[:3, :3] = nose
    how = Augmentation((0.5, 0.5), (-2, 2), (0.5, 2), (1, 1, 1))
    moved, new = augmented(points, boxes, how, np.random.default_rng(seed))
    heading = np.column_stack([np.cos(new[:, 6]), np.sin(new[:, 6]), [0] * 3])
    assert moved[:3, :3] == pytest.approx(new[:, :3] + heading * new[:, 3:4], abs=1e-4)
    assert not np.allclose(new, boxes, atol=0.1)
    assert np.array_equal(moved[:, 3], points[:, 3])
