"""Wrap the `forward` of a transformers model, and of those inside it, since callers enter at any of them.

Hooks would not do: PEFT and sentence-transformers call `forward` itself.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial, update_wrapper
from typing import Any, NoReturn

import torch
from torch import Tensor

from evenbatch._support.private_torch import REPLICATE
from evenbatch._support.private_transformers import attention_of, set_attention
from evenbatch.tensors._collate import IGNORED, FlatRowMask
from evenbatch.tensors._row import ROW_KEYWORDS, FlatRow, in_progress
from evenbatch.tensors._transfers import to_device
from evenbatch.tensors.attention._internal import ATTENTION, MaskPattern, register_attention
from evenbatch.tensors.models import _fused_head
from evenbatch.tensors.models._capabilities import PaddingFreeError, Preparation, capabilities_of, preparation_of
from evenbatch.tensors.models._find import backbone_of, on_flash, takes_media, text_path
from evenbatch.tensors.models._media import check_media, leaving_positions_to_model, media_in, restarted
from evenbatch.tensors.models._mixers import keep_mixers_wrapped
from evenbatch.tensors.models._padded import flatten_call, padded_call, say_it_stays_padded
from evenbatch.tensors.models._padded_heads import head_reads_padding, with_classifier_padding
from evenbatch.tensors.models._quirks import install_quirks, model_positions, plain_length

_Forward = Callable[..., Any]


@dataclass(frozen=True)
class _Role:
    """A wrapped model's place among those that the tokens pass through."""

    names: tuple[str, ...]  # the parameters of its `forward`
    is_backbone: bool  # it has no head
    is_language_model: bool  # the innermost
    takes_media: bool
    checks_media: bool  # the outermost backbone, if it takes them

    @property
    def places_media(self) -> bool:
        """Whether it runs the towers, or holds the model that does, before it calls a language model."""
        return self.takes_media and not self.is_language_model


def install(model: Any, undo: ExitStack) -> Preparation:
    """Closing `undo` leaves the model as it was."""
    register_attention()
    parts, backbone = text_path(model), backbone_of(model)
    preparation = next(filter(None, map(preparation_of, parts)), Preparation())
    preparation.capabilities = replace(
        preparation.capabilities,
        plain_length=plain_length(model),
        needs_mask_of_ones=any(map(_makes_masks_by_interface, parts)),
    )
    inside_backbone = set(backbone.modules())
    for part in parts:
        if preparation_of(part) is None:
            undo.callback(_unwrap, part, vars(part).get("forward"))
            names, media = _parameter_names(part), takes_media(part)
            is_backbone = part in inside_backbone and "input_ids" in names
            _wrap(part, _Role(names, is_backbone, part is parts[-1], media, media and part is backbone))
            part._evenbatch = preparation
    install_quirks(model, undo)
    if not on_flash(model):
        for part in parts:
            undo.callback(set_attention, part.config, attention_of(part.config), with_parts=False)
            if takes_media(model):  # its towers keep their own
                set_attention(part.config, ATTENTION, with_parts=False)
        if not takes_media(model):
            model.set_attn_implementation(ATTENTION)
    return preparation


def takes_flat_rows(model: Any) -> bool:
    """Whether `model(**concat(samples))` is known to be exact."""
    return _is_ready(model) and capabilities_of(model).takes_flat_rows


def _is_ready(model: Any) -> bool:
    """A config that is shared with another model can have the attention's name without the wrappers."""
    return preparation_of(model) is not None and (attention_of(model.config) == ATTENTION or on_flash(model))


def _makes_masks_by_interface(model: Any) -> bool:
    """Then our own function gets the mask. Any other model would turn it into one over the whole row."""
    makers = {"create_causal_mask", "create_sliding_window_causal_mask", "create_bidirectional_mask"}
    return bool(makers & getattr(inspect.unwrap(type(model).forward), "__globals__", {}).keys())


def _parameter_names(part: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(type(part).forward).parameters.values())[1:]
    return tuple(parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD)


def _wrap(part: Any, role: _Role) -> None:
    part.forward = update_wrapper(partial(_forward, part, part.forward, role), part.forward, updated=())
    setattr(part, REPLICATE, _refuse_data_parallel)


def _unwrap(part: Any, patched_forward: _Forward | None) -> None:
    """`patched_forward` is one that something else had set on the model."""
    del part.forward, part._evenbatch
    delattr(part, REPLICATE)
    if patched_forward is not None:
        part.forward = patched_forward


def _refuse_data_parallel() -> NoReturn:
    raise ValueError(
        "DataParallel cannot copy a model that padding_free or unpad has prepared. Start a process for each GPU, as in "
        "torchrun --nproc-per-node 2 train.py, or show it one GPU with CUDA_VISIBLE_DEVICES=0."
    )


def _forward(model: Any, forward: _Forward, role: _Role, /, *args: Any, **kwargs: Any) -> Any:
    if role.is_backbone and (cells := kwargs.pop(_fused_head.SCORED_CELLS, None)) is not None:
        return _fused_head.at_cells(_forward(model, forward, role, *args, **kwargs), cells)
    as_given = partial(forward, *args, **kwargs)
    if padded_call.stays_padded:
        return as_given()
    inputs = dict(zip(role.names[: len(args)], args[: len(role.names)], strict=True)) | kwargs
    if (row := inputs.get("flat_row") or in_progress.row) is not None:
        return _run_flat(model, forward, role, inputs, row)
    if inputs.get("cu_seq_lens_q") is not None:
        inputs, row = _from_concat(model, inputs), FlatRow.of_batch(inputs)
        if role.places_media and media_in(inputs):
            inputs, row = leaving_positions_to_model(inputs, row)
        return _run_flat(model, forward, role, inputs, row)
    if not model._evenbatch.unpads:
        return as_given()
    with padded_call.keeping_copies():
        if role.is_backbone:
            return _run_padded_backbone(model, forward, role, as_given, inputs)
        return _run_padded_head(model, forward, as_given, inputs)


def _run_padded_head(model: Any, forward: _Forward, as_given: _Forward, inputs: dict[str, Any]) -> Any:
    """The head stays padded. It only decides whether its backbone may run flat."""
    if (repadded := with_classifier_padding(model, inputs)) is not inputs:
        inputs, as_given = repadded, partial(forward, **repadded)
    if head_reads_padding(model, inputs):
        with padded_call.staying_padded():
            return as_given()
    if _fused_head.applies(inputs) and model.base_model is not model:
        return _fused_head.at_labels(forward, inputs)
    return as_given()


def _run_padded_backbone(model: Any, forward: _Forward, role: _Role, as_given: _Forward, inputs: dict[str, Any]) -> Any:
    if _is_ready(model) and (flat := flatten_call(model, role.names, inputs, role.takes_media)):
        flat_inputs, row = flat.inputs, flat.inputs["flat_row"]
        if role.places_media and media_in(inputs) and inputs.get("position_ids") is None:
            flat_inputs, row = leaving_positions_to_model(flat_inputs, row)
        try:
            return flat.restore(model, _run_flat(model, forward, role, flat_inputs, row))
        except PaddingFreeError as refusal:
            say_it_stays_padded(refusal.reason)
    with padded_call.staying_padded():
        return as_given()


def _from_concat(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
    """The inputs for a batch that `concat` made, or a collator like it."""
    mask = batch.pop("attention_mask", None)
    if not (mask is None or isinstance(mask, FlatRowMask)) or batch.get("position_ids") is None:
        raise ValueError("A flat row needs position_ids and no attention_mask. Pass what tensors.concat returns.")
    batch["position_ids"] = model_positions(model, batch.get("input_ids"), batch["position_ids"])
    shifts_labels = model._evenbatch.capabilities.attends_causally and model.get_output_embeddings() is not None
    if shifts_labels and isinstance(batch.get("labels"), Tensor):
        batch["labels"] = _without_first_labels(batch["labels"], batch["cu_seq_lens_q"])
    return batch


def _without_first_labels(labels: Tensor, bounds: Tensor) -> Tensor:
    """`concat` keeps labels that are not the tokens themselves, and the sample before would predict the first."""
    starts = bounds.to(labels.device, torch.int64) % labels.shape[1]  # the row's end becomes its start
    return labels.index_fill(1, starts, IGNORED)


def _run_flat(model: Any, forward: _Forward, role: _Role, inputs: dict[str, Any], row: FlatRow) -> Any:
    if not _is_ready(model):
        raise ValueError("The model's attention was changed after padding_free. Call padding_free(model) again.")
    if role.checks_media and media_in(inputs):
        if row.gather_keys is not None or row.attend_across_ranks is not None:
            raise ValueError("Samples with images or audio can neither share a prefix nor be split over ranks.")
        check_media(model, inputs, row, partial(_call_padded, forward), partial(_call_flat, model, forward, role))
    return _call_flat(model, forward, role, inputs, row)


def _call_padded(forward: _Forward, inputs: dict[str, Any]) -> Any:
    with padded_call.staying_padded():
        return forward(**inputs)


def _call_flat(model: Any, forward: _Forward, role: _Role, inputs: dict[str, Any], row: FlatRow) -> Any:
    tokens = inputs["input_ids"] if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
    inputs = inputs | {"flat_row": row, "attention_mask": _mask_for(model, role, inputs, row, tokens)}
    if hasattr(model.config.get_text_config(), "use_cache"):
        inputs["use_cache"] = False
    if role.is_language_model:
        keep_mixers_wrapped(model._evenbatch)
        if row.positions_run_on:
            inputs["position_ids"] = restarted(inputs.get("position_ids"), row, tokens.device)
    if role.places_media:  # it would hand these to its towers
        inputs = {name: value for name, value in inputs.items() if name not in ROW_KEYWORDS}
    else:
        has_empty_samples = "used_length" in inputs and on_flash(model) and not torch.compiler.is_compiling()
        if row.gather_keys is None and (has_empty_samples or inputs.get("cu_seq_lens_q") is None):
            inputs |= _boundaries(row, tokens.device)
    outer, in_progress.row = in_progress.row, row
    try:
        return forward(**inputs)
    finally:
        in_progress.row = outer


def _mask_for(model: Any, role: _Role, inputs: dict[str, Any], row: FlatRow, tokens: Tensor) -> Any:
    capabilities, given = model._evenbatch.capabilities, inputs.get("attention_mask")
    # PyTorch 2.8 cannot compile a union of types.
    if isinstance(given, (dict, MaskPattern)) or (isinstance(given, Tensor) and given.ndim > 2):
        return given  # an outer model has made it
    if not role.is_backbone and "used_length" in inputs:  # a head's router loss reads it, to leave the filling out
        return torch.arange(tokens.shape[1], device=tokens.device)[None] < inputs["used_length"]
    if not role.is_backbone or on_flash(model) or not (capabilities.needs_mask_of_ones or capabilities.mixers):
        return None
    ones = torch.ones(tokens.shape[:2], dtype=torch.int64, device=tokens.device)
    if capabilities.mixers:
        ones.flat_row = row  # type: ignore[attr-defined]
    return ones


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _boundaries(row: FlatRow, device: torch.device) -> dict[str, Any]:
    """For kernels that read them, such as FlashAttention. Empty samples would each cost it a launch."""
    starts = row.bounds.queries
    bounds, longest = to_device(starts.unique_consecutive().int(), device), int(starts.diff().max())
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
