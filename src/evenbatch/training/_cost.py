"""A transformer's cost, from its config."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from evenbatch._support.wrappers import unwrapped
from evenbatch.planning import Cost
from evenbatch.training._task import Task


def transformer_cost(config: Any) -> Cost:
    """The cost of a sample whose size is in tokens, for a transformers config, or a model that has one.

    It counts multiplications. A token meets each weight that it uses once, and each token that it sees twice in every
    layer. The unit is one token's pass through the weights.
    """
    from evenbatch.tensors._internal import class_names, is_causal  # it imports transformers, which takes seconds

    text = _text_config(config := unwrapped(config))
    width, layers, heads = (_first(text, name) for name in ("hidden_size", "num_hidden_layers", "num_attention_heads"))
    if not (width and layers):
        raise ValueError(f"{type(text).__name__} has no hidden_size or num_hidden_layers. Measure it with calibrate.")
    attended = heads * (_first(text, "head_dim", "d_kv") or width // max(heads, 1))
    shared = attended * (_first(text, "num_key_value_heads") or heads) // max(heads, 1)
    inner = _first(text, "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", "d_ff", "hidden_dim")
    gated = getattr(text, "is_gated_act", False) or hasattr(text, "rms_norm_eps")  # Llama and its kin
    feed_forward = (2 + gated) * (inner or 4 * width) * (_first(text, "num_experts_per_tok") or 1)
    names = class_names(config)
    scored = is_causal(config) or any(name.endswith("MaskedLM") for name in names)
    weights = width * (layers * (2 * attended + 2 * shared + feed_forward) + scored * _first(text, "vocab_size"))
    return Cost(quadratic=layers * attended * (1 if is_causal(config) else 2) / weights)


def cost_of(task: Task) -> Cost | Sequence[Cost] | None:
    return task.cost or default_cost(task.model, task.sizes)


def default_cost(model: Any, sizes: ArrayLike) -> Cost | None:
    """A transformer's cost where the sizes can be its tokens, and otherwise the plan's default."""
    takes_tokens = getattr(unwrapped(model), "main_input_name", None) == "input_ids"
    return known_cost(model) if takes_tokens and np.ndim(sizes) == 1 else None


def known_cost(model: Any, tokens_a_unit: float = 1) -> Cost | None:
    try:
        return Cost(quadratic=tokens_a_unit * transformer_cost(model).quadratic)
    except (ValueError, TypeError):
        return None


def _text_config(model: Any) -> Any:
    config = getattr(model, "config", model)
    if not hasattr(config, "get_text_config"):
        raise TypeError(f"config is a {type(model).__name__}. Pass a transformers config or model.")
    return config.get_text_config()


def _first(config: Any, *names: str) -> int:
    return next((value for name in names if isinstance(value := getattr(config, name, None), int)), 0)
