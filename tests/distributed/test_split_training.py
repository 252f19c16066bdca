import json

import pytest
import torch

from evenbatch.tasks import lm

from support import split_trainer_jobs as jobs
from support.launch import on_ranks


@pytest.fixture
def folder(tmp_path):
    for name, sizes in (("tokens", (110, 70, 30, 12, 9)), ("held", (100, 20))):
        texts = [json.dumps({"text": f"{name} {size} is a number. ".ljust(size, "x")[:size]}) for size in sizes]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(texts))
        lm.prepare(tmp_path / f"{name}.jsonl", "bytes", tmp_path / name)
    return tmp_path


def test_trainers_learn_what_one_process_does_and_evaluate_between_steps(tmp_path):
    for results in on_ranks(2, jobs.under_trainers, tmp_path):
        assert not isinstance(results, Exception), results
        assert all(computed <= 16 < longest for computed, longest in results)


def test_fit_learns_what_one_process_does_whole_or_sharded(folder):
    split = {"budget": 64, "accumulate": 3, "context_parallel": 2}
    (((steps, weights, loss),),) = on_ranks(1, jobs.under_fit, folder, [{"budget": 512}])
    for results in on_ranks(2, jobs.under_fit, folder, [split, split | {"shard": True}]):
        assert not isinstance(results, Exception), results
        for split_steps, split_weights, split_loss in results:
            assert (steps, split_steps, split_loss) == (2, 2, pytest.approx(loss, rel=1e-4))
            torch.testing.assert_close(split_weights, weights, rtol=1e-3, atol=1e-5)
