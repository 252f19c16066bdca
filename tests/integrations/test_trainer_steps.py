"""The size of a step under `attach`: stated, divided for fairness, and kept on other ranks."""

import numpy as np
import pytest
import torch

from evenbatch.integrations.transformers import attach
from evenbatch.tensors import pad

from support import step_jobs, trainer_jobs
from support.heads import Prior, one_step_trainer
from support.launch import on_ranks
from support.step_jobs import LENGTHS, logged, on_lengths


def test_step_budget_sets_the_accumulation_and_fills_the_steps(tmp_path):
    trainer = attach(
        on_lengths(tmp_path, max_steps=6, gradient_accumulation_steps=7), 256, step_budget=900, layout="packed"
    )
    assert trainer.args.gradient_accumulation_steps == 4
    assert max(batch["input_ids"].numel() for batch in trainer.get_train_dataloader()) <= 225
    trainer.train()
    assert all(0.9 * 900 <= tokens <= 900 for tokens in logged(trainer, "tokens_per_step"))


def test_one_gpu_takes_fair_steps_of_the_same_size_and_leaves_the_arguments_as_they_were(tmp_path):
    samples = [{"input_ids": np.ones(length, int), "labels": 0} for length in LENGTHS]

    def steps(**options):
        trainer = one_step_trainer(Prior(), samples, pad, tmp_path, max_steps=-1, num_train_epochs=1, logging_steps=1)
        attach(attach(trainer, 1024), 1024, **options)
        announced = len(trainer.get_train_dataloader()) // trainer.args.gradient_accumulation_steps
        assert (trainer.train().global_step, trainer.args.gradient_accumulation_steps) == (announced, 1)
        assert sum(logged(trainer, "samples_per_step")) == len(samples)
        return np.divide(logged(trainer, "tokens_per_step"), logged(trainer, "samples_per_step"))

    fair, fast = steps(), steps(fair=False)
    assert len(fair) == pytest.approx(len(fast), rel=0.2)
    assert fair.std() < 0.3 * fast.std()


def test_a_divided_step_has_the_gradient_of_its_samples_and_resumes_exactly(tmp_path):
    def made(**changes):
        return attach(trainer_jobs.trainer_of("causal", tmp_path, gradient_accumulation_steps=1, **changes), 256)

    trainer, oracle = made(save_strategy="steps", save_steps=2), trainer_jobs.model_of("causal")
    assert trainer.args.gradient_accumulation_steps > 1
    steps = trainer_jobs.steps_of(trainer)
    trainer_jobs.replayed("causal", oracle, steps)
    torch.testing.assert_close(trainer.model.state_dict(), oracle.state_dict(), atol=2e-5, rtol=1e-4)
    assert trainer_jobs.steps_of(made(), str(tmp_path / "checkpoint-2")) == steps[2:]


def test_a_resume_on_other_ranks_keeps_the_step_unless_the_user_changes_it(tmp_path):
    begun = on_ranks(2, step_jobs.begun, str(tmp_path))[0]
    assert isinstance(begun, dict), begun
    for case, unbroken in begun.items():
        tokens, rates = step_jobs.trained(case, str(tmp_path), resume=True)
        assert (sum(tokens), rates) == (pytest.approx(sum(unbroken[0]), rel=0.02), unbroken[1]), case
    changed, _ = step_jobs.trained("mixture", str(tmp_path), resume=True, budget=200)
    assert max(changed[2:]) <= 200


def test_one_step_budget_holds_an_encoder_decoders_inputs_and_labels(tmp_path):
    trainer = attach(trainer_jobs.trainer_of("t5", tmp_path), 56, step_budget=168, fair=False)
    assert trainer.args.gradient_accumulation_steps == 3
