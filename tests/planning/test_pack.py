import bisect

import numpy as np
import pytest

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
