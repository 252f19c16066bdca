import math

import numpy as np
import pytest
import shapely

from evenbatch.tasks import lidar
from evenbatch.tasks.lidar.decoding._anchors import anchors_at, decode
from evenbatch.tasks.lidar.model._targets import targets_of

from support import synthetic_lidar
from support.synthetic_lidar import polygon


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
