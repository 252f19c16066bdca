import hashlib
import json
import os
import pickle
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import evenbatch as eb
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
    return max(int(path.name.removeprefix("step-")) for path in (folder / "checkpoints").iterdir())


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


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
        [(training_jobs.killed_before_a_sync, at) for at in (1, 4, 6, 7)],
        [(training_jobs.killed_before_a_rename, at) for at in (1, 4, 6, 11)],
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


def flip_a_bit(path, at=-10):
    stored = bytearray(path.read_bytes())
    stored[at] ^= 1
    path.write_bytes(stored)


def tensors_in(checkpoint):
    return next(checkpoint.glob("*.safetensors"))


def store_state(checkpoint, state):
    """With a checksum that matches, so that it is loaded."""
    torch.save(state, checkpoint / "state.pt")
    checksums = json.loads((checkpoint / "checksums.json").read_text())
    checksums["state.pt"] = hashlib.sha256((checkpoint / "state.pt").read_bytes()).hexdigest()
    (checkpoint / "checksums.json").write_text(json.dumps(checksums))


DAMAGE = {
    "a bit in a tensor": lambda checkpoint: flip_a_bit(tensors_in(checkpoint)),
    "a bit in the state": lambda checkpoint: flip_a_bit(checkpoint / "state.pt", 500),
    "cut short": lambda checkpoint: os.truncate(tensors_in(checkpoint), 200),
    "a file gone": lambda checkpoint: tensors_in(checkpoint).unlink(),
    "no checksums": lambda checkpoint: (checkpoint / "checksums.json").write_text("[]"),
    "code": lambda checkpoint: store_state(checkpoint, {"format": Trap(checkpoint.parents[1] / "ran")}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, caplog, damage):
    options = settings(tmp_path, steps=10)
    _, expected, _ = training_jobs.train({}, options)
    before, lines = contents(tmp_path), history(tmp_path)
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"step-8", "step-10"}
    DAMAGE[damage](tmp_path / "checkpoints/step-10")
    _, found, served = training_jobs.train({}, options)
    assert "step-10 is damaged. Falling back on" in caplog.text and len(served) == 4
    assert torch.equal(found, expected) and history(tmp_path) == lines
    assert contents(tmp_path).keys() == before.keys()
    assert contents(tmp_path)["model.safetensors"] == before["model.safetensors"]


@pytest.mark.parametrize("damage", ["a bit in a tensor", "code", "newer"])
def test_a_run_with_no_usable_checkpoint_is_refused_and_runs_nothing(tmp_path, damage):
    training_jobs.train({}, settings(tmp_path, steps=2))
    DAMAGE.get(damage, lambda checkpoint: store_state(checkpoint, {"format": 4}))(tmp_path / "checkpoints/step-2")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="Upgrade" if damage == "newer" else "damaged"):
        training_jobs.train({}, settings(tmp_path))
    assert contents(tmp_path) == before


def test_a_pickle_among_the_tensors_is_never_read(tmp_path):
    training_jobs.train({}, settings(tmp_path, steps=2))
    (tmp_path / "checkpoints/step-2/.metadata").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    assert len(training_jobs.train({}, settings(tmp_path, steps=3))[2]) == 2
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["run-1", "run-2"])
def test_a_stored_run_resumes(tmp_path, name):
    shutil.copytree(FIXTURES / name, tmp_path / "run")
    task, stored = training_jobs.stored_task(), load_file(FIXTURES / name / "model.safetensors")
    result = fit(task, Settings(budget=64, lr=0.0, out=tmp_path / "run"))
    assert (result.samples, len(history(tmp_path / "run"))) == (30, result.steps)
    assert 0 < len(task.served) < len(eb.BatchSampler(task.sizes, 64, layout="packed"))
    ranks = {"run-1": 1, "run-2": 2}[name]  # its steps keep their size
    assert len(task.served) == ranks * (result.steps - len(history(FIXTURES / name)))
    assert all(torch.equal(stored[name], weight) for name, weight in task.model.state_dict().items())
    assert json.loads((tmp_path / "run/settings.json").read_text())["format"] == 3


@pytest.mark.parametrize("kind", ["tensor", "code"])
def test_a_bad_checkpoint_of_format_1_is_refused(tmp_path, kind):
    path = shutil.copytree(FIXTURES / "run-1", tmp_path / "run") / "checkpoint.pt"
    if kind == "tensor":
        weight = torch.load(path, weights_only=True)["model"]["0.weight"]
        flip_a_bit(path, path.read_bytes().index(weight.numpy().tobytes()) + 20)
    else:
        torch.save({"format": Trap(tmp_path / "run/ran")}, path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="damaged"):
        fit(training_jobs.stored_task(), Settings(budget=64, out=tmp_path / "run"))
    assert contents(tmp_path) == before


def test_keep_best_keeps_the_best_model_over_a_resume(tmp_path):
    def train(steps, losses, samples=2):
        task, held_out, seen = Toy(), Toy(samples), {}
        held_out.model = task.model

        def metric(_):
            seen[losses[0]] = task.model[0].weight.detach().clone()
            return {"loss": losses.pop(0)}

        held_out.metric = metric
        options = Settings(budget=64, steps=steps, evaluate_every=2, keep_best=True, out=tmp_path)
        return fit(task, options, validation=held_out), seen

    def kept():
        return load_file(tmp_path / "model.safetensors")["0.weight"]

    result, seen = train(8, [None, 3.0, 2.0, 2.5])
    assert (result.best["step"], result.validation) == (6, {"loss": 2.5}) and torch.equal(kept(), seen[2.0])
    assert train(10, [2.1])[0].best["step"] == 6 and torch.equal(kept(), seen[2.0])
    result, seen = train(12, [1.0])
    (tmp_path / "model.safetensors").unlink()
    assert train(12, [])[0] == result and torch.equal(kept(), seen[1.0])
    with pytest.raises(ValueError, match="other validation"):
        train(14, [0.1], samples=3)


def test_tensorboard_gets_the_metrics(tmp_path):
    task, held_out = Toy(), Toy(samples=2)
    held_out.model, held_out.metric = task.model, lambda _: {"all": {"f1": 7.0}}
    fit(task, Settings(budget=64, steps=3, track="tensorboard", out=tmp_path), validation=held_out)
    events = EventAccumulator(str(tmp_path / "trackers" / tmp_path.name)).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(
        [one["loss"] for one in history(tmp_path)]
    )
    assert [(event.step, event.value) for event in events.Scalars("validation/all/f1")] == [(3, 7.0)]
