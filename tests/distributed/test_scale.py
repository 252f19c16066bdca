import pytest

from evenbatch.distributed import loss_scale

from support import training_jobs
from support.launch import on_ranks


def test_ddp_then_gives_the_mean_over_all_targets():
    gradients, in_pair, with_none = zip(*on_ranks(3, training_jobs.scaled_gradient, [7, 3, 0]), strict=True)
    assert gradients == pytest.approx([(sum(range(7)) + sum(range(3))) / 10] * 3)
    assert (in_pair, with_none) == ((0.2, 0.2, None), (0, 0, 0))


def test_one_process_needs_no_group():
    assert (loss_scale(4), loss_scale(0)) == (0.25, 0)


def test_a_group_made_with_no_backend_sends_on_the_device_that_it_has():
    assert on_ranks(2, training_jobs.devices_of_an_unnamed_backend) == [["cpu", "cuda"]] * 2
