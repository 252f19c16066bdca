import json

import pytest
import torch

from evenbatch.training import Settings, fit

from support import source_jobs
from support.launch import on_ranks


def test_two_ranks_log_each_sources_share_and_loss_and_resume_on_one(tmp_path):
    first, second = on_ranks(2, source_jobs.train, tmp_path, 30)
    assert first.sources == second.sources
    result = source_jobs.train(tmp_path, 60)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, 61))
    assert {(name, own["loss"]) for line in lines for name, own in line["sources"].items() if own["loss"]} == {
        ("a", 2),
        ("b", 5),
    }
    assert result.sources["b"]["share"] == pytest.approx(0.75, abs=0.01)
    assert round(result.sources["a"]["passes"] * 50 + result.sources["b"]["passes"] * 30) == result.samples


def test_a_batch_draws_anew_in_each_pass_and_the_same_after_a_resume(tmp_path):
    def draws(out, steps):
        task, drawn = source_jobs.TwoSources(), []
        task.sizes, task.sources = task.sizes[:2], {"a": 1, "b": 1}
        task.batch = lambda indices, rng: torch.full((len(indices), 2), rng.random())
        task.loss = lambda batch: (drawn.append(batch[0, 0].item()), (task.model.bias.sum(), 1))[1]
        fit(task, Settings(out=out, budget=2, accumulate=2, steps=steps, weights={"a": 1, "b": 1}))
        return drawn

    unbroken = draws(None, 6)
    assert len(set(unbroken)) == 12
    assert draws(tmp_path, 2) + draws(tmp_path, 6) == unbroken
