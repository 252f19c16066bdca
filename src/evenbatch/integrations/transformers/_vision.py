"""Level the work of a transformers vision tower across ranks."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from evenbatch.distributed import Balanced
from evenbatch.distributed._internal import rank_and_ranks

_Model = TypeVar("_Model", bound=nn.Module)
_LLAVA_TOWERS = ("clip_vision_model", "siglip_vision_model")
_QWEN_INPUTS = {"image": ("pixel_values", "image_grid_thw"), "video": ("pixel_values_videos", "video_grid_thw")}


def balance_vision(model: _Model, group: Any = None) -> _Model:
    """Level the work of a LLaVA's or a Qwen2.5-VL's vision tower across ranks, and return the model.

    Its loss, gradients and checkpoints are unchanged. In training mode every rank must run the same number of forward
    passes. In evaluation mode nothing is exchanged, so one rank may generate alone.
    """
    known = [module for module in model.modules() if type(module).__name__ in ("LlavaModel", "Qwen2_5_VLModel")]
    inner: Any = known[0] if len(known) == 1 else None
    if inner is None or (_is_llava(inner) and inner.config.vision_config.model_type not in _LLAVA_TOWERS):
        raise ValueError(
            "balance_vision knows Qwen2.5-VL, and LLaVA with a CLIP or SigLIP tower, but not this "
            f"{type(model).__name__}. Wrap its encoder in evenbatch.distributed.Balanced."
        )
    if not any(isinstance(hook, _Hook) for hook in inner._forward_pre_hooks.values()):
        inner.register_forward_pre_hook(_Hook(group), with_kwargs=True)
    return model


class _Tower(nn.Module):
    """Gives each image's features, and an empty row for each, which ties a rank with no images into the graph."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, items: list[Any], **choices: Any) -> tuple[list[Tensor], Tensor | None]:
        if not items:
            return [], None
        inputs = [torch.stack(items)] if _is_llava(self.model) else map(torch.cat, zip(*items, strict=True))
        features = list(self.model.get_image_features(*inputs, return_dict=True, **choices).pooler_output)
        return features, torch.stack([held[0, :0] for held in features])


class _Hook:
    """Encodes a call's pixels before the model sees them, and hands it the features instead."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def __call__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not model.training or rank_and_ranks(self._group)[1] <= 1:
            return None
        if len(args) > 1 or kwargs.get("image_sizes") is not None or kwargs.get("mm_encoder_outputs"):
            raise ValueError("balance_vision needs pixel_values by keyword, with no image_sizes or mm_encoder_outputs.")
        kwargs = {**kwargs, "input_ids": args[0]} if args else dict(kwargs)
        items = _taken_from(kwargs, _is_llava(model))
        choices = {name: kwargs[name] for name in kwargs if name.startswith("vision_feature")}
        tower = Balanced(_Tower(model), group=self._group, _rows=True)
        features, tie = tower([item for held in items.values() for item in held], **choices)

        if features:
            rest = iter(features)
            pooled = {kind: [next(rest) for _ in held] for kind, held in items.items()}
            kwargs["mm_encoder_outputs"] = {
                kind: BaseModelOutputWithPooling(pooler_output=held) for kind, held in pooled.items()
            }
        elif tie is not None:
            embedded = kwargs.get("inputs_embeds")
            embedded = model.get_input_embeddings()(kwargs["input_ids"]) if embedded is None else embedded
            kwargs["inputs_embeds"] = embedded + tie.sum().to(embedded.dtype)
            if _is_llava(model):  # it refuses to have both
                kwargs["input_ids"] = None
        return (), kwargs


def _taken_from(kwargs: dict[str, Any], llava: bool) -> dict[str, list[Any]]:
    """Remove the pixels, and return the items of each kind. Qwen's rows are patches, which its grids group."""
    if llava:
        pixels = kwargs.pop("pixel_values", None)
        return {} if pixels is None else {"image": list(pixels)}
    items = {}
    for kind, (pixels_name, grids_name) in _QWEN_INPUTS.items():
        if (pixels := kwargs.pop(pixels_name, None)) is not None and len(pixels):
            grids = kwargs[grids_name]
            items[kind] = list(zip(pixels.split(grids.prod(-1).tolist()), grids.split(1), strict=True))
    return items


def _is_llava(model: Any) -> bool:
    return type(model).__name__ == "LlavaModel"
