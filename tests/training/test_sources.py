import json

import pytest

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
