"""A small Qwen3-VL under `attach`. One padded batch of all the samples gives the right update."""

import copy

import numpy as np
import torch
import transformers as hf

from evenbatch.integrations.transformers import attach, balance_vision
from evenbatch.integrations.transformers._flatten import Flattened

from support import multimodal
from support.heads import one_step_trainer
from support.memory_jobs import Tensors
from support.sharded_trainer_jobs import shard_on_gloo, whole_weights
from support.tiny_models import GROUPED

MIXED = [(1, 3), (0, 30), (2, 4), (1, 5), (0, 8), (0, 12)]  # each sample's images and words
ONE_IMAGE = [(0, 9), (0, 30), (1, 4), (0, 5), (0, 8), (0, 12)]


def error_of_a_step(shapes, layout, folder, balanced=False, **changes):
    family = multimodal.Family(model := multimodal.tiny("qwen3_vl"))
    samples = [family.sample(*shape) for shape in shapes]
    gradients = multimodal.loss_and_gradients(copy.deepcopy(model), family.collate(samples))
    expected = np.concatenate(
        [
            np.zeros(weight.numel()) if gradients[name] is None else gradients[name].flatten().numpy()
            for name, weight in model.named_parameters()
        ]
    )
    before = torch.cat([weight.detach().flatten() for weight in model.parameters()]).numpy()

    def collate(numbers):
        """It makes the tokens, as a processor does."""
        return family.collate([samples[number["number"]] for number in numbers])

    numbers = [{"number": number} for number in range(len(samples))]
    trainer = one_step_trainer(balance_vision(model) if balanced else model, numbers, collate, folder, **changes)
    attach(trainer, 100, layout=layout, fair=False)
    assert len(trainer.get_train_dataloader()) == trainer.args.gradient_accumulation_steps
    trainer.train()
    return float(np.linalg.norm(before - whole_weights(trainer) - expected) / np.linalg.norm(expected))


def with_a_rank_of_text(how, cases, folder):
    """Only one of a step's four batches has an image. A case is a layout, and whether to recompute and to balance."""
    changes = {"gradient_accumulation_steps": 2} | shard_on_gloo(how)
    return [
        error_of_a_step(ONE_IMAGE, layout, folder, balanced, gradient_checkpointing=recomputes, **changes)
        for layout, recomputes, balanced in cases
    ]


def with_a_turn_of_text(folder):
    """The image is in one of two turns, or in neither. A trainer that recomputes has DDP seek no unused weights."""
    changes = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True} | shard_on_gloo("ddp")
    no_image = [(0, words) for _, words in ONE_IMAGE]
    return [error_of_a_step(shapes, "packed", folder, True, **changes) for shapes in (ONE_IMAGE, no_image)]


def share_of_memory(shapes, tokenized, room, folder):
    """The share of `room` that the batch with the most images takes, at the budget that is found for it."""
    tower = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 4}
    parts = {"vision_config": hf.CLIPVisionConfig(**tower), "text_config": hf.LlamaConfig(**GROUPED)}
    config = hf.LlavaConfig(**parts, image_token_index=multimodal.IMAGE)
    family = multimodal.Family(hf.LlavaForConditionalGeneration(config))
    samples = [family.sample(*shape) for shape in shapes]

    def collate(records):
        return family.collate([samples[record["number"]] for record in records])

    records = [{"number": number} for number in range(len(samples))]
    if tokenized:
        records = [record | {"input_ids": samples[record["number"]]["input_ids"]} for record in records]
    trainer, at_start = one_step_trainer(family.model, records, collate, folder), Tensors().at_start
    attach(trainer, "auto", memory=at_start + room, layout="packed", targets="tokens").train()
    trainer.save_state()
    budget = trainer.state.stateful_callbacks["evenbatch"]["run"]["found_budget"]
    samples.sort(key=lambda sample: -len(sample["media"]) / len(sample["input_ids"]))
    count = int((np.cumsum([len(sample["input_ids"]) for sample in samples]) <= budget).sum())
    with Tensors() as tensors:
        family.model(**Flattened(family.collate, causal=True)(samples[:count])).loss.backward()
    return (tensors.peak - at_start) / room
