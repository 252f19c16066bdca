"""Prepare a model for flat rows, after proving on a few tokens that each sample's output stays what it was."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from evenbatch._support.modes import without_gradients
from evenbatch._support.private_transformers import has_replaceable_attention
from evenbatch.tensors._collate import concat, pad
from evenbatch.tensors._row import flatten
from evenbatch.tensors.models._capabilities import Capabilities, PaddingFreeError, Preparation
from evenbatch.tensors.models._find import backbone_of, language_model_of, on_flash, takes_media, transformer_in
from evenbatch.tensors.models._forward import install
from evenbatch.tensors.models._mixer_search import finding_mixers
from evenbatch.tensors.models._mixers import install_mixers
from evenbatch.tensors.models._padded import padded_call
from evenbatch.tensors.models._quirks import check_quirks, is_rotary, model_positions
from evenbatch.tensors.models._trial import is_close, on_trial, relative_error, rounding, token_outputs

_LENGTHS = [5, 4, 6]
_IRREPLACEABLE = "its attention cannot be replaced by SDPA on each sample"


def prepare_for_flat_rows(wrapped: Any) -> Preparation:
    """For flat calls of the whole model."""
    model = transformer_in(wrapped)

    def probe(tried: Any, undo: ExitStack) -> Capabilities:
        if getattr(getattr(wrapped, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError("virtual tokens would join only the first sample of a row")
        return _probe_flat(tried, tried, undo).capabilities

    preparation, _ = _prepare(model, probe, "Use tensors.pad and the padded layout.")
    preparation.capabilities = replace(preparation.capabilities, takes_flat_rows=True)
    return preparation


def prepare_for_padded_calls(model: Any, share_prefixes: bool) -> None:
    """For padded calls of its backbone."""
    preparation, probed = _prepare(model, _probe_padded, "Leave it padded.")
    preparation.capabilities = replace(
        preparation.capabilities, counts_padding=probed.counts_padding, needs_token_types=probed.needs_token_types
    )
    preparation.unpads, preparation.wants_to_share = True, share_prefixes
    if share_prefixes:
        preparation.tell_how_to_share()


def _prepare(
    model: Any, probe: Callable[[Any, ExitStack], Capabilities], remedy: str
) -> tuple[Preparation, Capabilities]:
    """Also return what the probe found, perhaps of a miniature. A refusal leaves the model as it was."""
    try:
        with ExitStack() as undo:
            if model.config.is_encoder_decoder or not has_replaceable_attention(language_model_of(model)):
                raise ValueError(_IRREPLACEABLE)
            check_quirks(model)
            with on_trial(model) as tried:
                probed = probe(tried, undo)
            preparation = install(model, undo)
            _keep_apart(model, probed.mixers, undo)
            undo.pop_all()
    except Exception as error:  # a model may fail in any way on a row that it was not written for
        reason = str(error).rstrip(".")
        raise PaddingFreeError(f"{type(model).__name__} cannot run padding-free: {reason}. {remedy}", reason) from error
    preparation.capabilities = replace(
        preparation.capabilities,
        attends_causally=probed.attends_causally,
        shares_prefixes=probed.shares_prefixes and not on_flash(model),
        would_share_on_sdpa=probed.shares_prefixes and on_flash(model),
    )
    return preparation, probed


def _samples_for(model: Any) -> list[Tensor]:
    """Three that differ, and a fourth that begins as the first does."""
    table = model.get_input_embeddings().weight
    samples = list(((torch.arange(sum(_LENGTHS), device=table.device) * 37 + 11) % len(table)).split(_LENGTHS))
    return [*samples, torch.cat([samples[0][:3], samples[1][:2]])]


def _probe_flat(model: Any, entry: Any, undo: ExitStack) -> Preparation:
    """Install our attention, and compare flat calls of `entry`, which is the model or its backbone, with plain ones."""
    samples = _samples_for(model)
    with without_gradients():
        alone = [token_outputs(entry(input_ids=ids[None], use_cache=False)) for ids in samples]
        preparation = install(model, undo)
        if not is_close(entry, token_outputs(entry(input_ids=samples[0][None], use_cache=False)), alone[0]):
            raise ValueError(_IRREPLACEABLE)
    compare = partial(_compare_flat, entry, samples[:3], torch.cat(alone[:3], dim=1))
    try:
        causal = compare()
    except Exception:  # perhaps only some of its layers mix the samples
        with finding_mixers(language_model_of(model)) as mixers:
            compare()
        _keep_apart(model, tuple(mixers), undo)
        causal = compare()
    preparation.capabilities = replace(preparation.capabilities, attends_causally=causal)
    shares = causal and _shares_prefixes(entry, samples, torch.cat(alone, dim=1))
    preparation.capabilities = replace(preparation.capabilities, shares_prefixes=shares)
    return preparation


def _keep_apart(model: Any, mixers: tuple[type, ...], undo: ExitStack) -> None:
    preparation = model._evenbatch
    preparation.capabilities = replace(preparation.capabilities, mixers=mixers or preparation.capabilities.mixers)
    install_mixers(language_model_of(model), preparation, undo)


def _probe_padded(model: Any, undo: ExitStack) -> Capabilities:
    backbone, samples = backbone_of(model), _samples_for(model)
    with without_gradients():
        typed = _needs_token_types(backbone, samples)
        expected = _padded_outputs(backbone, samples, typed, flat=False)
    preparation, outputs = _probe_flat(model, backbone, undo), {}
    for counts_padding in (False, True):
        with _unpadding(preparation, counts_padding), without_gradients():
            outputs[counts_padding] = _padded_outputs(backbone, samples, typed, flat=True)
    if_skipped, if_counted = (relative_error(outputs[counts][0], expected[0]) for counts in (False, True))
    # Skipping the padding lets more rows share. Rounding blurs the two, so only a clear gap overrules the design.
    if is_rotary(language_model_of(backbone)):
        counts_padding = if_skipped > 4 * if_counted + rounding(backbone) / 2
    else:
        counts_padding = if_counted <= 2 * if_skipped + 1e-5
    if not all(is_close(backbone, *pair) for pair in zip(outputs[counts_padding], expected, strict=True)):
        raise ValueError("a padded batch's outputs change when it runs flat")
    return replace(preparation.capabilities, counts_padding=counts_padding, needs_token_types=typed)


def _needs_token_types(backbone: Any, samples: list[Tensor]) -> bool:
    if not takes_media(backbone) or "token_type_ids" not in inspect.signature(backbone.forward).parameters:
        return False
    on_the_right = _padded_outputs(backbone, samples[:1], typed=False, flat=False)[1]
    with padded_call.staying_padded():
        return not is_close(backbone, on_the_right, token_outputs(backbone(input_ids=samples[0][None]))[0])


@contextmanager
def _unpadding(preparation: Preparation, counts_padding: bool) -> Iterator[None]:
    before = dict(vars(preparation))
    preparation.unpads = preparation.wants_to_share = True
    preparation.capabilities = replace(preparation.capabilities, counts_padding=counts_padding)
    try:
        yield
    finally:
        vars(preparation).update(before)


def _influences(model: Any, inputs: dict[str, Any], places: Tensor) -> tuple[Tensor, Tensor]:
    """A flat row's outputs, and whether each token bears on those at `places`.

    A leak may be too small to see in the outputs, but without one a gradient across samples is exactly zero.
    """
    embedded: list[Tensor] = []

    def watch(_module: object, _inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(watch):
        outputs = token_outputs(model(**inputs))
        if outputs.shape[:2] != inputs["input_ids"].shape:
            raise ValueError("it gives one output for the row, not one for each token")
        watched = outputs[:, places].float()
    weights = torch.arange(watched.numel(), device=watched.device).sin().view(watched.shape)
    (gradient,) = torch.autograd.grad(watched, embedded[0], weights)
    return outputs.detach(), gradient[0].any(-1).cpu()


def _compare_flat(model: Any, samples: list[Tensor], alone: Tensor) -> bool:
    """Return whether it is causal."""
    batch = concat([{"input_ids": ids} for ids in samples])
    batch = {name: value.to(alone.device) if torch.is_tensor(value) else value for name, value in batch.items()}
    second_but_its_last = torch.arange(_LENGTHS[1] - 1) + _LENGTHS[0]
    outputs, influences = _influences(model, batch, second_but_its_last)
    first, second, third = influences.split(_LENGTHS)
    if first.any() or third.any():
        raise ValueError("it mixes tokens outside attention, so samples would see each other")
    if outputs.shape != alone.shape or not is_close(model, outputs, alone):
        raise ValueError("a sample's output in a flat row is not its output alone")
    return not second[-1]


def _shares_prefixes(model: Any, samples: list[Tensor], alone: Tensor) -> bool:
    ids, depths = torch.cat(samples).cpu()[None], torch.cat([torch.arange(len(sample)) for sample in samples])[None]
    fields = {"input_ids": ids[0].numpy(), "position_ids": model_positions(model, ids, depths)[0].numpy()}
    flat = flatten(fields, list(map(len, samples)), True, alone.device)
    places = list(map(torch.from_numpy, flat.places))
    later = max(places[0], places[-1], key=lambda sample: int(sample[-1]))  # of the two that begin alike
    try:
        outputs, influences = _influences(model, flat.inputs, later)
    except ValueError:  # its mask is a function of its own
        return False
    sees_others = influences.index_fill(0, later, False).any()
    return not sees_others and is_close(model, outputs[:, torch.cat(places)], alone)


def _padded_outputs(model: Any, samples: list[Tensor], typed: bool, flat: bool) -> list[Tensor]:
    """At the real tokens, padded on the left and then on the right. Then the pooled output, if there is one."""
    table = model.get_input_embeddings().weight
    fill = {"input_ids": (getattr(model.config.get_text_config(), "pad_token_id", None) or 0) % len(table)}
    outputs, pooled = [], []
    for side in ("left", "right"):
        batch = pad([{"input_ids": ids} for ids in samples], values=fill, multiple_of=12, side=side)
        batch = {name: tensor.to(table.device) for name, tensor in batch.items()}
        batch |= {"token_type_ids": torch.ones_like(batch["input_ids"])} if typed else {}
        pools_padding = side == "left" and getattr(model, "pooler", None) is not None
        with padded_call.staying_padded(not flat or pools_padding):
            output = model(**batch, return_dict=True)
        outputs.append(token_outputs(output)[batch["attention_mask"].bool()])
        pooled = [output["pooler_output"]] if "pooler_output" in output else []
    return outputs + pooled
