import numpy as np
import pytest

from evenbatch.compat.mindspeed import dist_sort

from support import balanced_jobs
from support.launch import on_ranks


def test_the_transfer_evens_the_counts_with_the_fewest_moves():
    rng = np.random.default_rng(0)
    for _ in range(300):
        counts = rng.integers(0, rng.choice([3, 300]), rng.integers(1, 9))
        transfer, target = dist_sort(given := counts.copy())
        assert np.array_equal(given, counts) and np.ptp(target) <= 1
        assert (counts - transfer.sum(1) + transfer.sum(0)).tolist() == target
        assert transfer.sum() == np.maximum(np.sort(counts) - np.sort(target), 0).sum()


def test_the_last_rank_with_too_many_gives_to_the_last_with_too_few():
    transfer, target = dist_sort([8, 2, 7, 0])
    assert (transfer.tolist(), target) == ([[0, 2, 0, 1], [0] * 4, [0, 0, 0, 3], [0] * 4], [5, 4, 4, 4])


@pytest.mark.parametrize(("counts", "even"), [([200, 0, 5], [69, 68, 68]), ([2, 2], [2, 2])])
def test_rows_go_out_and_come_back_with_their_gradients_between_real_processes(counts, even):
    assert on_ranks(len(counts), balanced_jobs.mindspeed, counts) == even


def test_gradients_go_back_before_ddp_reduces_whichever_parameters_a_rank_uses():
    assert on_ranks(2, balanced_jobs.mindspeed_order) == [["send", "send", "bucket"]] * 2
