"""Level the work of a transformers vision tower across ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from evenbatch._support.private_torch import reducing_ddp
from evenbatch.distributed import Balanced
from evenbatch.distributed._internal import rank_and_ranks
from evenbatch.tensors._internal import real_tiles, trust_with_media

_Model = TypeVar("_Model", bound=nn.Module)
_Item = tuple[Tensor, ...]  # the tower's arguments for one image or video
_LLAVA_TOWERS = ("clip_vision_model", "siglip_vision_model")
_QWEN_INPUTS = {"image": ("pixel_values", "image_grid_thw"), "video": ("pixel_values_videos", "video_grid_thw")}
_HOOK = "_evenbatch_balancing"


def _take_images(kwargs: dict[str, Any]) -> dict[str, list[_Item]]:
    pixels = kwargs.pop("pixel_values", None)
    return {} if pixels is None else {"image": [(image,) for image in pixels.split(1)]}


def _take_patches(kwargs: dict[str, Any]) -> dict[str, list[_Item]]:
    """Qwen's rows are patches, which its grids group. The model still needs the grids, for its positions."""
    items: dict[str, list[_Item]] = {}
    for kind, (pixels_name, grids_name) in _QWEN_INPUTS.items():
        if (pixels := kwargs.pop(pixels_name, None)) is not None and len(pixels):
            grids = kwargs[grids_name]
            items[kind] = list(zip(pixels.split(grids.prod(-1).tolist()), grids.split(1), strict=True))
    return items


def _take_tiles(kwargs: dict[str, Any]) -> dict[str, list[_Item]]:
    pixels, mask = kwargs.pop("pixel_values", None), kwargs.pop("pixel_attention_mask", None)
    if pixels is None:
        return {}
    pixels, mask = real_tiles(pixels, torch.ones_like(pixels[:, :, 0], dtype=torch.bool) if mask is None else mask)
    return {"image": list(zip(pixels[0, :, None].split(1), mask[0, :, None].split(1), strict=True))}


class _Family(NamedTuple):
    take_items: Callable[[dict[str, Any]], dict[str, list[_Item]]]  # it removes the pixels from a call's keywords
    stacks_features: bool = False  # the model wants one tensor, and not one for each image


_QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_FAMILIES = {
    **dict.fromkeys(_QWEN, _Family(_take_patches)),
    **dict.fromkeys(("smolvlm", "idefics3"), _Family(_take_tiles, stacks_features=True)),
    "llava": _Family(_take_images),
    "gemma3": _Family(_take_images, stacks_features=True),
}


def balance_vision(model: _Model, group: Any = None) -> _Model:
    """Level the work of a model's vision tower across ranks, and return the model.

    It takes the Qwen-VL family up to Qwen3.5, Gemma 3, SmolVLM, Idefics 3 and LLaVA. The model's loss, gradients and
    checkpoints are unchanged. In training mode every rank must run the same number of forward passes. In evaluation
    mode nothing is exchanged, so one rank may generate alone.
    """
    encoders = [part for part in model.modules() if hasattr(type(part), "get_image_features")]
    inner: Any = encoders[-1] if encoders else None
    kind = getattr(getattr(inner, "config", None), "model_type", None)
    if kind not in _FAMILIES or (kind == "llava" and inner.config.vision_config.model_type not in _LLAVA_TOWERS):
        raise ValueError(
            "balance_vision knows the Qwen-VL family, Gemma 3, SmolVLM, Idefics 3, and LLaVA with a CLIP or SigLIP "
            f"tower, but not this {type(model).__name__}. Leave it out: attach levels any tower's work in its plan."
        )
    if not is_balanced(inner):
        setattr(inner, _HOOK, inner.register_forward_pre_hook(_Hook(_FAMILIES[kind], group), with_kwargs=True).id)
        trust_with_media(inner)
    return model


def is_balanced(model: nn.Module) -> bool:
    return any(_HOOK in vars(part) for part in model.modules())


@dataclass
class _Features(BaseModelOutputWithPooling):  # type: ignore[misc]
    deepstack_features: list[list[Tensor]] | None = None


class _Tower(nn.Module):
    """Gives each image's features, and an empty row for each, which ties a rank with no images into the graph.

    An image's features are the tower's output, and then any that Qwen3-VL adds to its first layers.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, items: list[_Item], **choices: Any) -> dict[str, Any]:
        if not items:
            return {"features": [], "tie": None}
        arguments = map(torch.cat, zip(*items, strict=True))
        output = self.model.get_image_features(*arguments, return_dict=True, **choices)
        features = list(zip(output.pooler_output, *(output.get("deepstack_features") or ()), strict=True))
        tie = torch.stack([torch.cat([part[0, :0] for part in parts]) for parts in features])
        return {"features": features, "tie": tie}


class _Hook:
    """Encodes a call's pixels before the model sees them, and hands it the features instead."""

    def __init__(self, family: _Family, group: Any) -> None:
        self._family, self._group = family, group

    def __call__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not model.training or rank_and_ranks(self._group)[1] <= 1:
            return None
        if len(args) > 1 or kwargs.get("image_sizes") is not None or kwargs.get("mm_encoder_outputs"):
            raise ValueError("balance_vision needs pixel_values by keyword, with no image_sizes or mm_encoder_outputs.")
        kwargs = {**kwargs, "input_ids": args[0]} if args else dict(kwargs)
        items = self._family.take_items(kwargs)
        choices = {name: kwargs[name] for name in kwargs if name.startswith("vision_feature")}
        tower = Balanced(_Tower(model), group=self._group, _rows=True)
        features, tie = tower([item for of_kind in items.values() for item in of_kind], **choices).values()

        if features:
            rest = iter(features)
            outputs = {kind: self._as_output([next(rest) for _ in of_kind]) for kind, of_kind in items.items()}
            kwargs["mm_encoder_outputs"] = outputs
        elif tie is not None:
            _add_to_embeddings(model, kwargs, tie.sum())
        elif weights := _awaited_by_ddp(model):
            _add_to_embeddings(model, kwargs, torch.stack([weight.flatten()[:0].sum() for weight in weights]).sum())
        return (), kwargs

    def _as_output(self, features: list[tuple[Tensor, ...]]) -> Any:
        pooled, *deepstack = map(list, zip(*features, strict=True))
        pooler_output = torch.stack(pooled) if self._family.stacks_features else pooled
        return _Features(pooler_output=pooler_output, deepstack_features=deepstack or None)


def _awaited_by_ddp(model: Any) -> list[Tensor]:
    """The tower's weights, if DDP would average no gradient at all in a pass in which no rank has an image."""
    ddp = reducing_ddp()
    if ddp is None or ddp.find_unused_parameters:
        return []
    towers = [part for part in model.children() if model.get_input_embeddings() not in part.modules()]
    return [weight for tower in towers for weight in tower.parameters() if weight.requires_grad]


def _add_to_embeddings(model: Any, kwargs: dict[str, Any], zero: Tensor) -> None:
    """For this call only. The model keeps its `input_ids`, and embeds them at the same point as on the other ranks."""
    if kwargs.get("inputs_embeds") is not None:
        kwargs["inputs_embeds"] = kwargs["inputs_embeds"] + zero.to(kwargs["inputs_embeds"].dtype)
        return

    def add(_module: object, _inputs: object, embedded: Tensor) -> Tensor:
        handle.remove()
        return embedded + zero.to(embedded.dtype)

    handle = model.get_input_embeddings().register_forward_hook(add)
