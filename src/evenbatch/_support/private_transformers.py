"""Private names of transformers' models that evenbatch uses. tests/test_private_names.py fails when one goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

CHECKPOINT = "_gradient_checkpointing_func"  # a layer's attribute, which takes a function and its arguments


def attention_of(config: Any) -> str:
    """The name of the attention implementation, such as "sdpa"."""
    return config._attn_implementation or ""


def set_attention(config: Any, name: str, *, with_parts: bool) -> None:
    """Unlike a model's `set_attn_implementation`, it checks nothing."""
    setattr(config, "_attn_implementation" if with_parts else "_attn_implementation_internal", name or None)


def has_replaceable_attention(model: Any) -> bool:
    return bool(model._can_set_attn_implementation())


def has_autocast_inside(model: Any) -> bool:
    """Accelerate puts it there, for `Trainer` too."""
    return hasattr(model, "_original_forward")


def image_layout(processor: Any, size: tuple[int, int]) -> tuple[int, Any]:
    """How many placeholders an image of this height and width gets, and how it is cut into patches or tiles."""
    tokens = processor._get_num_multimodal_tokens(image_sizes=[size]).num_image_tokens[0]
    tiling = getattr(processor.image_processor, "get_number_of_image_patches", None)
    return int(tokens), (size[0] > size[1], tiling and str(tiling(*size, {})))


def frames_after_convolutions(speech_model: Any, lengths: Any) -> Any:
    """For wav2vec2's family, and for w2v-BERT."""
    return speech_model._get_feat_extract_output_lengths(lengths)


def frames_after_subsampling(parakeet: Any, lengths: Any) -> Any:
    return parakeet._get_subsampling_output_length(lengths)


def spec_augmented(speech_model: Any, hidden_states: Any) -> Any:
    return speech_model.base_model._mask_hidden_states(hidden_states)


def is_sharded_by_zero3(module: Any) -> bool:
    return any(hasattr(weight, "ds_id") for weight in module.parameters())


@contextmanager
def without_zero3() -> Iterator[None]:
    """Under DeepSpeed's ZeRO-3, every model that is built would be sharded."""
    from transformers.integrations import deepspeed

    config = getattr(deepspeed, "_hf_deepspeed_config_weak_ref", None)
    deepspeed._hf_deepspeed_config_weak_ref = None
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = config
