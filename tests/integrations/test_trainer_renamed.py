"""Checkpoints whose weights transformers saves under other names than the model's."""

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from evenbatch.integrations.transformers import attach
from evenbatch.tensors import pad

from support import renamed_jobs
from support.heads import one_step_trainer
from support.launch import on_ranks
from support.renamed_jobs import MODELS, TEXTS, trained


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shard_size", ["1GB", "4KB"])
def test_a_resume_ends_with_the_weights_of_an_unbroken_run(name, shard_size, tmp_path):
    unbroken = trained(name, tmp_path, shard_size=shard_size)
    torch.testing.assert_close(trained(name, tmp_path, tmp_path / "checkpoint-2"), unbroken, atol=0, rtol=0)


def test_it_does_so_on_two_ranks(tmp_path):
    for unbroken, resumed in on_ranks(2, renamed_jobs.unbroken_and_resumed, tmp_path):
        torch.testing.assert_close(resumed, unbroken)


@pytest.mark.parametrize("name", MODELS)
def test_the_best_model_is_loaded_whole(name, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    weights = trained(name, tmp_path, keywords={"eval_dataset": TEXTS}, **options)
    best = type(MODELS[name]()).from_pretrained(tmp_path / "checkpoint-2")  # it has the greatest loss
    torch.testing.assert_close(weights, best.state_dict(), atol=0, rtol=0)


def test_weights_under_names_that_nothing_knows_are_refused(tmp_path):
    trained("experts", tmp_path)
    file = tmp_path / "checkpoint-2" / hf.utils.SAFE_WEIGHTS_NAME
    save_file({name.replace("q_proj", "other"): weight for name, weight in load_file(file).items()}, file)
    trainer = attach(one_step_trainer(MODELS["experts"](), TEXTS, pad, tmp_path, max_steps=4), 32)
    with pytest.raises(ValueError, match=r"q_proj.*other"):
        trainer.train(str(file.parent))


def test_a_checkpoint_that_lacks_a_weight_is_refused(tmp_path):
    trained("experts", tmp_path)
    file = tmp_path / "checkpoint-2" / hf.utils.SAFE_WEIGHTS_NAME
    save_file({name: weight for name, weight in load_file(file).items() if "q_proj" not in name}, file)
    with pytest.raises(ValueError, match=r"lacks.*q_proj"):
        trained("experts", tmp_path, file.parent)
