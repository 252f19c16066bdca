"""A run's folder holds one run, and every figure in it is that of its model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from evenbatch.tasks import _pretrained
from evenbatch.training import Settings, evaluate, fit
from evenbatch.training._internal import digest_of, is_unfinished, mean_loss, note_weight_files

from support import training_jobs
from support.launch import on_ranks
from support.training_jobs import Keyed, Toy, weights

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Scored(Toy):
    def predict(self, batch):
        errors = (self.model(batch["rows"])[:, 0] - batch["rows"].sum(1).sin()) ** 2
        return [(float(part.sum()), len(part)) for part in errors.split(self.sizes[batch["indices"].tolist()].tolist())]

    def metric(self, results):
        return mean_loss(results)

    def export(self, folder):
        super().export(folder)
        (folder / "config.json").write_text("{}")


def scored(model, data):
    task = Scored(samples=9, data=data)
    task.model = model
    return task


def train(out, validation=None, task=None, **settings):
    task = task or Scored()
    settings = Settings(**{"budget": 64, "lr": 0.01, "steps": 4, "out": out, "device": "cpu"} | settings)
    return fit(task, settings, validation=validation and scored(task.model, validation))


def score_of(run, data):
    model = Toy().model
    model.load_state_dict(load_file(run / "model.safetensors"))
    return evaluate(scored(model, data), 64, device="cpu")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_every_score_is_that_of_the_runs_model(tmp_path):
    assert train(tmp_path, validation=1).validation == score_of(tmp_path, 1)
    assert train(tmp_path, steps=8).validation is None
    assert train(tmp_path, steps=8, validation=1).validation == score_of(tmp_path, 1)
    assert train(tmp_path, steps=8, validation=2).validation == score_of(tmp_path, 2) != score_of(tmp_path, 1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lr": 0.1}, "finished, with other lr"),
        ({"budget": 128}, "finished, with other budget"),
        ({"accumulate": 2}, "finished, with other accumulate"),
        ({"seed": 1}, "other seed"),
        ({"seed": 1, "steps": 8}, "other seed"),
        ({"steps": 3}, "more steps than 3"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(tmp_path, change, words):
    train(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=words):
        train(tmp_path, **change)
    assert contents(tmp_path) == before


def test_a_finished_run_is_left_as_it_is_with_the_users_edits(tmp_path):
    options = {"budget": 999, "steps": None, "epochs": 2}
    result = train(tmp_path, **options)
    (tmp_path / "config.json").write_text('{"edited": true}')
    before = contents(tmp_path)
    assert train(tmp_path, **options, save_every=7, shard=True) == result
    with pytest.raises(ValueError, match="more epochs than 1"):
        train(tmp_path, **options | {"epochs": 1})
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("name", "steps"), [("model.safetensors", 4), ("config.json", 8)])
def test_a_file_that_the_user_changed_is_neither_replaced_nor_given_the_runs_figures(tmp_path, name, steps):
    train(tmp_path)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"{name} has changed"):
        train(tmp_path, steps=steps, validation=1)
    assert contents(tmp_path) == before
    (tmp_path / name).unlink()
    assert train(tmp_path, steps=steps, validation=1).validation == score_of(tmp_path, 1)


def test_the_starting_config_is_known_by_what_it_says(tmp_path):
    def train_from(steps, **config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        task = Scored()
        task.model.name_or_path = str(tmp_path)
        return train(tmp_path / "run", task=task, steps=steps)

    save_file({"weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    train_from(2, rope_theta=1e4, width=8, transformers_version="5.20")
    assert train_from(3, width=8, rope_theta=1e4, transformers_version="5.27").steps == 3
    with pytest.raises(ValueError, match=r"other starting config\.json"):
        train_from(4, width=8, rope_theta=1e6)


def test_a_longer_run_follows_and_records_a_new_rate_and_keeps_the_models_mode(tmp_path):
    train(tmp_path)
    (tmp_path / "model.safetensors").chmod(0o444)
    with pytest.raises(ValueError, match="read-only"):
        train(tmp_path, steps=8)
    (tmp_path / "model.safetensors").chmod(0o640)
    train(tmp_path, steps=8, lr=0.0)
    record = json.loads((tmp_path / "settings.json").read_text())
    assert (record["settings"]["lr"], record["changes"]) == (0, [{"until_step": 4, "steps": 4, "lr": 0.01}])
    assert (record["model_step"], (tmp_path / "model.safetensors").stat().st_mode & 0o777) == (8, 0o640)


def test_the_callers_new_rate_is_followed_and_a_new_schedule_is_refused(tmp_path):
    def train_with(out, steps, lr, period=None):
        task = Toy()
        sgd = torch.optim.SGD(task.model.parameters(), lr=lr)
        schedule = period and torch.optim.lr_scheduler.CosineAnnealingLR(sgd, period)
        fit(task, Settings(budget=64, steps=steps, out=tmp_path / out), optimizer=sgd, schedule=schedule)
        return weights(task)

    assert torch.equal(train_with("plain", 2, lr=0.1), train_with("plain", 4, lr=0.0))
    with pytest.raises(ValueError, match="finished, with other optimizer"):
        train_with("plain", 4, lr=0.5)
    train_with("scheduled", 2, 0.1, period=4)
    for lr, period in [(0.2, 4), (0.1, 8)]:
        with pytest.raises(ValueError, match="other schedule's"):
            train_with("scheduled", 4, lr, period)


def test_a_run_goes_on_keeping_its_best_model_without_being_told(tmp_path):
    best = train(tmp_path, validation=1, keep_best=True).best
    assert train(tmp_path, validation=1, steps=8, lr=50.0).best == best
    assert train(tmp_path, steps=8, lr=50.0).best == best
    with pytest.raises(ValueError, match="keeps its best model"):
        train(tmp_path, steps=10, lr=50.0)
    assert score_of(tmp_path, 1) == best["validation"] and not is_unfinished(tmp_path)


def test_keep_best_on_a_longer_run_counts_the_model_so_far(tmp_path):
    train(tmp_path)
    best = train(tmp_path, validation=1, keep_best=True, steps=8, lr=50.0).best
    assert (best["step"], best["validation"]) == (4, score_of(tmp_path, 1))


def test_a_model_that_training_has_left_behind_is_not_the_runs(tmp_path):
    train(tmp_path)
    assert not is_unfinished(tmp_path)
    training_jobs.poisoned(task := Scored(), 4)
    with pytest.raises(ValueError, match="not finite"):
        train(tmp_path, task=task, steps=20, save_every=2)
    assert is_unfinished(tmp_path)
    train(tmp_path, steps=6)
    assert not is_unfinished(tmp_path)


def test_a_model_whose_checkpoints_were_deleted_is_not_trained_over(tmp_path):
    train(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(ValueError, match="no checkpoint to go on from"):
        train(tmp_path)


def test_a_run_that_saved_nothing_may_begin_again_as_another(tmp_path):
    training_jobs.poisoned(task := Scored(), 2)
    with pytest.raises(ValueError, match="not finite"):
        train(tmp_path, task=task)
    assert train(tmp_path, task=Scored(data=5), seed=1).steps == 4


@pytest.mark.parametrize("noted", [False, True])
def test_the_starting_weights_are_known_by_their_content(tmp_path, noted):
    def starting_from(name, last_value):
        (folder := tmp_path / name).mkdir(parents=True, exist_ok=True)
        save_file({"weight": torch.tensor([0.0] * 999 + [last_value])}, folder / "model.safetensors")
        task = Scored()
        task.identity = lambda: {"model": folder.name}
        if noted:
            note_weight_files(task.model, [folder / "model.safetensors"])
        else:
            task.model.name_or_path = str(folder)
        return task

    train(tmp_path / "run", task=starting_from("x/final", 1))
    for name in ("y/final", "x/final"):
        with pytest.raises(ValueError, match="other starting weights"):
            train(tmp_path / "run", task=starting_from(name, 2), steps=5)
    assert train(tmp_path / "run", task=starting_from("renamed", 1), steps=5).steps == 5


def test_a_hub_models_starting_weights_are_those_of_the_revision_that_it_holds(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--maker--toy"
    (repository / "refs").mkdir(parents=True)

    def loaded(revision, is_main=False):
        task = Scored()
        task.model.name_or_path = "maker/toy"
        next(task.model.parameters()).data += revision
        (folder := repository / "snapshots" / str(revision)).mkdir(parents=True, exist_ok=True)
        save_file(task.model.state_dict(), folder / "model.safetensors")
        if is_main:
            (repository / "refs" / "main").write_text(folder.name)
        return task

    train(tmp_path / "run", task=loaded(1, is_main=True))
    for is_main in (False, True):
        with pytest.raises(ValueError, match="other starting weights"):
            train(tmp_path / "run", task=loaded(2, is_main), steps=5)
    assert train(tmp_path / "run", task=loaded(1), steps=5).steps == 5


def test_held_out_samples_never_reach_training_in_any_resume(tmp_path):
    held_out = [3, 4, 50, 119]
    first = on_ranks(2, training_jobs.train_with_held_out, held_out, {"out": tmp_path, "steps": 3})
    result, served = training_jobs.train_with_held_out(None, {"out": tmp_path})
    assert sorted(served + first[0][1] + first[1][1]) == sorted(set(range(120)) - set(held_out))
    assert (result.held_out, result.samples) == (4, 116)
    assert training_jobs.train_with_held_out([4, 50], {"out": tmp_path})[0].validation
    with pytest.raises(ValueError, match="has had 1 of the validation samples"):
        training_jobs.train_with_held_out([4, 5], {"out": tmp_path})


def test_a_mixture_leaves_held_out_samples_out_of_their_own_sources():
    settings = {"steps": 20, "weights": {"a": 0, "b": 1}}
    _, served = training_jobs.train_with_held_out([0, 1, 2, 100], settings, sources={"a": 100, "b": 20})
    assert set(served) == set(range(101, 120))
    with pytest.raises(ValueError, match="'b' has no samples to train on, once any validation"):
        training_jobs.train_with_held_out(range(100, 120), settings, sources={"a": 100, "b": 20})


def test_validating_on_all_the_training_data_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="none is left"):
        training_jobs.train_with_held_out(range(120), {"out": tmp_path / "run"})
    assert not list(tmp_path.iterdir())


def test_a_stored_run_resumes_with_a_fuller_identity_and_owns_up_to_its_overlap(tmp_path):
    run = shutil.copytree(FIXTURES / "run-2", tmp_path / "run")
    task, validation = training_jobs.stored_task(), Keyed([1, 2])
    task.sample_key, task.identity, validation.model = int, lambda: {"labels": "a"}, task.model
    result = fit(task, Settings(budget=64, out=run), validation=validation)
    assert (result.samples, result.validation["also_trained_on"]) == (30, 2)
    task.identity = lambda: {"labels": "b"}
    with pytest.raises(ValueError, match="other labels"):
        fit(task, Settings(budget=64, out=run))


def test_the_validation_digest_of_format_2_outlives_new_entries():
    from evenbatch.training._identity import matches_digest

    task = Toy(samples=3)
    digest = digest_of([{"data": "a"}, np.asarray(task.sizes).tolist()])
    task.identity = lambda: {"data": "a", "labels": "b"}
    assert matches_digest(task, digest)
    task.identity = lambda: {"data": "c", "labels": "b"}
    assert not matches_digest(task, digest)


def test_a_head_of_random_weights_is_refused_until_something_trains_it(tmp_path):
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=9, **shape)).save_pretrained(tmp_path)
    for kind in (transformers.AutoModel, transformers.AutoModelForMaskedLM):  # a pooler and a tied head are no loss
        _pretrained.check_trained(_pretrained.load_model(kind, tmp_path, 0)[0])
    model, _ = _pretrained.load_model(transformers.AutoModelForQuestionAnswering, tmp_path, 0)
    with pytest.raises(ValueError, match="qa_outputs"):
        _pretrained.check_trained(torch.nn.Sequential(model))
    model(torch.tensor([[1, 2]])).start_logits.sum().backward()
    torch.optim.SGD(model.parameters(), 1e-6).step()
    _pretrained.check_trained(model)
    transformers.BertConfig(vocab_size=9, **shape | {"num_hidden_layers": 2}).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="lacks 16 weights of its BertModel"):
        _pretrained.load_model(transformers.AutoModelForQuestionAnswering, tmp_path, 0)
