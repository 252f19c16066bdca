import numpy as np
import pytest
import torch

import evenbatch as eb
from evenbatch.sampler._internal import size_of


@pytest.mark.parametrize(
    ("sample", "size"),
    [
        ("a text", 6),
        ([], 0),
        ((4, 5, 6), 3),
        (["three", " plain", "words"], 3),
        (list(torch.arange(5)), 5),
        (np.zeros(16000), 16000),
        ([[1] * 30, [1] * 50, [1] * 40, [1] * 9], 200),
        (([1] * 30, [1] * 50), 100),
        (torch.ones(1, 70, dtype=torch.long), 70),
        (torch.zeros(300, 80), 300),
        (np.zeros((2, 4096)), 2),
        ([[0.5] * 80] * 300, 300),
    ],
)
def test_a_sample_is_measured_by_what_it_occupies(sample, size):
    assert size_of(sample) == size


@pytest.mark.parametrize(
    "sample",
    [
        ("query", "document"),
        ["q" * 500, "d" * 500],
        ["who is it", "it is me"],
        ("a text", 1),
        (7, "a text"),
        ([1, 2, 3], 0),
        (torch.zeros(300, 80), torch.ones(12, dtype=torch.long)),
        [{"role": "user", "content": "hello"}],
        np.zeros((1, 16000)),
        torch.zeros(3, 32, 32),
    ],
)
def test_a_sample_with_no_plain_size_is_refused_until_size_is_given(sample):
    for batches in (
        lambda **size: eb.map(list, [sample], 1024, **size),
        lambda **size: eb.Stream([sample], 1024, **size),
    ):
        with pytest.raises(TypeError, match="Pass size="):
            list(batches())
        assert len(list(batches(size=len))) == 1
