"""DPO on pairs with none, one or several images, with a real processor. The plain trainer gives the right update."""

import os

import datasets
import torch
import transformers as hf
import trl
from pictures import picture

from evenbatch.distributed._collectives import gathered
from evenbatch.integrations.transformers import attach, balance_vision

from support import processors
from support.preference_jobs import assert_same_training, trained
from support.tiny_models import GROUPED

MIXED, ALL_PICTURED = (1, 0, 2, 0, 0, 1), (1, 1, 2, 1, 3, 1)  # each pair's images


def pairs(images):
    def said(role, text):
        return [{"role": role, "content": text}]

    rows = [
        {
            "images": [picture(40 + 30 * place, 90 - 9 * number) for place in range(count)],
            "prompt": said("user", "Which?" * (1 + number % 2)),
            "chosen": said("assistant", "yes" * (6 - number)),
            "rejected": said("assistant", "no" * (1 + number)),
        }
        for number, count in enumerate(images)
    ]
    return datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))


def model_for(processor, seed=0):
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = GROUPED | {"vocab_size": len(processor.tokenizer), "num_hidden_layers": 1, "rope_parameters": rotary}
    tower = {"depth": 1, "embed_dim": 8, "num_heads": 2, "hidden_size": 32, "mlp_ratio": 1}
    tokens = {f"{kind}_token_id": getattr(processor, f"{kind}_token_id") for kind in ("image", "video")}
    torch.manual_seed(seed)
    return hf.Qwen2VLForConditionalGeneration(hf.Qwen2VLConfig(text_config=text, vision_config=tower, **tokens))


def trainer_of(images, folder, **changes):
    options = {
        **{"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "logging_steps": 1},
        **{"optim": "sgd", "learning_rate": 0.01, "lr_scheduler_type": "constant", "max_grad_norm": 0},
        **{"max_steps": 1, "save_strategy": "no", "max_length": None, **changes},
    }
    processor = processors.qwen()
    models = model_for(processor), model_for(processor, seed=1)
    return trl.DPOTrainer(
        *models, trl.DPOConfig(folder, **options), train_dataset=pairs(images), processing_class=processor
    )


def planned_as_plain(images, layout, folder, balanced=False, **changes):
    """One step holds all the pairs, in one even batch a rank or in a plan's four uneven ones."""
    ranks, budget = int(os.environ.get("WORLD_SIZE", 1)), 300
    plain = trainer_of(images, folder, per_device_train_batch_size=len(images) // ranks, **changes)
    trainer = trainer_of(images, folder, gradient_accumulation_steps=4 // ranks, **changes)
    if balanced:
        balance_vision(trainer.model)
        balance_vision(plain.model)
    assert len(attach(trainer, budget, layout=layout, fair=False).get_train_dataloader()) == 4 // ranks
    found = trained(trainer)
    assert_same_training(found, trained(plain))
    assert max(map(max, gathered(found[2]))) <= budget


def on_two_ranks(folder):
    """Return the refusal of pairs that could leave a rank's tower idle."""
    planned_as_plain(ALL_PICTURED, "packed", folder)
    planned_as_plain(MIXED, "packed", folder, balanced=True)
    try:
        attach(trainer_of(MIXED, folder), 300, layout="packed")
    except ValueError as refusal:
        return str(refusal)
