import numpy as np
import pytest
import torch

from evenbatch.compat.cs336 import run_get_batch
from evenbatch.tasks.lm import get_batch


def test_every_start_is_as_likely_and_targets_are_the_next_tokens():
    inputs, targets = run_get_batch(np.arange(40, dtype=np.uint16)[::2], 16_000, 4, "cpu", np.random.default_rng(0))
    assert torch.equal(inputs, inputs[:, :1] + torch.arange(0, 8, 2)) and torch.equal(targets, inputs + 2)
    assert all(part.dtype == torch.int64 and part.is_contiguous() for part in (inputs, targets))
    assert torch.bincount(inputs[:, 0] // 2).tolist() == pytest.approx([1000] * 16, abs=130)


def test_a_generator_decides_the_windows():
    one, other = (get_batch(np.arange(999), 8, 4, "cpu", torch.Generator().manual_seed(3))[0] for _ in range(2))
    assert torch.equal(one, other)


def test_starts_reach_past_four_billion_in_a_memory_map(tmp_path):
    sparse = np.memmap(tmp_path / "tokens", np.uint8, mode="w+", shape=5 << 30)
    starts = torch.randint(len(sparse) - 2, (64,), generator=torch.Generator().manual_seed(0))
    sparse[starts] = 7
    assert starts.max() > 1 << 32
    assert get_batch(sparse, 64, 2, "cpu", torch.Generator().manual_seed(0))[0].tolist() == [[7, 0]] * 64


def test_a_bad_device_is_pytorchs_error():
    with pytest.raises((RuntimeError, AssertionError), match=r"CUDA|NVIDIA"):
        get_batch(np.arange(9), 2, 3, "cuda:99")


@pytest.mark.parametrize(("dataset", "message"), [(np.arange(3), "has 3 tokens"), (np.ones(9), "integer tokens")])
def test_a_bad_dataset_is_named(dataset, message):
    with pytest.raises(ValueError, match=message):
        get_batch(dataset, 2, 3, "cpu")
