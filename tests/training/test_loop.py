import json

import numpy as np
import pytest
import torch

import evenbatch as eb
from evenbatch.training import Settings, fit

from support import training_jobs
from support.launch import finish, on_ranks, start
from support.training_jobs import Toy, weights


def lines_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("clip", [None, 0.05])
def test_a_steps_gradient_is_that_of_its_samples_run_one_by_one(clip, device):
    task, alone = Toy(silent=30), Toy(silent=30)
    sgd = torch.optim.SGD(task.model.parameters(), lr=1.0)
    result = fit(task, Settings(budget=64, accumulate=3, steps=1, clip=clip, precision="fp32"), optimizer=sgd)
    assert weights(task).device == device
    losses, counts = zip(*(alone.loss(alone.batch([n], None)) for batch in task.served for n in batch), strict=True)
    (mean := sum(losses) / sum(counts)).backward()
    torch.nn.utils.clip_grad_norm_(alone.model.parameters(), clip or 1e9)
    gradient = torch.cat([parameter.grad.flatten() for parameter in alone.model.parameters()])
    assert torch.allclose(weights(alone) - weights(task).cpu(), gradient, atol=1e-6)
    assert result.loss == pytest.approx(mean.item())


def test_a_later_steps_gradient_is_divided_by_the_mean_targets_and_its_logged_loss_by_its_own(tmp_path):
    task, alone = Toy(), Toy()
    fit(task, Settings(budget=40, steps=6, lr=0.0, out=tmp_path, device="cpu"))
    counts = []
    for indices, line in zip(task.served, lines_of(tmp_path), strict=True):
        loss, targets = alone.loss(alone.batch(indices, None))
        counts.append(int(targets))
        gradients = torch.autograd.grad(loss / np.mean(counts), list(alone.model.parameters()))
        expected = (loss.item() / counts[-1], float(torch.nn.utils.get_total_norm(gradients)))
        assert (line["loss"], line["gradient_norm"]) == pytest.approx(expected)
    assert len(set(counts)) > 1


@pytest.mark.parametrize("slots", [1, 8])
def test_a_class_of_long_samples_is_learnt_at_its_true_share(slots):
    task = training_jobs.Prior()
    fit(task, Settings(budget=2048, accumulate=slots, epochs=4, lr=0.03 * slots**0.5, weight_decay=0))
    assert task.model[0].softmax(0)[1].item() == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("task", [{"dropout": 0.3, "silent": 60}, {"samples": 3}])
def test_the_same_steps_give_the_same_training_on_any_ranks(tmp_path, task):
    _, expected, _ = training_jobs.train(task, {"accumulate": 4, "epochs": 3, "out": tmp_path / "1"})
    for ranks in (2, 4):
        settings = {"accumulate": 4 // ranks, "epochs": 3, "out": tmp_path / str(ranks)}
        for _, found, _ in on_ranks(ranks, training_jobs.train, task, settings):
            assert torch.allclose(found, expected, atol=1e-5)
        for line, other in zip(lines_of(tmp_path / "1"), lines_of(settings["out"]), strict=True):
            assert line | {"seconds": 0} == pytest.approx(other | {"seconds": 0}, rel=1e-4)


def test_parameters_that_some_batches_skip_train_as_on_one_process_with_two_all_reduces_a_step():
    expected, _ = training_jobs.branching(4)
    for found, all_reduces in on_ranks(2, training_jobs.branching, 2):
        assert torch.allclose(found, expected, atol=1e-6)
        assert all_reduces == {2}


def test_the_callers_accelerator_and_ours_do_not_clash():
    assert finish(start(training_jobs.beside_an_accelerator)) == [[{}, torch.float32, torch.bfloat16, "bf16"]]


def test_a_filler_weighs_nothing():
    _, filled, served = training_jobs.train({"samples": 3}, {"accumulate": 8})
    assert len(served) == 8
    assert torch.allclose(filled, training_jobs.train({"samples": 3}, {"accumulate": 3})[1], atol=1e-6)


def test_a_step_with_no_targets_makes_no_update():
    result, found, _ = training_jobs.train({"silent": 120}, {})
    assert (result.samples, result.loss) == (120, None)
    assert torch.equal(found, weights(Toy()))


def test_it_learns_with_a_warm_up_and_a_decay(tmp_path):
    result, _, served = training_jobs.train({}, {"epochs": 8, "warmup": 0.1, "lr": 0.05, "out": tmp_path})
    lines = lines_of(tmp_path)
    rates, losses = (np.array([line[name] for line in lines]) for name in ("lr", "loss"))
    assert [line["step"] for line in lines] == list(range(1, result.steps + 1))
    assert np.bincount(np.concatenate(served)).tolist() == [8] * 120
    assert rates.argmax() == pytest.approx(0.1 * len(rates), abs=1.5)
    assert (np.diff(rates[: rates.argmax()]) > 0).all() and (np.diff(rates[rates.argmax() + 1 :]) < 0).all()
    assert (rates.max(), rates[-1]) == pytest.approx((0.05, 0.005), rel=0.01)
    assert losses[-10:].mean() < 0.3 * losses[:10].mean()


def rates_of(out, **settings):
    training_jobs.train({}, {"lr": 1e-3, "out": out} | settings)
    return [1e3 * line["lr"] for line in lines_of(out)]


@pytest.mark.parametrize("warmup", [0.2, 4])
@pytest.mark.parametrize(("kind", "last_rates"), [("constant", [1, 1, 1, 1]), ("wsd", [1, 0.75, 0.5, 0.25])])
def test_a_level_schedule_is_extended_at_its_peak_with_no_second_warm_up(tmp_path, warmup, kind, last_rates):
    settings = {"lr_schedule": kind, "warmup": warmup}
    first = [0.25, 0.5, 0.75, *[1] * 13, *last_rates]
    assert rates_of(tmp_path, steps=20, **settings) == pytest.approx(first)
    assert rates_of(tmp_path, steps=150, **settings)[:120] == pytest.approx(first + [1] * 100)


def test_a_cosine_takes_its_warm_up_in_steps_or_as_a_share(tmp_path):
    assert rates_of(tmp_path / "a", steps=20, warmup=4) == pytest.approx(rates_of(tmp_path / "b", steps=20, warmup=0.2))


@pytest.mark.parametrize(("epochs", "steps", "taken"), [(None, 30, 30), (2, 5, 5), (2, 99, 24), (None, None, 12)])
def test_a_run_ends_at_its_epochs_or_its_steps(epochs, steps, taken):
    assert (
        training_jobs.train({}, {"epochs": epochs, "steps": steps, "budget": None, "max_samples": 10})[0].steps == taken
    )


def test_evaluation_is_periodic_and_does_not_change_the_training(tmp_path):
    task, held_out = Toy(dropout=0.3), Toy(samples=9)
    held_out.model = task.model
    result = fit(task, Settings(budget=64, lr=0.01, steps=10, evaluate_every=4, out=tmp_path), validation=held_out)
    assert [line["step"] for line in lines_of(tmp_path) if "validation" in line] == [4, 8, 10]
    assert result.validation == {"in order": True, "training": True}
    assert torch.equal(weights(task), training_jobs.train({"dropout": 0.3}, {"steps": 10})[1])


@pytest.mark.parametrize("samples", [2, 50])
def test_evaluation_counts_each_sample_once_on_any_ranks(samples):
    assert [result["in order"] for result in on_ranks(3, training_jobs.evaluated, samples)] == [True] * 3


def test_progress_gives_the_loss_and_the_rate(capsys):
    training_jobs.train({}, {"steps": 2})
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "2/2 loss" in printed.err and "samples/s" in printed.err


def test_a_bad_sample_on_one_rank_stops_all_with_its_message():
    assert (
        list(map(str, on_ranks(2, training_jobs.train, {}, {}, training_jobs.unreadable, 7)))
        == ["a.wav cannot be read"] * 2
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"epochs": 0},
        {"steps": -1},
        {"lr": float("nan")},
        {"warmup": 1.5},
        {"lr_schedule": "linear"},
        {"clip": 0},
        {"device": "gpu"},
        {"precision": "fp16"},
        {"track": "paper"},
        {"track": "tensorboard"},
        {"keep_best": True},
        {"device": "cuda:99"},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} is"):
        training_jobs.train({}, settings)


@pytest.mark.parametrize(
    "options",
    [
        {"oversize": "drop", "budget": 20},
        {"oversize": "alone", "budget": 20},
        {"layout": "padded", "fair": False, "jitter": 0.5, "multiple_of": 8},
        {"shuffle": False, "cost": eb.Cost(per_sample=30), "max_samples": 5},
    ],
)
def test_fit_follows_the_plan_of_any_options(options):
    planned = eb.BatchSampler(Toy().sizes, **{"budget": 64, "layout": "packed"} | options)
    assert training_jobs.train({}, options)[2] == list(planned)


def test_a_run_with_every_sample_dropped_is_refused():
    with pytest.raises(ValueError, match="Raise the budget"):
        training_jobs.train({}, {"budget": 0.5, "oversize": "drop", "steps": 3})


def test_sharded_ranks_start_from_the_first_ones_weights():
    _, expected, _ = training_jobs.train({}, {"steps": 2, "accumulate": 2})
    job = (training_jobs.train, {}, {"steps": 2, "shard": True}, training_jobs.with_other_weights_on_each_rank)
    for _, trained, _ in on_ranks(2, *job):
        assert torch.allclose(trained, expected.cpu(), atol=1e-5)


def test_only_a_task_that_says_it_pads_cannot_be_packed():
    fit(task := training_jobs.Prior(), settings := Settings(budget=2048, steps=1, layout="packed"))
    task.layout = "padded"
    with pytest.raises(ValueError, match="the task pads"):
        fit(task, settings)
