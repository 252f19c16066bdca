"""docs/planner.md shows the planner's real arrays."""

from pathlib import Path

import numpy as np

import evenbatch as eb
from evenbatch._support.random import key_of
from evenbatch.planning._internal import Options, problem_of
from evenbatch.planning._items import index_of, shuffled
from evenbatch.planning._size_classes import size_classes
from evenbatch.planning.packed._internal import PackedLayout
from evenbatch.planning.padded._internal import PaddedLayout

from support.oracle import batches_of

SIZES = np.array([30, 100, 20, 50, 99, 30, 60, 20, 50, 30, 70, 40])


def sizes_in(items, offsets):
    return [batch.tolist() for batch in np.split(SIZES[index_of(items)], offsets[1:-1])]


def stages():
    key = key_of(0, 0)
    for layout in ("padded", "packed"):
        problem = problem_of(SIZES, Options(budget=200, layout=layout, ranks=2))
        classes = size_classes(problem.sizes, problem.dimensions, None)
        yield "class sizes", classes.sizes[:, 0].astype(int).tolist()
        yield "class counts", classes.counts.tolist()
        yield "codes", classes.codes.tolist()
        if layout == "padded":
            made = PaddedLayout(classes, 0.02, True)
            yield "band sizes", made._cells.sizes[:, 0].astype(int).tolist()
        else:
            made = PackedLayout(classes, 2, True)
            yield "reference", sizes_in(*made.reference())
            yield "shuffle", SIZES[index_of(shuffled(classes, key_of(key, 0)))].tolist()
        yield "wanted", made.wanted
        yield "batches", sizes_in(*made.batches(-(-made.wanted // 2) * 2, key))
        plan = eb.plan(SIZES, 200, layout=layout, ranks=2)
        yield "in steps", [SIZES[batch].tolist() for batch in batches_of(plan)]
        yield "plan.indices", plan.indices.tolist()
        yield "plan.offsets", plan.offsets.tolist()


def test_the_page_shows_the_arrays_of_each_stage():
    page = (Path(__file__).parents[2] / "docs/planner.md").read_text(encoding="utf-8").splitlines()
    assert [line for name, value in stages() if (line := f"{name:14}{value}") not in page] == []
