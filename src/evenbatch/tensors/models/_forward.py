"""Wrap the `forward` of a transformers model, and of those inside it, since callers enter at any of them.

Hooks would not do: PEFT and sentence-transformers call `forward` itself.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel

from evenbatch._support.private_torch import REPLICATE
from evenbatch._support.private_transformers import attention_of, set_attention
from evenbatch.tensors._collate import IGNORED, FlatRowMask
from evenbatch.tensors._row import FlatRow, in_progress
from evenbatch.tensors._transfers import to_device
from evenbatch.tensors.attention._internal import ATTENTION, register_attention
from evenbatch.tensors.models import _fused_head
from evenbatch.tensors.models._capabilities import Preparation, capabilities_of, preparation_of
from evenbatch.tensors.models._find import backbone_of, on_flash
from evenbatch.tensors.models._padded import flatten_call, padded_call
from evenbatch.tensors.models._padded_heads import head_reads_padding, with_classifier_padding
from evenbatch.tensors.models._quirks import install_quirks, model_positions, plain_length

_Forward = Callable[..., Any]


def install(model: Any, undo: ExitStack) -> Preparation:
    """Closing `undo` leaves the model as it was."""
    register_attention()
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    preparation = next(filter(None, map(preparation_of, parts)), Preparation())
    preparation.capabilities = replace(
        preparation.capabilities,
        plain_length=plain_length(model),
        needs_mask_of_ones=any(map(_makes_masks_by_interface, parts)),
    )
    inside_backbone = set(backbone_of(model).modules())
    for part in parts:
        if preparation_of(part) is None:
            undo.callback(_unwrap, part, vars(part).get("forward"))
            _wrap(part, part in inside_backbone)
            part._evenbatch = preparation
    install_quirks(model, undo)
    if not on_flash(model):
        for part in parts:
            undo.callback(set_attention, part.config, attention_of(part.config), with_parts=False)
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
    makers = {"create_causal_mask", "create_bidirectional_mask"}
    return bool(makers & getattr(inspect.unwrap(type(model).forward), "__globals__", {}).keys())


def _wrap(part: Any, inside_backbone: bool) -> None:
    parameters = list(inspect.signature(type(part).forward).parameters.values())[1:]
    names = tuple(parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD)
    wrapper = partial(_forward, part, part.forward, names, inside_backbone and "input_ids" in names)
    part.forward = update_wrapper(wrapper, part.forward, updated=())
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


def _forward(
    model: Any, forward: _Forward, names: tuple[str, ...], is_backbone: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """`names` are the parameters of the model's `forward`."""
    if is_backbone and (cells := kwargs.pop(_fused_head.SCORED_CELLS, None)) is not None:
        return _fused_head.at_cells(_forward(model, forward, names, is_backbone, *args, **kwargs), cells)
    as_given = partial(forward, *args, **kwargs)
    if padded_call.stays_padded:
        return as_given()
    inputs = dict(zip(names[: len(args)], args[: len(names)], strict=True)) | kwargs
    if "flat_row" in inputs:
        return _run_flat(model, forward, inputs, is_backbone)
    if inputs.get("cu_seq_lens_q") is not None:
        return _run_flat(model, forward, _with_row(model, inputs), is_backbone)
    if not model._evenbatch.unpads or in_progress.row is not None:
        return as_given()
    with padded_call.keeping_copies():
        if is_backbone:
            return _run_padded_backbone(model, forward, as_given, inputs, names)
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


def _run_padded_backbone(
    model: Any, forward: _Forward, as_given: _Forward, inputs: dict[str, Any], names: tuple[str, ...]
) -> Any:
    if _is_ready(model) and (flat := flatten_call(model, names, inputs)):
        return flat.restore(model, _run_flat(model, forward, flat.inputs, is_backbone=True))
    with padded_call.staying_padded():
        return as_given()


def _with_row(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
    """The inputs for a batch that `concat` made, or a collator like it."""
    mask = batch.pop("attention_mask", None)
    if not (mask is None or isinstance(mask, FlatRowMask)) or batch.get("position_ids") is None:
        raise ValueError("A flat row needs position_ids and no attention_mask. Pass what tensors.concat returns.")
    batch["flat_row"] = FlatRow.of_batch(batch)
    batch["position_ids"] = model_positions(model, batch.get("input_ids"), batch["position_ids"])
    shifts_labels = model._evenbatch.capabilities.attends_causally and model.get_output_embeddings() is not None
    if shifts_labels and isinstance(batch.get("labels"), Tensor):
        batch["labels"] = _without_first_labels(batch["labels"], batch["cu_seq_lens_q"])
    return batch


def _without_first_labels(labels: Tensor, bounds: Tensor) -> Tensor:
    """`concat` keeps labels that are not the tokens themselves, and the sample before would predict the first."""
    starts = bounds.to(labels.device, torch.int64) % labels.shape[1]  # the row's end becomes its start
    return labels.index_fill(1, starts, IGNORED)


def _run_flat(model: Any, forward: _Forward, inputs: dict[str, Any], is_backbone: bool) -> Any:
    if not _is_ready(model):
        raise ValueError("The model's attention was changed after padding_free. Call padding_free(model) again.")
    if hasattr(model.config.get_text_config(), "use_cache"):
        inputs["use_cache"] = False
    row, positions, is_filled = inputs["flat_row"], inputs["position_ids"], "used_length" in inputs
    if is_filled:  # a head's router loss reads the mask, to leave the filling out
        is_real = torch.arange(positions.shape[-1], device=positions.device)[None] < inputs["used_length"]
        inputs["attention_mask"] = None if is_backbone else is_real
    if is_backbone and model._evenbatch.capabilities.needs_mask_of_ones and not on_flash(model):
        inputs["attention_mask"] = positions.new_ones(1, positions.shape[-1])
    has_empty_samples = is_filled and on_flash(model) and not torch.compiler.is_compiling()
    if row.gather_keys is None and (has_empty_samples or inputs.get("cu_seq_lens_q") is None):
        inputs |= _boundaries(row, positions.device)
    outer, in_progress.row = in_progress.row, row
    try:
        return forward(**inputs)
    finally:
        in_progress.row = outer


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _boundaries(row: FlatRow, device: torch.device) -> dict[str, Any]:
    """For kernels that read them, such as FlashAttention. Empty samples would each cost it a launch."""
    starts = row.bounds.queries
    bounds, longest = to_device(starts.unique_consecutive().int(), device), int(starts.diff().max())
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
