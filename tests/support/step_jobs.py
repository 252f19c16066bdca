"""Runs under `attach` whose steps are counted, and whose memory is."""

import json

import datasets
import numpy as np
import transformers

from evenbatch.integrations.transformers import attach
from evenbatch.tensors import pad

from support import preference_jobs, trainer_jobs
from support.heads import one_step_trainer
from support.memory_jobs import Tensors
from support.sharded_trainer_jobs import shard_on_gloo, whole_weights

LENGTHS = np.random.default_rng(0).lognormal(2.7, 0.6, 600).astype(int).clip(3, 60)
TEXTS = [{"input_ids": [5] * n, "labels": [5] * n, "source": "long" if n > 20 else "short"} for n in LENGTHS.tolist()]
CASES = {
    "epoch": {},
    "stated": {"step_budget": 1000},
    "mixture": {"sources": "source", "weights": {"short": 1, "long": 1}},
}


def on_lengths(folder, texts=TEXTS, **changes):
    options = {"remove_unused_columns": True, "logging_steps": 1, "learning_rate": 0.01} | changes
    return one_step_trainer(trainer_jobs.model_of("causal"), texts, pad, folder, **options)


def logged(trainer, name):
    return [line[name] for line in trainer.state.log_history if name in line]


def trained(case, folder, resume=False, budget=256):
    """Each step's tokens and learning rate."""
    saving = {} if resume else {"save_strategy": "steps", "save_steps": 2}
    trainer = on_lengths(f"{folder}/{case}", max_steps=8, **saving)
    attach(trainer, budget, layout="packed", **CASES[case]).train(f"{folder}/{case}/checkpoint-2" if resume else None)
    return logged(trainer, "tokens_per_step"), logged(trainer, "learning_rate")


def begun(folder):
    return {case: trained(case, folder) for case in CASES}


def within_memory(task, layout, room, folder, how=None):
    """An epoch at the budget that is found for `room` more bytes, and again with that budget given.

    Return the peak as a share of `room`, and both runs' weights.
    """
    changes = {"optim": "adamw_torch", "learning_rate": 1e-3, "max_steps": -1, "num_train_epochs": 1}
    changes |= {"gradient_accumulation_steps": 2 if how else 1} | (shard_on_gloo(how) if how else {})

    def made(**saving):
        if task == "dpo":
            return preference_jobs.trainer_of("dpo", folder, preference_jobs.pairs(100), **changes, **saving)
        return trainer_jobs.trainer_of(task, folder, trainer_jobs.samples(task) * 5, **changes, **saving)

    trainer = made(save_strategy="steps", save_steps=2)
    tensors, peaks = Tensors(), []
    attach(trainer, "auto", memory=tensors.at_start + room, layout=layout, fair=False)
    plain_step = trainer.training_step

    def measured_step(*arguments):
        if not peaks:
            peaks.append(Tensors())
        with peaks[0]:
            return plain_step(*arguments)

    trainer.training_step = measured_step
    trainer.add_callback(_counting_updates(peaks))
    trainer.train()
    weights = whole_weights(trainer)
    trainer.save_state()
    budget = trainer.state.stateful_callbacks["evenbatch"]["run"]["found_budget"]
    given = attach(made(), budget, layout=layout, fair=False)
    given.train()
    outcome = {"share": (peaks[0].peak - tensors.at_start) / room, "found": weights, "given": whole_weights(given)}
    return outcome | {"logs": [_without_times(run.state.log_history[0]) for run in (trainer, given)]}


def _counting_updates(peaks):
    callback = transformers.TrainerCallback()
    callback.on_pre_optimizer_step = lambda *_, **__: peaks[0].__enter__() and None
    callback.on_optimizer_step = lambda *_, **__: peaks[0].__exit__(None, None, None)
    return callback


def _without_times(line):
    return {name: value for name, value in line.items() if "runtime" not in name and "second" not in name}


def six_steps_within(room, form, folder, checkpoint=None):
    """Return the budget that was found, and the tokens that were trained on."""
    texts = datasets.Dataset.from_list(TEXTS).to_iterable_dataset() if form == "stream" else TEXTS
    trainer = on_lengths(folder, texts, max_steps=6, save_strategy="steps", save_steps=2)
    options = CASES["mixture"] if form == "mixture" else {}
    attach(trainer, "auto", memory=Tensors().at_start + room, layout="packed", **options).train(checkpoint)
    saved = json.loads((folder / "checkpoint-6" / "trainer_state.json").read_text())
    return saved["stateful_callbacks"]["evenbatch"]["run"]["found_budget"], sum(logged(trainer, "tokens_per_step"))
