"""Context parallelism under the trainers and `fit`. A step holds all the samples, so no division may change it."""

from pathlib import Path
from unittest import mock

import datasets
import pytest
import torch
import transformers

from evenbatch.distributed.split import _forward
from evenbatch.integrations.transformers import attach
from evenbatch.tasks import lm
from evenbatch.training import Settings, fit

from support.split_jobs import scores_alone
from support.trainer_jobs import LR, model_of, samples, trainer_of


def mean_loss(model, rows):
    return -torch.cat([scores_alone(model, row) for row in rows]).mean()


def under_trainer(kind, folder):
    """Return the most tokens that this rank computed at once in training, and the longest sample's."""
    rows, evaluated, computed = samples(kind, 12), samples(kind, 12)[:2], []
    turns = -(-sum(len(row["input_ids"]) for row in rows) // 32) + 1
    options = {"gradient_accumulation_steps": turns, "per_device_eval_batch_size": 1}
    trainer = trainer_of(kind, folder, rows, **options)
    trainer.eval_dataset = datasets.Dataset.from_list(evaluated) if kind == "sft" else evaluated
    trainer.args.eval_strategy, trainer.args.eval_steps = type(trainer.args.eval_strategy)("steps"), 1
    plain, share_out = model_of(kind), _forward.share_out

    def noted(*arguments):
        share = share_out(*arguments)
        computed.append((torch.is_grad_enabled(), len(share.targets)))
        return share

    with mock.patch.object(_forward, "share_out", noted):
        attach(trainer, 16, layout="packed", context_parallel="all")
        trainer.evaluate()  # after which Accelerate takes the model for prepared
        trainer.train()
    history = trainer.state.log_history
    losses, evaluations = ([line[name] for line in history if name in line] for name in ("loss", "eval_loss"))
    assert len(losses) == 2 and not all(with_gradients for with_gradients, _ in computed)

    descent = torch.optim.SGD(plain.parameters(), LR)
    for logged, evaluation in zip(losses, evaluations, strict=True):
        (loss := mean_loss(plain, rows)).backward()
        descent.step(), descent.zero_grad()
        assert float(logged) == pytest.approx(loss.item(), abs=2e-5), (kind, loss, history)
        by_sample = sum(mean_loss(plain, [row]).item() for row in evaluated) / 2
        assert min(abs(evaluation - right) for right in (by_sample, mean_loss(plain, evaluated).item())) < 1e-4, history
    for weight, expected in zip(trainer.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(weight, expected, rtol=1e-4, atol=1e-6)
    ids = torch.tensor([rows[0]["input_ids"]])
    assert trainer.model(input_ids=ids, labels=ids).logits.shape[1] == ids.shape[1]  # afterwards, calls are local
    return max(tokens for training, tokens in computed if training), max(len(row["input_ids"]) for row in rows)


def weighs_a_loss_on_samples_that_are_all_long(folder):
    """The loss is a sum, which only a trial shows."""

    class Summed(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs, num_items_in_batch=1).loss

    rows, plain = [{"input_ids": ids, "labels": ids} for ids in ([5, 9, 4] * 7, [8, 3] * 15)], model_of("causal")
    trainer = trainer_of("flat", folder, rows, num_train_epochs=1)
    trainer.__class__ = Summed
    loss = attach(trainer, 16, layout="packed", context_parallel="all").train().training_loss
    assert loss == pytest.approx(mean_loss(plain, rows).item() * (20 + 29), rel=1e-4)


def under_trainers(folder):
    weighs_a_loss_on_samples_that_are_all_long(Path(folder, "long"))
    return [under_trainer(kind, Path(folder, kind)) for kind in ("causal", "sft")]


def under_fit(folder, all_settings):
    """For each of the settings: the weights after two steps, and the validation loss."""
    results = []
    for settings in all_settings:
        torch.manual_seed(0)
        model, tokenizer = lm.load("tiny")
        train, validation = (lm.LanguageTask(Path(folder, name), model, tokenizer) for name in ("tokens", "held"))
        descent = torch.optim.SGD(model.parameters(), 0.1)
        result = fit(train, Settings(epochs=2, clip=None, **settings), validation=validation, optimizer=descent)
        weights = [getattr(weight, "full_tensor", weight.clone)().detach().flatten() for weight in model.parameters()]
        results.append((result.steps, torch.cat(weights), result.validation["loss"]))
    return results
