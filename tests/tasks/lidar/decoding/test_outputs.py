import numpy as np
import pytest

from evenbatch.tasks.lidar.decoding._outputs import best_of, scores_of


@pytest.mark.parametrize("least_score", [0, 0.3, 0.99, 1])
@pytest.mark.parametrize("most", [None, 1, 7, 100])
def test_the_best_logits_are_those_of_a_whole_stable_sort(least_score, most):
    rng = np.random.default_rng(0)
    for count, decimals in ((0, 0), (9, 0), (500, 0), (5000, 1), (5000, 6)):
        logits = rng.normal(0, 2, count).round(decimals).astype(np.float32)
        for values in (logits, np.sort(logits), np.zeros_like(logits)):
            order = np.argsort(-values, kind="stable")
            wanted = order[1 / (1 + np.exp(-values[order].astype(float))) > least_score][:most]
            assert best_of(values, least_score, most).tolist() == wanted.tolist()


def test_scores_do_not_overflow():
    assert scores_of(np.float32([-1e30, 0, 1e30])).tolist() == [0, 0.5, 1]
