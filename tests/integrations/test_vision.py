import pytest
import torch

from evenbatch.integrations.transformers import balance_vision

from support import balanced_jobs
from support.launch import on_ranks


@pytest.mark.parametrize(
    ("family", "counts", "rows"),
    [
        (balanced_jobs.llava, [6, 0], [[6, 3], [0, 3]]),
        (balanced_jobs.llava, [1, 5], [[1, 3], [5, 3]]),
        (balanced_jobs.llava, [0, 0], [[0, 0], [0, 0]]),
        (balanced_jobs.qwen, [6, 0], [[96, 48], [0, 48]]),
        (balanced_jobs.qwen, [0, 1, 3], [[0, 16], [12, 20], [48, 24]]),
    ],
)
def test_the_loss_and_gradients_are_unchanged_and_the_tower_is_shared(family, counts, rows):
    outcomes = on_ranks(len(counts), balanced_jobs.vision, family, counts)
    assert all(isinstance(outcome, tuple) for outcome in outcomes), outcomes
    assert [seen for seen, _, _ in outcomes] == rows
    for _, plain, balanced in outcomes:
        torch.testing.assert_close(balanced, plain, atol=1e-6, rtol=1e-4)


def test_an_unknown_model_is_refused():
    with pytest.raises(ValueError, match="not this Linear"):
        balance_vision(torch.nn.Linear(1, 1))
