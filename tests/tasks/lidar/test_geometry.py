import math
from itertools import product

import numpy as np
import pytest
import shapely
from shapely import affinity

from evenbatch.tasks import lidar
from evenbatch.tasks.lidar._anchors import anchors_at, decode
from evenbatch.tasks.lidar._augment import augmented
from evenbatch.tasks.lidar._overlap import intersections, suppress
from evenbatch.tasks.lidar._pipeline import Augmentation
from evenbatch.tasks.lidar._targets import targets_of

from support import synthetic_lidar


def polygon(x, y, length, width, turn):
    upright = shapely.box(x - length / 2, y - width / 2, x + length / 2, y + width / 2)
    return affinity.rotate(upright, turn, (x, y), use_radians=True)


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
    config = lidar.read_config(synthetic_lidar.document(data_preprocessor__voxel_layer__max_voxels=most))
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


@pytest.mark.parametrize("seed", range(4))
def test_targets_are_those_of_a_table_of_every_anchor_against_every_box(seed):
    config, rng = lidar.read_config(synthetic_lidar.document()), np.random.default_rng(seed)
    boxes = rng.uniform([0, -6, -2, 1.5, 0.6, 1, -4], [12, 6, -1, 4.5, 2, 2, 4], (12, 7))
    classes, anchors = (
        (boxes[:, 3] < 2.5).astype(int),
        anchors_at(config._architecture.anchors, (24, 24), np.arange(2304)),
    )

    def upright(rows):
        return np.array(
            [polygon(*row[[0, 1, 3, 4]], round(row[6] / math.pi * 2) * math.pi / 2).envelope for row in rows]
        )

    ones, others = upright(boxes)[:, None], upright(anchors)
    shared = shapely.area(shapely.intersection(ones, others))
    table = (
        shared / (shapely.area(ones) + shapely.area(others) - shared) * (classes[:, None] == np.arange(2304) // 2 % 2)
    )
    wanted = np.where(table.max(0) >= 0.55, table.argmax(0), np.where(table.max(0) < 0.4, -1, -2))
    for box, row in enumerate(table):
        wanted[(row > row.max() - 1e-7) & (row.max() >= 0.2)] = box
    found = targets_of(boxes, classes, config)
    positive = found.positive.numpy()
    assert sorted(positive) == np.flatnonzero(wanted >= 0).tolist() != []
    assert sorted(found.ignored.tolist()) == np.flatnonzero(wanted == -2).tolist()
    assert decode(anchors[positive], found.codes.numpy()) == pytest.approx(boxes[wanted[positive]], abs=1e-5)
    assert found.directions.tolist() == (np.cos(boxes[wanted[positive], 6]) < 0).tolist()
