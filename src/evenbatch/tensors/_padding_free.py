"""Switch a model to attention within samples, after proving on the model itself that this is exact."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from evenbatch._support.extras import require
from evenbatch._support.modes import evaluating
from evenbatch.tensors._collate import concat

_Model = TypeVar("_Model", bound=nn.Module)
_LENGTHS = (5, 4, 6)


def padding_free(model: _Model) -> _Model:
    """Make `model(**concat(samples))` attend within each sample, and return the model. Its other calls are unchanged.

    `model` is a transformers text model with an output for each token. One that mixes tokens in some other way, or
    places them by something other than `position_ids`, raises a `ValueError` and is left as it was.
    """
    require("train", "transformers")
    from evenbatch.tensors import _attention

    given: Any = model
    if not hasattr(given, "set_attn_implementation"):
        raise TypeError(f"model is a {type(model).__name__}. Pass a transformers model, before it is wrapped in DDP.")
    before, hooks = given.config._attn_implementation, []
    try:
        if given.config.is_encoder_decoder or not (given._supports_sdpa and given._can_set_attn_implementation()):
            raise ValueError("its attention cannot be replaced by SDPA on each sample")
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]), evaluating(model):
            samples = _samples(given)
            alone = torch.cat([given(input_ids=ids[None])[0].detach() for ids in samples], dim=1)
            hooks = _attention.install(model)
            given.set_attn_implementation(_attention.ATTENTION)
            _compare(given, samples, alone)
    except Exception as error:  # a model may fail in any way on a row that it was not written for
        for hook in hooks:
            hook.remove()
        given.set_attn_implementation(before)
        raise ValueError(
            f"{type(model).__name__} cannot run padding-free: {str(error).rstrip('.')}. Use tensors.pad and the padded "
            "layout."
        ) from error
    return model


def _samples(model: Any) -> list[Tensor]:
    table = model.get_input_embeddings().weight
    ids = (torch.arange(sum(_LENGTHS), device=table.device) * 37 + 11) % len(table)
    return list(ids.split(list(_LENGTHS)))


def _compare(model: Any, samples: list[Tensor], alone: Tensor) -> None:
    """A leak may be too small to see in the outputs, but without one a gradient across samples is exactly zero."""
    embedded: list[Tensor] = []

    def watch(_module: object, _inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    row = concat([{"input_ids": ids} for ids in samples])
    row = {name: held.to(alone.device) if torch.is_tensor(held) else held for name, held in row.items()}
    with model.get_input_embeddings().register_forward_hook(watch):
        flat = model(**row)[0]
    if flat.shape != alone.shape or flat.shape[1] != sum(_LENGTHS):
        raise ValueError("it gives one output for the row, not one for each token")
    middle = flat.split(_LENGTHS, dim=1)[1].float()
    weights = torch.arange(middle.numel(), device=middle.device).sin().view(middle.shape)
    first, _, last = torch.autograd.grad(middle, embedded[0], weights)[0].split(list(_LENGTHS), dim=1)
    if first.any() or last.any():
        raise ValueError("it mixes tokens outside attention, so samples would see each other")
    exact = model.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled(alone.device.type)
    if not (flat - alone).float().norm() <= (2e-3 if exact else 0.1) * alone.float().norm():
        raise ValueError("a sample's output in a flat row is not its output alone")
