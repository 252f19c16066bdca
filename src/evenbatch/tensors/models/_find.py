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


def text_path(model: Any) -> list[Any]:
    """The models that the tokens pass through, from `model` inwards. Any other model inside it is a tower."""
    table = model.get_input_embeddings()
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    return [part for part in parts if part is model or any(module is table for module in part.modules())]


def language_model_of(model: Any) -> Any:
    return text_path(model)[-1]


def towers_of(model: Any) -> list[Any]:
    path, towers, inside = text_path(model), [], set()
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part not in path and part not in inside:
            towers.append(part)
            inside.update(part.modules())
    return towers


def takes_media(model: Any) -> bool:
    """Whether it has a tower for images or audio, or its config says that it embeds them in some other way."""
    return bool(towers_of(model)) or model.config.get_text_config() is not model.config


def on_flash(model: Any) -> bool:
    """Whether its attention reads the samples' boundaries itself."""
    return "flash" in attention_of(model.config.get_text_config())
