"""Wrap the `forward` of a transformers model, and of those inside it, since callers enter at any of them.

Hooks would not do: PEFT and sentence-transformers call `forward` itself.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

import torch
from transformers import PreTrainedModel

from evenbatch.tensors import _fused_head, _padded
from evenbatch.tensors._attention import ATTENTION, UNCAPPED, register_attention
from evenbatch.tensors._collate import IGNORED, FlatRowMask
from evenbatch.tensors._models import backbone_of, on_flash
from evenbatch.tensors._positions import hook_rotaries, own_positions, plain_length
from evenbatch.tensors._row import Row, call
from evenbatch.tensors._setup import Setup, setup_of
from evenbatch.tensors._transfers import sent


def install(model: Any, undo: ExitStack) -> Setup:
    """Closing `undo` leaves the model as it was."""
    register_attention()
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    setup = next(filter(None, map(setup_of, parts)), Setup())
    setup.plain_length, backbone = plain_length(model), backbone_of(model)
    setup.needs_ones = any(map(_makes_masks_by_interface, parts))
    inside = set(backbone.modules())
    for part in parts:
        if setup_of(part) is None:
            own = vars(part).get("forward")
            undo.callback(_uninstall, part, own)
            parameters = list(inspect.signature(type(part).forward).parameters.values())[1:]
            names = tuple(held.name for held in parameters if held.kind == held.POSITIONAL_OR_KEYWORD)
            _wrap(part, own, names, part in inside and "input_ids" in names)
            part._evenbatch = setup
    if getattr(model, "loss_type", "") is None:  # its default, less a warning that would break a compiled graph
        undo.callback(setattr, model, "loss_type", None)
        model.loss_type = "ForCausalLM"
    for hook in hook_rotaries(model):
        undo.callback(hook.remove)
    for part in model.modules() if model.config._attn_implementation == "sdpa" else ():
        if getattr(part, "attn_logit_softcapping", None):
            undo.callback(delattr, part, UNCAPPED)
            setattr(part, UNCAPPED, True)
    if not on_flash(model):
        configs = [part.config for part in parts]
        for config in configs:
            undo.callback(setattr, config, "_attn_implementation_internal", config._attn_implementation)
        model.set_attn_implementation(ATTENTION)
    return setup


def _makes_masks_by_interface(model: Any) -> bool:
    """Then our own function gets the mask. Any other model would turn it into one over the whole row."""
    makers = {"create_causal_mask", "create_bidirectional_mask"}
    return bool(makers & getattr(inspect.unwrap(type(model).forward), "__globals__", {}).keys())


def _wrap(part: Any, own: Any, names: tuple[str, ...], is_backbone: bool) -> Any:
    """`own` is a `forward` that something else has set on the model."""
    forward = type(part).forward.__get__(part) if own is None else own
    part.forward = update_wrapper(partial(_forward, part, forward, names, is_backbone), forward, updated=())
    part._replicate_for_data_parallel = partial(_replica, part, own, names, is_backbone)
    return part


def _replica(part: Any, *how: Any) -> Any:
    """`DataParallel` copies a model's attributes, so its copy would run the first device's weights."""
    return _wrap(type(part)._replicate_for_data_parallel(part), *how)


def _uninstall(part: Any, own: Any) -> None:
    del part.forward, part._replicate_for_data_parallel, part._evenbatch
    if own is not None:
        part.forward = own


def is_ready(model: Any) -> bool:
    """A config that is shared with another model can have the attention's name without the wrappers."""
    return setup_of(model) is not None and (model.config._attn_implementation == ATTENTION or on_flash(model))


def is_installed(model: Any) -> bool:
    """Whether `model(**concat(samples))` is known to be exact."""
    return is_ready(model) and model._evenbatch.per_token


def _forward(
    model: Any, forward: Callable[..., Any], names: tuple[str, ...], is_backbone: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if is_backbone and (cells := kwargs.pop(_fused_head.SCORED, None)) is not None:
        return _fused_head.at_cells(_forward(model, forward, names, is_backbone, *args, **kwargs), cells)
    if call.stays_padded:
        return forward(*args, **kwargs)
    given = dict(zip(names[: len(args)], args[: len(names)], strict=True)) | kwargs
    if given.get("cu_seq_lens_q") is not None or "flat_row" in given:
        return _flat(model, forward, given, is_backbone)
    if not model._evenbatch.unpads or call.row is not None:
        return forward(*args, **kwargs)
    outer, call.on_host = call.on_host, list(call.on_host)
    try:
        return _unpadded(model, partial(forward, *args, **kwargs), forward, names, given, is_backbone)
    finally:
        call.on_host = outer


def _unpadded(
    model: Any,
    as_given: Callable[[], Any],
    forward: Callable[..., Any],
    names: tuple[str, ...],
    given: dict[str, Any],
    is_backbone: bool,
) -> Any:
    if not is_backbone and (repadded := _padded.with_classifier_padding(model, given)) is not given:
        given, as_given = repadded, partial(forward, **repadded)
    if not is_backbone and not _padded.head_reads_padding(model, given):
        fused = _fused_head.applies(given) and model.base_model is not model
        return _fused_head.at_labels(forward, given) if fused else as_given()
    if is_backbone and is_ready(model) and (flattened := _padded.flatten(model, names, given)):
        return flattened.restore(model, _flat(model, forward, flattened.inputs, is_backbone))
    call.stays_padded = True
    try:
        return as_given()
    finally:
        call.stays_padded = False


def _flat(model: Any, forward: Callable[..., Any], given: dict[str, Any], is_backbone: bool) -> Any:
    if "flat_row" not in given:
        if isinstance(given.get("attention_mask"), FlatRowMask):
            del given["attention_mask"]
        if given.get("attention_mask") is not None or given.get("position_ids") is None:
            raise ValueError("A flat row needs position_ids and no attention_mask. Pass what tensors.concat returns.")
        given["flat_row"] = Row(given["cu_seq_lens_q"], used=given.get("used_length"))
        given["position_ids"] = own_positions(model, given.get("input_ids"), given["position_ids"])
        if isinstance(given.get("labels"), torch.Tensor) and _predicts_next_tokens(model):
            given["labels"] = _without_first_labels(given["labels"], given["cu_seq_lens_q"])
    if not is_ready(model):
        raise ValueError("The model's attention was changed after padding_free. Call padding_free(model) again.")
    if hasattr(model.config.get_text_config(), "use_cache"):
        given["use_cache"] = False
    row, positions = given["flat_row"], given["position_ids"]
    if "used_length" in given:  # a head's router loss reads the mask, to leave the filling out
        real = torch.arange(positions.shape[-1], device=positions.device)[None] < given["used_length"]
        given["attention_mask"] = None if is_backbone else real
    if is_backbone and model._evenbatch.needs_ones and not on_flash(model):
        given["attention_mask"] = positions.new_ones(1, positions.shape[-1])
    filled = "used_length" in given and on_flash(model) and not torch.compiler.is_compiling()
    if row.keys is None and (filled or given.get("cu_seq_lens_q") is None):
        given |= _boundaries(row, positions.device)
    outer, call.row = call.row, row
    try:
        return forward(**given)
    finally:
        call.row = outer


def _predicts_next_tokens(model: Any) -> bool:
    return model._evenbatch.causal and model.get_output_embeddings() is not None


def _without_first_labels(labels: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    """`concat` keeps labels that are not the tokens themselves, and the sample before would predict the first."""
    starts = bounds.to(labels.device, torch.int64) % labels.shape[1]  # the row's end becomes its start
    return labels.index_fill(1, starts, IGNORED)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _boundaries(row: Row, device: torch.device) -> dict[str, Any]:
    """For kernels that read them, such as FlashAttention. Empty samples would each cost it a launch."""
    bounds, longest = sent(row.bounds.unique_consecutive().int(), device), int(row.bounds.diff().max())
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
