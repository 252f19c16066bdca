"""The budget from memory, and the size of a step, in `fit`."""

import json

import numpy as np
import pytest
import torch

from evenbatch.training import Settings, fit

from support import memory_jobs, training_jobs
from support.launch import apart, on_ranks
from support.sharded_training import several
from support.training_jobs import Toy


def sizes_of(run):
    return [json.loads(line)["size"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def found_in(run):
    return json.loads((run / "settings.json").read_text())["found_budget"]


def test_auto_fills_the_memory_and_trains_as_the_number_that_it_found(tmp_path):
    _, trained, share = apart(memory_jobs.fitted, 1 << 20, out=tmp_path, steps=5)
    fit(task := memory_jobs.Wide(), Settings(budget=found_in(tmp_path), steps=5, device="cpu"))
    assert 0.8 < share <= 1 and torch.equal(trained, training_jobs.weights(task))


@pytest.mark.long
def test_a_run_keeps_its_step_in_less_memory_and_its_budget_in_about_the_same(tmp_path):
    apart(memory_jobs.fitted, 2_000_000, out=tmp_path, steps=2)
    budget = found_in(tmp_path)
    apart(memory_jobs.fitted, 2_030_000, out=tmp_path, steps=3)
    assert found_in(tmp_path) == budget
    result, _, share = apart(memory_jobs.fitted, 900_000, out=tmp_path)
    assert found_in(tmp_path) < budget / 2 and share <= 1 and result.samples == 600
    assert np.median(sizes_of(tmp_path)[3:]) == pytest.approx(budget, rel=0.08)


@pytest.mark.long
def test_ranks_agree_on_a_budget_that_fits_under_ddp_and_fsdp(tmp_path):
    ((budget, share), shares), ((same_budget, _), _) = on_ranks(2, memory_jobs.on_two_ranks, tmp_path)
    assert budget == same_budget and all(0.75 < used <= 1 for used in (share, *shares))


def test_steps_keep_their_size_on_other_ranks_until_the_user_changes_it(tmp_path):
    stated, implied = {"step_budget": 240, "out": tmp_path / "stated"}, {"accumulate": 2, "out": tmp_path / "implied"}
    on_ranks(2, several, *((training_jobs.train, {"samples": 600}, run | {"steps": 4}) for run in (stated, implied)))
    for run, size in ((stated, 240), (implied, 256)):
        training_jobs.train({"samples": 600}, run | {"steps": 8})
        assert all(0.9 * size < step <= size for step in sizes_of(run["out"]))
    training_jobs.train({"samples": 600}, implied | {"steps": 10, "accumulate": 1})
    assert max(sizes_of(implied["out"])[8:]) <= 64


@pytest.mark.parametrize(("fair", "batches"), [(None, 4), (False, 1)])
def test_one_process_takes_a_padded_step_as_four_batches_of_the_same_total(fair, batches):
    task = Toy(samples=600)
    fit(task, Settings(budget=400, layout="padded", fair=fair, steps=5))
    occupied = np.reshape([len(batch) * task.sizes[batch].max() for batch in task.served], (5, batches))
    assert occupied.sum(axis=1).max() <= 400 < 1.25 * occupied.sum(axis=1).mean()


def test_running_out_of_memory_names_the_batch_and_loses_nothing(tmp_path):
    task, failed = Toy(), []

    def loss(batch):
        if len(task.served) == 5:
            failed.extend(batch["indices"].tolist())
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return Toy.loss(task, batch)

    task.loss = loss
    with pytest.raises(torch.OutOfMemoryError, match="resume with a smaller budget loses nothing") as error:
        fit(task, Settings(budget=128, save_every=2, out=tmp_path))
    assert f"{len(failed)} samples, whose sizes add up to {task.sizes[failed].sum()}" in error.value.__notes__[0]
    rest = training_jobs.train({}, {"budget": 40, "out": tmp_path})[2]
    assert sorted(np.concatenate(task.served[:4] + rest)) == list(range(120))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"budget": "big"}, "or 'auto'"),
        ({"memory": "1GiB"}, "only a budget of 'auto'"),
        ({"budget": "auto", "device": "cpu"}, "A CPU has no memory of its own"),
        ({"step_budget": 256, "accumulate": 2}, "accumulate"),
        ({"by": "samples"}, "only a mixture"),
    ],
)
def test_what_does_not_combine_is_refused_before_anything_is_written(tmp_path, settings, words):
    with pytest.raises(ValueError, match=words):
        training_jobs.train({}, settings | {"out": tmp_path / "run"})
    assert not list(tmp_path.iterdir())


def test_a_mixture_takes_weights_by_samples_in_any_window():
    task = Toy(samples=400)
    task.sizes = np.sort(task.sizes)
    task.rows, task.sources = [torch.ones(size, 4) for size in task.sizes], {"short": 200, "long": 200}
    fit(task, Settings(budget=128, steps=30, weights={"short": 1, "long": 1}, by="samples", window=8))
    assert np.mean(np.concatenate(task.served) < 200) == pytest.approx(0.5, abs=0.05)
