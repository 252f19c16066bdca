import bisect

import numpy as np
import pytest
from measures import pairs_again, steps_of

import evenbatch as eb

from support.oracle import AWKWARD


def best_fit_decreasing(sizes, capacity):
    rooms = []
    for size in sorted(sizes, reverse=True):
        tightest = bisect.bisect_left(rooms, size)
        bisect.insort(rooms, (rooms.pop(tightest) if tightest < len(rooms) else capacity) - size)
    return len(rooms)


def check_rows(rows, sizes, capacity):
    assert np.array_equal(np.sort(rows.indices), np.arange(len(sizes)))
    assert rows.offsets[0] == 0 < np.diff(rows.offsets).min()
    assert (np.add.reduceat(sizes[rows.indices], rows.offsets[:-1]) <= capacity).all()


@pytest.mark.parametrize("shape", AWKWARD)
def test_rows_hold_each_sample_once_and_are_no_more_than_best_fit_decreasing(shape):
    rng = np.random.default_rng(0)
    for _ in range(40):
        capacity = int(rng.choice([8, 100, 4096]))
        sizes = np.ceil(AWKWARD[shape](rng, int(rng.integers(1, 600)), capacity))
        rows = eb.pack(sizes, capacity)
        check_rows(rows, sizes, capacity)
        assert len(rows) <= best_fit_decreasing(sizes.tolist(), capacity)


def test_two_dimensions_fit_both_capacities():
    sizes = np.random.default_rng(0).integers(0, [50, 500], (3000, 2))
    rows = eb.pack(sizes, [400, 4000])
    check_rows(rows, sizes, [400, 4000])
    assert len(rows) <= 1.05 * (sizes.sum(axis=0) / [400, 4000]).max()


def test_rows_can_be_iterated_and_indexed():
    sizes = np.array([3, 5, 2, 6, 4, 4])
    rows = eb.pack(sizes, 8)
    assert sorted(sorted(row.tolist()) for row in rows) == [[0, 1], [2, 3], [4, 5]]
    assert [rows[row].tolist() for row in (0, 1, -1)] == [row.tolist() for row in rows]
    assert list(eb.pack([], 8)) == []
    with pytest.raises(IndexError, match="no row 3 in 3"):
        rows[3]


def test_no_samples_give_no_rows():
    assert eb.pack([], 8).offsets.tolist() == [0]


def test_a_sample_over_the_capacity_is_named():
    with pytest.raises(ValueError, match=r"sizes\[1\].*over the capacity of 8"):
        eb.pack([1, 9], 8)


@pytest.mark.parametrize(
    ("name", "capacity", "best_fit"), [("squad_bert384", 384, 40_631), ("wikipedia_bert512", 512, 8_138_483)]
)
def test_real_histograms_need_fewer_rows_than_best_fit_decreasing(real, name, capacity, best_fit):
    rows = eb.pack(real(name), capacity)
    check_rows(rows, real(name), capacity)
    assert len(rows) < best_fit


def first_fit_decreasing(sizes, capacity, weights):
    rooms, used = np.tile(capacity, (len(sizes), 1)), 0
    for size in sizes[np.argsort(-weights, kind="stable")]:
        first = (rooms[: used + 1] >= size).all(axis=1).argmax()
        rooms[first] -= size
        used = max(used, first + 1)
    return used


@pytest.mark.parametrize("cases", [25, pytest.param(500, marks=pytest.mark.long)])
def test_several_dimensions_take_no_more_rows_than_first_fit_decreasing(cases):
    rng = np.random.default_rng(0)
    for _ in range(cases):
        capacity, samples = np.full(rng.integers(2, 5), 2**20), rng.integers(1, 700)
        sizes = rng.integers(0, 2**20 // rng.choice([1, 1, 2, 3, 10], len(capacity)), (samples, len(capacity)))
        rows = eb.pack(sizes, capacity)
        check_rows(rows, sizes, capacity)
        assert len(rows) <= min(first_fit_decreasing(sizes, capacity, one) for one in (sizes.max(1), sizes.sum(1)))


def test_a_large_tight_fit_in_two_dimensions_is_short_and_still_a_shuffle():
    sizes = np.random.default_rng(0).integers(1, 4096, (20000, 2))
    rows = eb.pack(sizes, [4096, 4096])
    check_rows(rows, sizes, [4096, 4096])
    assert len(rows) <= 10_213
    first, second = (eb.plan(sizes, [4096, 4096], layout="packed", epoch=epoch) for epoch in (0, 1))
    check_rows(second, sizes, [4096, 4096])
    assert len(first) == len(second) <= 1.01 * len(rows)
    assert pairs_again(steps_of(first), steps_of(second), len(sizes)) < 0.2


def test_two_full_dimensions_take_under_a_hundredth_more_steps_and_are_a_fresh_draw():
    sizes = np.random.default_rng(0).integers(20, 2049, (40_000, 2))
    first, second = (eb.plan(sizes, [32_768] * 2, layout="packed", ranks=2, epoch=epoch) for epoch in (0, 1))
    check_rows(second, sizes, [32_768] * 2)
    assert len(first) == len(second) <= 1.007 * sizes.sum(axis=0).max() / (2 * 32_768)
    assert pairs_again(steps_of(first), steps_of(second), len(sizes)) < 0.005


@pytest.mark.parametrize("shape", AWKWARD)
def test_a_column_with_no_budget_costs_no_rows(shape):
    rng = np.random.default_rng(0)
    sizes = AWKWARD[shape](rng, 1500, 4096).astype(float)
    both = np.column_stack([sizes, rng.lognormal(0, 2, len(sizes))])
    rows = eb.pack(both, [4096, None])
    check_rows(rows, sizes, 4096)
    assert len(rows) == len(eb.pack(sizes, 4096))
    for layout in ("packed", "padded"):
        plan = eb.plan(both, [4096, None], layout=[layout, "packed"], ranks=4)
        assert len(plan) == len(eb.plan(sizes, 4096, layout=layout, ranks=4))


@pytest.mark.parametrize("scale", [1, 0.37])
def test_rows_of_two_or_three_samples_are_nearly_the_fewest(scale):
    sizes = np.random.default_rng(0).integers(300, 371, 30_000) * scale
    rows = eb.pack(sizes, 1000 * scale)
    check_rows(rows, sizes, 1000 * scale)
    assert len(rows) <= (10_250 if scale == 1 else 10_350)  # an exact fit of floats may be missed
    plan = eb.plan(sizes, 1000 * scale, layout="packed")
    check_rows(plan, sizes, 1000 * scale)
    assert len(plan) <= 1.01 * len(rows)


def test_narrow_ranges_of_size_are_packed_whole_and_within_the_capacity():
    rng = np.random.default_rng(0)
    for _ in range(30):
        low = rng.uniform(0.12, 0.45)
        sizes = rng.uniform(low, low * rng.uniform(1.05, 1.6), rng.integers(500, 9000)) * 1000
        sizes = np.round(sizes, rng.choice([0, 5])) * (rng.random(len(sizes)) > rng.choice([0, 0.01]))
        check_rows(eb.pack(sizes, 1000), sizes, 1000)
