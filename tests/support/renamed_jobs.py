"""Runs of models that transformers saves under older names."""

from functools import partial

import torch
import transformers as hf

from evenbatch.integrations.transformers import attach
from evenbatch.tensors import pad

from support.heads import one_step_trainer

_LAYER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = _LAYER | {"num_key_value_heads": 2, "vocab_size": 32, "use_cache": False}
MODELS = {
    "experts": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**_TEXT, num_local_experts=2)),
    "tower": lambda: hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(text_config=hf.LlamaConfig(**_TEXT), vision_config=hf.CLIPVisionConfig(**_LAYER, image_size=32))
    ),
}
TEXTS = [{"input_ids": [*range(1, length)], "labels": [*range(1, length)]} for length in list(range(4, 14)) * 3]


def trained(name, folder, checkpoint=None, shard_size="1GB", **changes):
    """The weights after four steps, with a checkpoint after every two."""
    torch.manual_seed(0)
    model = MODELS[name]()
    model.save_pretrained = partial(model.save_pretrained, max_shard_size=shard_size)
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "learning_rate": 0.3} | changes
    attach(one_step_trainer(model, TEXTS, pad, folder, **options), 32).train(checkpoint and str(checkpoint))
    return model.state_dict()


def unbroken_and_resumed(folder):
    return trained("experts", folder), trained("experts", folder, folder / "checkpoint-2")
