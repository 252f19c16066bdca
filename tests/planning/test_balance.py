import itertools

import numpy as np
import pytest

from evenbatch.planning._balance import destinations


def peak(costs, places):
    return np.bincount(places, costs).max(initial=0)


@pytest.mark.parametrize("ranks", [8, 64, 1024])
def test_mixed_resolutions_come_within_3_percent_of_the_bound_and_little_moves(ranks):
    for seed in range(20):
        costs = np.random.default_rng(seed).integers(4, 65, (16 * ranks, 2)).prod(axis=1).astype(float)
        homes, places = np.repeat(np.arange(ranks), 16), destinations(costs, np.full(ranks, 16))
        assert peak(costs, places) <= 1.03 * costs.sum() / ranks
        must_move = np.maximum(np.bincount(homes, costs) - costs.sum() / ranks, 0).sum()
        assert costs[places != homes].sum() <= 2 * must_move


@pytest.mark.parametrize(
    ("counts", "after", "moved"),
    [
        ([14, 2], [8, 8], 6),
        ([0, 9, 0], [3, 3, 3], 6),
        ([3, 2], [3, 2], 0),
        ([3, 3, 1, 2], [3, 3, 1, 2], 0),
        ([101, 99], [101, 99], 0),
        ([0, 0], [0, 0], 0),
    ],
)
def test_equal_items_move_only_where_that_pays(counts, after, moved):
    places = destinations(np.ones(sum(counts)), np.array(counts))
    assert np.bincount(places, minlength=len(counts)).tolist() == after
    assert np.count_nonzero(places != np.repeat(range(len(counts)), counts)) == moved


def test_it_is_never_worse_than_before_and_near_the_best_of_all_assignments():
    rng = np.random.default_rng(0)
    for _ in range(200):
        counts = rng.multinomial(rng.integers(1, 7), rng.dirichlet(np.ones(3)))
        costs = rng.integers(0, 12, counts.sum()).astype(float)
        found = peak(costs, destinations(costs, counts))
        best = min(peak(costs, places) for places in itertools.product(range(3), repeat=len(costs)))
        assert found <= min(peak(costs, np.repeat(range(3), counts)), 4 / 3 * best)
