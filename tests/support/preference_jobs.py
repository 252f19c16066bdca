"""TRL's preference and RL trainers, plain and with evenbatch. Tokens are words that are their own numbers."""

import os

import datasets
import numpy as np
import peft
import tokenizers
import torch
import transformers
import trl

from evenbatch.distributed._collectives import gathered
from evenbatch.integrations.transformers import attach
from evenbatch.tensors import unpad

from support.trainer_jobs import SMALL, tokenizer


def pairs(count=12):
    rng = np.random.default_rng(0)

    def words(least, most):
        return "".join(f" {word}" for word in rng.integers(3, 64, rng.integers(least, most)))

    return [{"prompt": "9 8 7" + words(2, 12), "chosen": words(1, 9), "rejected": words(1, 9)} for _ in range(count)]


def _model(kind, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        **SMALL | {"num_hidden_layers": 2},
        pad_token_id=0,
        eos_token_id=1,
        initializer_range=0.2,
        num_labels=1,
        **changes,
    )
    return (transformers.LlamaForSequenceClassification if kind == "reward" else transformers.LlamaForCausalLM)(config)


def trainer_of(kind, folder, rows=None, lora=False, config=None, **changes):
    options = {
        **{"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "logging_steps": 1},
        **{"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0},
        **{"max_steps": 2, "per_device_train_batch_size": 4, "save_strategy": "no", **changes},
    }
    rows, words, model = rows or pairs(), tokenizer(), _model(kind, **config or {})
    words.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if lora:
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["k_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, adapter)
    if kind == "kto":
        rows = [
            {"prompt": row["prompt"], "completion": row["chosen"], "label": n % 3 > 0} for n, row in enumerate(rows)
        ]
    shared = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": words}
    if kind == "reward":
        return trl.RewardTrainer(model, trl.RewardConfig(folder, **options), **shared)
    if kind in ("dpo", "kto"):
        trainer, config = (trl.DPOTrainer, trl.DPOConfig) if kind == "dpo" else (trl.KTOTrainer, trl.KTOConfig)
        return trainer(model, None if lora else _model(kind, seed=1), config(folder, **options), **shared)

    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    trainer, config = (trl.GRPOTrainer, trl.GRPOConfig) if kind == "grpo" else (trl.RLOOTrainer, trl.RLOOConfig)
    return trainer(
        model, reward, config(folder, num_generations=2, max_completion_length=6, beta=0, **options), **shared
    )


def trained(trainer):
    """The losses, the change in the weights, and the tokens that each of the policy's training calls computed."""
    before, tokens = {name: held.clone() for name, held in trainer.model.state_dict().items()}, []

    def count(_module, inputs):
        if torch.is_grad_enabled():
            tokens.append(inputs[0].numel())

    with trainer.model.get_input_embeddings().register_forward_pre_hook(count):
        trainer.train()
    change = {name: held - before[name] for name, held in trainer.model.state_dict().items()}
    assert max(held.abs().max() for held in change.values()) > 1e-4
    return [line["loss"] for line in trainer.state.log_history[:-1]], change, tokens


def assert_same_training(found, expected):
    np.testing.assert_allclose(found[0], expected[0], atol=2e-4)
    torch.testing.assert_close(found[1], expected[1], atol=2e-6, rtol=1e-3)


def unpadded_as_plain(kinds, folder, lora=False):
    for kind in kinds:
        expected, trainer = trained(trainer_of(kind, folder, lora=lora)), trainer_of(kind, folder, lora=lora)
        for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
            unpad(model)
        found = trained(trainer)
        assert_same_training(found, expected)
        assert sum(found[2]) < 0.9 * sum(expected[2])
    return "same"


def planned_as_plain(kind, layout, folder, count=12, **changes):
    """One step holds the whole set, in one even batch a rank or in a plan's four uneven ones. Return the first log."""
    ranks, budget = int(os.environ.get("WORLD_SIZE", 1)), 128 if layout == "packed" else 256
    plain = trainer_of(kind, folder, pairs(count), per_device_train_batch_size=count // ranks, **changes)
    trainer = trainer_of(kind, folder, pairs(count), gradient_accumulation_steps=4 // ranks, **changes)
    assert len(attach(trainer, budget=budget, layout=layout).get_train_dataloader()) == 4 // ranks
    found = trained(trainer)
    assert_same_training(found, trained(plain))
    assert max(map(max, gathered(found[2]))) <= budget
    return trainer.state.log_history[0]


def on_two_ranks(folder):
    for kind in ("dpo", "reward"):
        for layout in ("padded", "packed"):
            planned_as_plain(kind, layout, folder, count=14)
    planned_as_plain("dpo", "packed", folder, count=2)  # with fillers
    return unpadded_as_plain(["dpo", "kto", "reward", "grpo", "rloo"], folder)
