"""Two ranks, under each way of sharing a model, train as one process does. The trial runs in all of them."""

import importlib.util
from importlib.metadata import version

import numpy as np
import pytest

from support import sharded_trainer_jobs, trainer_jobs
from support.launch import on_ranks

SLOW = [
    ("fsdp2", "dpo"),
    ("fsdp2", "summed"),
    ("ddp", "summed"),
    ("zero2", "causal"),
    ("zero3", "causal"),
    ("zero3", "summed"),
]


@pytest.mark.parametrize(
    ("how", "task"), [("fsdp2", "causal"), *(pytest.param(*case, marks=pytest.mark.long) for case in SLOW)]
)
def test_two_ranks_train_and_resume_as_one_process_does(how, task, tmp_path):
    if how.startswith("zero") and not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    expected = sharded_trainer_jobs.trained(None, task, str(tmp_path / "one"))
    for outcome in on_ranks(2, sharded_trainer_jobs.trained, how, task, str(tmp_path / "two")):
        assert isinstance(outcome, dict), outcome
        assert outcome["sharded"] == (how != "ddp")
        np.testing.assert_allclose(outcome["losses"], expected["losses"], rtol=1e-4)
        np.testing.assert_allclose(outcome["weights"], expected["weights"], atol=1e-5)
        np.testing.assert_allclose(outcome["resumed"], outcome["weights"], atol=1e-7)


@pytest.mark.skipif(version("accelerate").startswith("1.12."), reason="its prepare raises a NameError here")
@pytest.mark.parametrize(("processes", "layout"), [(2, "packed"), pytest.param(4, "padded", marks=pytest.mark.long)])
def test_under_tensor_parallelism_the_plan_is_for_the_data_parallel_ranks(processes, layout, tmp_path):
    trainer_jobs.model_of("causal").save_pretrained(tmp_path / "model")
    expected = sharded_trainer_jobs.tensor_parallel(1, layout, str(tmp_path))
    for outcome in on_ranks(processes, sharded_trainer_jobs.tensor_parallel, 2, layout, str(tmp_path)):
        assert isinstance(outcome, dict), outcome
        np.testing.assert_allclose(outcome["logs"], expected["logs"], rtol=1e-4)
        np.testing.assert_allclose(outcome["weights"], expected["weights"], atol=1e-5)
        assert "Processes 0 and 1 share a model" in outcome["refusal"]


def test_every_rank_is_told_of_a_refusal(tmp_path):
    outcomes = on_ranks(2, sharded_trainer_jobs.contrastive, str(tmp_path))
    assert all("not a mean or a sum" in str(outcome) for outcome in outcomes), outcomes
