import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from evenbatch.training import Settings, fit

from support import training_jobs
from support.launch import finish, on_ranks, start
from support.training_jobs import Toy, weights

TASK = {"dropout": 0.3, "width": 512}
FIXTURES = Path(__file__).parents[1] / "fixtures"


def settings(folder, **changes):
    return {"out": folder, "epochs": 2, "accumulate": 2, "save_every": 4} | changes


def history(folder):
    return [json.loads(line) | {"seconds": 0} for line in (folder / "metrics.jsonl").read_text().splitlines()]


def saved_step(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)["result"]["steps"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    finish(start(training_jobs.train, TASK, settings(folder := tmp_path_factory.mktemp("unbroken"))))
    return folder


def assert_finishes_as(unbroken, folder):
    finish(start(training_jobs.train, TASK, settings(folder)))
    assert contents(folder).keys() == contents(unbroken).keys()
    assert contents(folder)["model.safetensors"] == contents(unbroken)["model.safetensors"]
    assert history(folder) == history(unbroken)


@pytest.mark.parametrize(
    "kills",
    [
        [
            (training_jobs.killed_in_a_step, 3),
            (training_jobs.killed_in_a_step, 21),
            (training_jobs.killed_in_a_step, 19),
        ],
        [(training_jobs.killed_before_a_sync, at) for at in (1, 3, 4, 5)],
        [(training_jobs.killed_before_a_rename, at) for at in (1, 2, 4, 8)],
        [(training_jobs.killed_half_way_through_a_save, 12)],
    ],
)
def test_a_killed_run_resumes_and_ends_as_an_unbroken_one(unbroken, tmp_path, kills):
    for mishap, at in kills:
        assert finish(start(training_jobs.train, TASK, settings(tmp_path), mishap, at))[0] in (
            -signal.SIGKILL,
            -signal.SIGXFSZ,
        )
    assert_finishes_as(unbroken, tmp_path)


def test_sigterm_saves_first(unbroken, tmp_path):
    (stopped,) = finish(start(training_jobs.train, TASK, settings(tmp_path), training_jobs.terminated, 13))
    assert (stopped.code, saved_step(tmp_path)) == (128 + signal.SIGTERM, 7)
    assert_finishes_as(unbroken, tmp_path)


@pytest.mark.parametrize(
    ("mishap", "words"), [(training_jobs.out_of_room, "Make room"), (training_jobs.poisoned, "not finite at step 6")]
)
def test_a_full_disk_or_a_nan_leaves_the_last_good_checkpoint(unbroken, tmp_path, mishap, words):
    (error,) = finish(start(training_jobs.train, TASK, settings(tmp_path), mishap, 11))
    assert isinstance(error, ValueError) and words in str(error)
    assert (saved_step(tmp_path), list(tmp_path.glob("*.part"))) == (4, [])
    assert_finishes_as(unbroken, tmp_path)


@pytest.mark.parametrize(
    ("mishap", "words"), [(training_jobs.out_of_room, "Make room"), (training_jobs.poisoned, "not finite")]
)
def test_every_rank_stops_with_the_message(tmp_path, mishap, words):
    errors = on_ranks(2, training_jobs.train, TASK, settings(tmp_path), mishap, 11)
    assert all(isinstance(error, ValueError) and words in str(error) for error in errors)
    assert saved_step(tmp_path) == 4


def test_a_run_resumes_on_other_ranks_with_each_sample_once(tmp_path):
    options = settings(tmp_path, epochs=1, accumulate=1)
    assert [stop.code for stop in on_ranks(2, training_jobs.train, {}, options, training_jobs.terminated, 5)] == [
        143,
        143,
    ]
    rest = [
        sample for _, _, served in on_ranks(3, training_jobs.train, {}, options) for batch in served for sample in batch
    ]
    before = training_jobs.train({}, {"accumulate": 2, "steps": 5})[2]
    assert sorted(rest + np.concatenate(before).tolist()) == list(range(120))
    rates = [line["lr"] for line in history(tmp_path)]
    assert rates[1:] == sorted(rates[1:], reverse=True)


def test_a_finished_run_trains_no_more_unless_it_is_lengthened(tmp_path):
    first, found, _ = training_jobs.train({}, settings(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    again, same, served = training_jobs.train({}, settings(tmp_path))
    assert (again, served) == (first, [])
    assert torch.equal(same, found) and len(load_file(tmp_path / "model.safetensors")) == 4
    assert training_jobs.train({}, settings(tmp_path, epochs=3))[0].samples == 360


def test_the_callers_optimiser_and_schedule_run_and_resume(tmp_path):
    def train(out, steps):
        task = Toy()
        sgd = torch.optim.SGD(task.model.parameters(), lr=0.1, momentum=0.9)
        halving = torch.optim.lr_scheduler.LambdaLR(sgd, lambda step: 0.5**step)
        fit(task, Settings(budget=64, steps=steps, out=out), optimizer=sgd, schedule=halving)
        return weights(task)

    train(tmp_path, 2)
    assert torch.equal(train(tmp_path, 4), train(None, 4))
    assert [line["lr"] for line in history(tmp_path)] == [0.1, 0.05, 0.025, 0.0125]
    with pytest.raises(ValueError, match="other optimizer"):
        training_jobs.train({}, {"out": tmp_path})


@pytest.mark.parametrize(("task", "words"), [({"data": 1}, "other sizes"), ({"width": 8}, "other parameters")])
def test_a_run_of_something_else_is_refused_and_left_alone(tmp_path, task, words):
    training_jobs.train({}, settings(tmp_path))
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=words):
        training_jobs.train(task, settings(tmp_path))
    assert contents(tmp_path) == before


def test_a_folder_of_other_files_or_in_use_is_refused(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(ValueError, match="in use"):
        training_jobs.train({}, settings(tmp_path))
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(ValueError, match="holds other files"):
        training_jobs.train({}, settings(tmp_path))
    assert contents(tmp_path) == {"model.safetensors": b"mine"}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("kind", ["cut", "code", "newer"])
def test_a_bad_checkpoint_is_refused_and_runs_nothing(tmp_path, kind):
    training_jobs.train({}, settings(tmp_path, steps=2))
    path = tmp_path / "checkpoint.pt"
    if kind == "cut":
        path.write_bytes(path.read_bytes()[:2000])
    else:
        torch.save({"format": Trap(tmp_path / "ran") if kind == "code" else 2}, path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="Upgrade" if kind == "newer" else "damaged"):
        training_jobs.train({}, settings(tmp_path))
    assert contents(tmp_path) == before


def test_a_stored_run_of_format_1_resumes(tmp_path):
    shutil.copytree(FIXTURES / "run-1", tmp_path / "run")
    task = Toy(samples=0)
    task.sizes = np.arange(1, 31)
    task.rows = [torch.ones(size, 4) for size in task.sizes]
    stored = torch.load(FIXTURES / "run-1/checkpoint.pt", weights_only=True)["model"]
    result = fit(task, Settings(budget=64, lr=0.0, out=tmp_path / "run"))
    assert (result.samples, len(history(tmp_path / "run"))) == (30, result.steps)
    assert 0 < len(task.served) == result.steps - 3
    assert all(torch.equal(stored[name], weight) for name, weight in task.model.state_dict().items())
