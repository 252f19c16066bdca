"""Find the transformers model inside its wrappers, and its parts."""

from typing import Any

from transformers import PreTrainedModel

from evenbatch._support.private_transformers import attention_of
from evenbatch._support.wrappers import unwrapped


def transformer_in(model: Any) -> Any:
    if not isinstance(inner := unwrapped(model), PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}. Pass a transformers model, or a wrapper of one.")
    return inner


def only_transformer_in(model: Any) -> Any:
    """The outermost transformers model, anywhere inside a module."""
    models = [part for part in getattr(model, "modules", list)() if isinstance(part, PreTrainedModel)]
    if not models or not set(models) <= set(models[0].modules()):
        count = "several transformers models" if models else "no transformers model"
        raise TypeError(f"model is a {type(model).__name__}, which holds {count}. Pass one such model.")
    return models[0]


def backbone_of(model: Any) -> Any:
    """The model without its head."""
    if model.base_model is not model or model.get_output_embeddings() is None:
        return model.base_model
    return next((part for part in model.children() if isinstance(part, PreTrainedModel)), model)


def on_flash(model: Any) -> bool:
    """Whether its attention reads the samples' boundaries itself."""
    return "flash" in attention_of(model.config)
