"""A model's forward pass over its share of the block's pieces.

Each token is scored where it is computed, and its score goes home. The gradient of a rank's loss comes back the same
way. So a rank may weigh its own loss as it likes, and the sum of the ranks' gradients is that of whole samples.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from evenbatch.distributed.split._samples import has_targets
from evenbatch.distributed.split._share import Block, Share, check_length, share_out
from evenbatch.tensors import padding_free
from evenbatch.tensors._internal import (
    IGNORED,
    capabilities_of,
    is_causal,
    score_through,
    to_device,
    transformer_in,
)

_Forward = Callable[..., Any]
_NO_LOGITS = (
    "A model under context_parallel holds no logits, as its samples are computed on several ranks. Use its loss or "
    "evenbatch.tensors.log_probs, or call it without labels on samples that one rank can hold."
)


@dataclass
class SplitOutput(ModelOutput):  # type: ignore[misc]
    """For this rank's own samples. A call with labels has a `loss`, and `score_targets` reads the others."""

    loss: Tensor | None = None
    log_probs: Tensor | None = None
    router_loss: Tensor | None = None

    @property
    def logits(self) -> NoReturn:
        raise AttributeError(_NO_LOGITS)

    def __getitem__(self, key: Any) -> Any:
        if key == "logits":
            raise KeyError(_NO_LOGITS)
        return super().__getitem__(key)


def install(model: Any, block: Block) -> None:
    inner = transformer_in(model)
    if not hasattr(inner, "_evenbatch_block"):
        parameters = list(inspect.signature(type(inner).forward).parameters.values())[1:]
        names = tuple(parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD)
        inner.forward = update_wrapper(partial(_forward, inner, inner.forward, names), inner.forward, updated=())
    inner._evenbatch_block = block


def check_can_split(model: Any, longest: int) -> None:
    """It also prepares the model for flat rows."""
    inner = transformer_in(model)
    name = type(inner).__name__
    if not is_causal(inner):
        raise TypeError(f"model is a {name}. Pass a causal language model, as from AutoModelForCausalLM.")
    padding_free(model)
    capabilities = capabilities_of(inner)
    if capabilities.would_share_on_sdpa:
        raise ValueError(
            f"{name} was loaded with FlashAttention, which cannot be given other ranks' keys. Load it with "
            'attn_implementation="sdpa". evenbatch then calls the FlashAttention kernel that PyTorch has.'
        )
    if capabilities.mixers or not capabilities.shares_prefixes:
        raise ValueError(
            f"{name} cannot split a sample, as its tokens meet in more than plain causal attention, such as in a "
            "recurrence or a convolution. Leave context_parallel out, and cut long samples with evenbatch.Chunks."
        )
    check_length(inner, longest)


def _forward(model: Any, forward: _Forward, names: tuple[str, ...], /, *args: Any, **kwargs: Any) -> Any:
    inputs = dict(zip(names, args, strict=False)) | kwargs
    if model._evenbatch.splits_samples and has_targets(inputs):
        return _forward_in_block(model, forward, inputs)
    if model._evenbatch.splits_samples and torch.is_grad_enabled() and inputs.get("input_ids") is not None:
        _check_fits_one_rank(inputs["input_ids"].numel(), model._evenbatch_block.splitting.budget)
    return forward(*args, **kwargs)


def _check_fits_one_rank(tokens: int, budget: int) -> None:
    if tokens > budget:
        raise ValueError(
            f"This call has {tokens:,} tokens, which is over the budget of {budget:,}, and no labels, so it cannot be "
            "split. Pass the labels and use the model's loss, or use evenbatch.tensors.log_probs."
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward_in_block(model: Any, forward: _Forward, inputs: dict[str, Any]) -> Any:
    """Its shapes and routes change with each call, so only layers that were compiled by themselves run compiled."""
    share = share_out(model, inputs, model._evenbatch_block)
    if inputs.get("fused_lm_head"):
        return _through_fused_head(model, forward, share, inputs)

    wants_each = inputs.get("scored_targets") is not None and not inputs["scored_sum"]
    scores, router_loss = _scores(model, forward, share, summed=share.way_home is None and not wants_each)
    if wants_each:
        in_cells, places = _in_cells(scores, share, inputs).flatten(), inputs["scored_places"]
        log_probs = in_cells.view(inputs["scored_targets"].shape) if places is None else in_cells[places]
        return SplitOutput(log_probs=log_probs, router_loss=router_loss)
    if inputs.get("scored_targets") is not None:
        return SplitOutput(log_probs=scores.sum(), router_loss=router_loss)
    loss = _mean_loss(scores, share, inputs) + (0 if router_loss is None else router_loss)
    return (loss,) if inputs.get("return_dict") is False else SplitOutput(loss=loss)


def _scores(model: Any, forward: _Forward, share: Share, summed: bool) -> tuple[Tensor, Tensor | None]:
    """The log-probability of each target of this rank's own tokens, or their sum, and their router loss if any."""
    scored = np.flatnonzero(share.targets != IGNORED)
    places, targets = to_device(np.stack([scored, share.targets[scored]]), share.inputs["input_ids"].device)
    scores, router_loss = score_through(forward, model, share.inputs, targets, places, summed)
    if summed:
        return scores, router_loss
    each = scores.new_zeros(len(share.targets)).index_copy(0, places.to(scores.device), scores)
    (each,), router_loss = _sent_home(share, [each], router_loss)
    return each, router_loss


def _sent_home(share: Share, columns: list[Tensor], of_row: Tensor | None) -> tuple[list[Tensor], Tensor | None]:
    """Each column has a value for each token of the row. `of_row` is a mean over them, which each token takes home."""
    means = [] if of_row is None else [of_row.to(columns[0].device).expand(len(share.targets))]
    arrived = share.sent_home(torch.stack([*columns, *means], dim=1)).unbind(1)
    at_home = [values.to(column.dtype) for values, column in zip(arrived, columns, strict=False)]
    return at_home, None if of_row is None else arrived[-1].mean()


def _through_fused_head(model: Any, forward: _Forward, share: Share, inputs: dict[str, Any]) -> Any:
    """TRL patches a `forward` to give values for each token, such as its log-probability, in place of the logits."""
    output = forward(**share.inputs, shift_labels=to_device(share.targets, share.inputs["input_ids"].device)[None])
    names = [name for name, value in output.items() if value.ndim == 2]
    columns, aux_loss = _sent_home(share, [output[name][0] for name in names], output.aux_loss)
    width = None if inputs.get("shift_labels") is not None else -1
    fields = {name: _in_cells(column, share, inputs)[:, :width] for name, column in zip(names, columns, strict=True)}
    loss = _mean_loss(fields["log_probs"], share, inputs)
    if aux_loss is not None:
        weight = inputs.get("router_aux_loss_coef")
        usual = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
        loss = loss + (usual if weight is None else weight) * aux_loss
    return type(output)(loss=loss, aux_loss=aux_loss, **fields)


def _in_cells(values: Tensor, share: Share, inputs: dict[str, Any]) -> Tensor:
    """In the shape of the call's `input_ids`, with zeros for its padding."""
    shape, cells = inputs["input_ids"].shape, to_device(share.samples.cells, values.device)
    return values.new_zeros(shape.numel()).index_copy(0, cells, values).view(shape)


def _mean_loss(scores: Tensor, share: Share, inputs: dict[str, Any]) -> Tensor:
    """With no targets it is zero, so that a rank's other pieces still get their gradients."""
    if (count := inputs.get("num_items_in_batch")) is None:
        count = max(int(np.count_nonzero(share.samples.tokens[:, 2] != IGNORED)), 1)
    return -scores.sum() / (count.to(scores.device).clamp(min=1) if isinstance(count, Tensor) else max(count, 1))
