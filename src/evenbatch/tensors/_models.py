"""Find the transformers model inside its wrappers, and its parts."""

from typing import Any

from transformers import PreTrainedModel

from evenbatch._support.wrappers import unwrapped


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
