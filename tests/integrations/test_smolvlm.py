"""The real SmolVLM, as examples/with_images.py trains it."""

import runpy
from pathlib import Path

import pytest
import torch

from evenbatch.integrations.transformers import attach

EXAMPLE = Path(__file__).parents[2] / "examples" / "with_images.py"


@pytest.mark.long
def test_the_first_steps_loss_is_the_padded_ones_and_the_held_out_loss_falls(data, tmp_path):
    trainer = runpy.run_path(str(EXAMPLE))["new_trainer"](tmp_path)
    trainer.args.logging_steps = 1
    plain_collator, before = trainer.data_collator, trainer.evaluate()["eval_loss"]
    attach(trainer, budget=256, layout="packed")
    first = trainer.get_train_dataloader().loader.sampler.plan.batch(0, 0)
    with torch.no_grad():
        batch = plain_collator([trainer.train_dataset[int(index)] for index in first])
        padded_loss = trainer.model(**batch).loss.item()
    assert len(first) > 2 and not batch["attention_mask"].all()
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    after = trainer.evaluate()["eval_loss"]
    print(f"first step {losses[0]} against {padded_loss}; held out {before} to {after}")
    assert losses[0] == pytest.approx(padded_loss, rel=1e-3)
    assert after < 0.8 * before
