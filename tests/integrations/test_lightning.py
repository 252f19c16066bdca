"""Stopping and resuming under Lightning. The oracle is the unbroken run."""

import pickle
from collections import Counter
from contextlib import nullcontext

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import evenbatch as eb
from evenbatch.integrations.lightning import prepare

from support.launch import on_ranks
from support.lightning_jobs import (
    COUNT,
    QUIET,
    SIZES,
    Case,
    Module,
    Numbers,
    SaveEverywhere,
    cases,
    chains_on_two_ranks,
    check_chains,
    fit,
    loader_of,
    with_extras,
)

pytestmark = pytest.mark.filterwarnings("ignore")
CHECKPOINTING = QUIET | {"enable_checkpointing": True}
CHOSEN = [
    Case("epoch", {"max_epochs": 3, "accumulate_grad_batches": 2}, validates=True),
    Case("epoch", {"max_steps": 11, "limit_train_batches": 3, "reload_dataloaders_every_n_epochs": 1}),
    Case("mixture", {"max_steps": 7, "limit_train_batches": 3, "accumulate_grad_batches": 2}, estimates=True),
    Case("stream", {"max_epochs": 3, "accumulate_grad_batches": 2}, estimates=True),
    Case("shuffled", {"max_epochs": 4, "limit_train_batches": 3}, validates=True),
]


def numbers_in(seen):
    return [number for *_, batch in seen for number in batch]


@pytest.mark.parametrize("case", CHOSEN, ids=str)
def test_a_chain_of_stops_and_resumes_equals_an_unbroken_run(case, tmp_path):
    check_chains(case, tmp_path, chains=2)


def test_it_does_on_two_ranks(tmp_path):
    for runs in on_ranks(2, chains_on_two_ranks, tmp_path, CHOSEN[::2], 1):
        assert isinstance(runs, list), runs


@pytest.mark.long
@pytest.mark.parametrize(("number", "case"), list(enumerate(cases())), ids=str)
def test_it_does_from_every_checkpoint_under_every_setting(number, case, tmp_path):
    check_chains(with_extras(case, np.random.default_rng(number)), tmp_path, chains=None, seed=number)


@pytest.mark.parametrize("kind", ["stream", "shuffled"])
def test_a_stream_goes_on_through_limited_epochs_and_repeats_nothing(kind, tmp_path):
    case = Case(kind, {"max_steps": 12, "limit_train_batches": 3, "accumulate_grad_batches": 2})
    assert sorted(numbers_in(fit(case, tmp_path)[0])[:COUNT]) == list(range(COUNT))


@pytest.mark.parametrize("last_checkpoint", [-1, -2])
def test_max_steps_in_the_last_epoch_loses_none_of_it(last_checkpoint, tmp_path):
    first, _, saved = fit(Case("epoch", {"max_epochs": 1, "max_steps": 2}), tmp_path)
    rest, *_ = fit(Case("epoch", {"max_epochs": 1}), tmp_path / "rest", saved[last_checkpoint][0])
    assert sorted(numbers_in(first + rest)) == list(range(COUNT))


@pytest.mark.parametrize("kind", ["epoch", "stream"])
def test_a_second_call_of_fit_goes_on_where_the_first_stopped(kind, tmp_path):
    whole, *_ = fit(case := Case(kind, {"max_steps": 12}), tmp_path)
    module, trainer = Module(case), lightning.Trainer(max_steps=3, **QUIET)
    trainer.fit(module, loader := loader_of(kind, trainer))
    trainer.fit_loop.epoch_loop.max_steps = 12
    trainer.fit(module, loader)
    assert module.seen == whole


@pytest.mark.parametrize("hook", [-2, -3])  # at the epoch's end, and at its last batch
def test_a_dataset_may_change_with_the_epoch(hook, tmp_path):
    class Growing(Module):
        def train_dataloader(self):
            count = 8 * (self.current_epoch + 1)
            return prepare(self.trainer, DataLoader(range(count)), SIZES[:count], 60)

    def run(epochs, checkpoint=None):
        module, saver = Growing(Case("epoch")), SaveEverywhere(tmp_path / str(epochs))
        settings = {"max_epochs": epochs, "reload_dataloaders_every_n_epochs": 1, "callbacks": [saver]}
        lightning.Trainer(**QUIET, **settings).fit(module, ckpt_path=checkpoint)
        return module, saver.saved

    whole, (first, saved) = run(3)[0], run(1)
    rest, _ = run(3, saved[hook][0])
    assert first.seen + rest.seen == whole.seen
    assert rest.weight == whole.weight


def test_a_change_of_accumulation_or_budget_serves_each_sample_once(tmp_path):
    first, _, saved = fit(Case("epoch", {"max_epochs": 2, "max_steps": 3}), tmp_path)
    module, trainer = Module(Case("epoch")), lightning.Trainer(max_epochs=2, accumulate_grad_batches=2, **QUIET)
    trainer.fit(module, loader_of("epoch", trainer, budget=90), ckpt_path=saved[-1][0])
    assert Counter(numbers_in(first + module.seen)) == dict.fromkeys(range(COUNT), 2)


@pytest.mark.parametrize("kind", ["epoch", "stream"])
def test_a_checkpoint_made_when_a_batch_fails_to_load_loses_nothing(kind, tmp_path):
    def run(fails, checkpoint=None):
        def collate(numbers):
            if fails and len(module.seen) == 3:
                raise OSError("The disk is busy.")
            return torch.tensor(numbers)

        module = Module(Case(kind))
        trainer = lightning.Trainer(
            max_epochs=1,
            callbacks=OnExceptionCheckpoint(tmp_path, "failed"),
            default_root_dir=tmp_path,
            **CHECKPOINTING,
        )
        dataset, sizes = (range(COUNT), SIZES) if kind == "epoch" else (Numbers(), SIZES.__getitem__)
        with pytest.raises(OSError, match="busy") if fails else nullcontext():
            trainer.fit(
                module, prepare(trainer, DataLoader(dataset, collate_fn=collate), sizes, 60), ckpt_path=checkpoint
            )
        return module.seen

    whole = run(False)
    assert run(True) + run(False, tmp_path / "failed.ckpt") == whole


def test_a_search_for_the_learning_rate_uses_up_no_samples(tmp_path):
    whole, *_ = fit(case := Case("stream", {"max_epochs": 1}), tmp_path)
    module, trainer = Module(case), lightning.Trainer(max_epochs=1, default_root_dir=tmp_path, **QUIET)
    Tuner(trainer).lr_find(module, num_training=3, update_attr=False)
    module.seen.clear()
    trainer.fit(module)
    assert module.seen == whole


def test_the_trainer_and_its_loader_can_be_sent_to_a_spawned_process():
    trainer = lightning.Trainer(max_epochs=1, **QUIET)
    trainer, loader = pickle.loads(pickle.dumps((trainer, loader_of("epoch", trainer))))
    trainer.fit(module := Module(Case("epoch")), loader)
    assert sorted(numbers_in(module.seen)) == list(range(COUNT))


def plain_run(folder, checkpoint=None, sampler=None, workers=0, **settings):
    module, saver = Module(Case("epoch")), SaveEverywhere(folder)
    sampler = eb.BatchSampler(SIZES, 60) if sampler is None else sampler
    loader = DataLoader(range(COUNT), batch_sampler=sampler, num_workers=workers)
    trainer = lightning.Trainer(callbacks=[saver], **QUIET, **{"max_epochs": 2} | settings)
    trainer.fit(module, loader, ckpt_path=checkpoint)
    return module.seen, saver.saved


@pytest.mark.parametrize("workers", [0, 1])
def test_a_plain_loader_resumes_between_epochs(workers, tmp_path):
    whole, saved = plain_run(tmp_path)
    length = len(whole) // 2
    for checkpoint, _ in saved[2 * length - 1 : 2 * length + 1]:  # at the last batch, and at the epoch's end
        assert plain_run(tmp_path / "rest", checkpoint, workers=workers)[0] == whole[length:]


def test_a_plain_loader_is_refused_where_lightning_would_repeat_an_epoch(tmp_path):
    last_batch = 2 * len(eb.BatchSampler(SIZES, 60)) - 1
    _, saved = plain_run(tmp_path / "second", plain_run(tmp_path)[1][last_batch][0])
    with pytest.raises(ValueError, match="did not count epoch 1"):
        plain_run(tmp_path / "third", saved[last_batch][0], max_epochs=3)


def test_a_plain_loader_is_refused_inside_an_epoch_with_a_remedy_that_works(tmp_path):
    whole, saved = plain_run(tmp_path)
    with pytest.raises(ValueError, match=r"set_epoch\(0\) and .*consumed=2\b"):
        plain_run(tmp_path / "rest", saved[3][0])
    sampler = eb.BatchSampler(SIZES, 60)
    sampler.set_epoch(0)
    sampler.load_state_dict(sampler.state_dict(consumed=2))
    assert plain_run(tmp_path / "rest", saved[3][0], sampler)[0] == whole[2:]
    with pytest.raises(ValueError, match="skip the rest"):
        plain_run(tmp_path / "rest", plain_run(tmp_path / "stopped", max_steps=2)[1][-1][0])


def test_a_plain_mixture_or_stream_is_refused_where_it_would_start_again(tmp_path):
    def mixture():
        return eb.MixtureSampler({"a": SIZES[:9], "b": SIZES[9:]}, 60, steps=6)

    with pytest.raises(ValueError, match="consumed=2"):
        plain_run(tmp_path / "rest", plain_run(tmp_path, sampler=mixture(), max_epochs=1)[1][3][0], mixture())

    def streamed(checkpoint):
        stream = eb.Stream(range(COUNT), 60, size=SIZES.__getitem__, collate=torch.tensor)
        trainer = lightning.Trainer(callbacks=[saver := SaveEverywhere(tmp_path)], max_epochs=1, **QUIET)
        trainer.fit(Module(Case("stream")), stream, ckpt_path=checkpoint)
        return saver.saved

    with pytest.raises(ValueError, match="cannot resume a Stream"):
        streamed(streamed(None)[3][0])
