"""Find the transformers model inside its wrappers, and get one that can be tried out here and now."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.integrations import deepspeed

from evenbatch._support.modes import evaluating
from evenbatch._support.wrappers import unwrapped

_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "hidden_dim", "_lora_rank")


def transformer_in(model: Any) -> Any:
    if not isinstance(inner := unwrapped(model), PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}. Pass a transformers model, or a wrapper of one.")
    return inner


def only_transformer_in(model: Any) -> Any:
    """The outermost transformers model, anywhere inside a module."""
    found = [part for part in getattr(model, "modules", list)() if isinstance(part, PreTrainedModel)]
    if not found or not set(found) <= set(found[0].modules()):
        count = "several transformers models" if found else "no transformers model"
        raise TypeError(f"model is a {type(model).__name__}, which holds {count}. Pass one such model.")
    return found[0]


def backbone_of(model: Any) -> Any:
    """The model without its head."""
    if model.base_model is not model or model.get_output_embeddings() is None:
        return model.base_model
    return next((part for part in model.children() if isinstance(part, PreTrainedModel)), model)


def on_flash(model: Any) -> bool:
    """Whether its attention reads the samples' boundaries itself."""
    return "flash" in (model.config._attn_implementation or "")


@contextmanager
def on_trial(model: Any) -> Iterator[Any]:
    """Yield the model in evaluation mode, or its miniature if it cannot run yet, or not without the other ranks."""
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        tried = model if _runs_alone(model) else miniature(model)
        with evaluating(tried):
            yield tried


def _runs_alone(model: Any) -> bool:
    sharded = any("FSDP" in type(part).__name__ or "FullySharded" in type(part).__name__ for part in model.modules())
    absent = any(
        weight.is_meta or isinstance(weight, DTensor) or hasattr(weight, "ds_id") for weight in model.parameters()
    )
    return not (sharded or absent or hasattr(model, "_flat_param") or on_flash(model))


def miniature(model: Any) -> Any:
    """A model of the same class and settings, with every layer but narrow, and with random weights on the CPU."""
    kind = next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch."))
    zero3, deepspeed._hf_deepspeed_config_weak_ref = getattr(deepspeed, "_hf_deepspeed_config_weak_ref", None), None
    try:  # under ZeRO-3, a new model would be sharded too
        with torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            config = narrowed(model.config)
            config._attn_implementation = "eager"
            small = kind(config).float()
            small.eval()(input_ids=torch.arange(3)[None], return_dict=True)
            return small
    except Exception as error:  # a config may tie its widths together in any way
        raise ValueError(
            f"it cannot be tried as it is, and a narrow copy fails ({error}). To have it tried, call "
            "tensors.padding_free while its weights are whole, and on SDPA"
        ) from error
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = zero3


def narrowed(config: Any) -> Any:
    """A copy with two heads and a small vocabulary. A head keeps its width, which the rotary settings depend on."""
    config = copy.deepcopy(config)
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            setattr(config, name, narrowed(part))
    for name, value in list(vars(config).items()):
        if type(value) is int and name.endswith(_WIDTHS):
            setattr(config, name, min(value, 32))
        elif type(value) is int and "vocab_size" in name:
            setattr(config, name, min(value, 256))
        elif type(value) is int and name in ("pad_token_id", "bos_token_id", "eos_token_id") and value >= 256:
            setattr(config, name, 0)
    heads, width = getattr(config, "num_attention_heads", None), getattr(config, "hidden_size", None)
    if type(heads) is int and type(width) is int and heads > 2:
        if type(shared := getattr(config, "num_key_value_heads", None)) is int:
            config.num_key_value_heads = 2 if shared == heads else 1
        config.num_attention_heads = 2
        config.hidden_size = 2 * (width // heads if width % (4 * heads) == 0 else 64)
    return config
