"""Prepare a model for flat rows, after proving on a few tokens that each sample's output stays what it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from evenbatch._support.modes import without_gradients
from evenbatch.tensors._collate import concat, pad
from evenbatch.tensors._forward import install
from evenbatch.tensors._models import backbone_of, on_flash, transformer_in
from evenbatch.tensors._positions import is_rotary, own_positions
from evenbatch.tensors._row import call, lay_out
from evenbatch.tensors._setup import Setup
from evenbatch.tensors._trial import on_trial

_LENGTHS = (5, 4, 6)


def prepare(wrapped: Any, *, unpadding: bool) -> Setup:
    """For flat calls of the whole model, or for padded calls of its backbone. A refusal leaves it as it was."""
    model = transformer_in(wrapped)
    try:
        with ExitStack() as undo:
            _check(wrapped, model, unpadding)
            with on_trial(model) as tried:
                found = _proved(tried, undo, unpadding)
            setup = install(model, undo)
            undo.pop_all()
    except Exception as error:  # a model may fail in any way on a row that it was not written for
        remedy = "Leave it padded." if unpadding else "Use tensors.pad and the padded layout."
        raise ValueError(
            f"{type(model).__name__} cannot run padding-free: {str(error).rstrip('.')}. {remedy}"
        ) from error
    setup.causal, setup.can_share = found.causal, found.can_share and not on_flash(model)
    setup.shares_only_on_sdpa = found.can_share and on_flash(model)
    if unpadding:
        setup.counts_padding = found.counts_padding
    else:
        setup.per_token = True
    return setup


def _check(wrapped: Any, model: Any, unpadding: bool) -> None:
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder or not model._can_set_attn_implementation():
        raise ValueError("its attention cannot be replaced by SDPA on each sample")
    if not unpadding and getattr(getattr(wrapped, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError("virtual tokens would join only the first sample of a row")
    if on_flash(model) and getattr(config, "attn_temperature_tuning", False):
        raise ValueError("its attention's temperature follows the place in the row")


def _proved(model: Any, undo: ExitStack, unpadding: bool) -> Setup:
    entry, table = backbone_of(model) if unpadding else model, model.get_input_embeddings().weight
    samples = list(((torch.arange(sum(_LENGTHS), device=table.device) * 37 + 11) % len(table)).split(list(_LENGTHS)))
    samples.append(torch.cat([samples[0][:3], samples[1][:2]]))
    with without_gradients():
        alone = [_tokens(entry(input_ids=ids[None])) for ids in samples]
        padded = _padded_outputs(entry, samples) if unpadding else []
        setup = install(model, undo)
        if not _is_close(entry, _tokens(entry(input_ids=samples[0][None])), alone[0]):
            raise ValueError("its attention cannot be replaced by SDPA on each sample")
    found = Setup(needs_ones=setup.needs_ones, causal=_compare_flat(entry, samples[:3], torch.cat(alone[:3], dim=1)))
    found.can_share = found.causal and _shares(entry, samples, torch.cat(alone, dim=1))
    if unpadding:
        trials = {}
        for counts in (False, True):
            with (
                _as(setup, replace(found, unpads=True, wants_to_share=True, counts_padding=counts)),
                without_gradients(),
            ):
                trials[counts] = _padded_outputs(entry, samples, flat=True)
        skipping, counting = (_error(trials[counts][0], padded[0]) for counts in (False, True))
        # Skipping the padding lets more rows share. Rounding blurs the two, so only a clear gap overrules the design.
        if is_rotary(entry):
            found.counts_padding = skipping > 4 * counting + _rounding(entry) / 2
        else:
            found.counts_padding = counting <= 2 * skipping + 1e-5
        if not all(_is_close(entry, *pair) for pair in zip(trials[found.counts_padding], padded, strict=True)):
            raise ValueError("a padded batch's outputs change when it runs flat")
    return found


def _tokens(output: Any) -> Tensor:
    """The first output that is not a loss."""
    return next(held for held in output[:] if isinstance(held, Tensor) and held.ndim)


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).float().norm() / expected.float().norm().clamp(min=1e-30))


def _rounding(model: Any) -> float:
    """The relative error that its precision may cause. Accelerate puts autocast inside a model's `forward`."""
    cast = torch.is_autocast_enabled(model.device.type) or hasattr(model, "_original_forward")
    if cast or model.dtype not in (torch.float32, torch.float64):
        return 0.1
    return 2e-3 if model.device.type == "cpu" else 2e-2  # a GPU may multiply in TF32


def _is_close(model: Any, found: Tensor, expected: Tensor) -> bool:
    return _error(found, expected) <= _rounding(model)


def _reach(model: Any, inputs: dict[str, Any], places: Tensor) -> tuple[Tensor, Tensor]:
    """A flat row's outputs, and whether each token bears on those at `places`.

    A leak may be too small to see in the outputs, but without one a gradient across samples is exactly zero.
    """
    embedded: list[Tensor] = []

    def watch(_module: object, _inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(watch):
        flat = _tokens(model(**inputs))
        if flat.shape[:2] != inputs["input_ids"].shape:
            raise ValueError("it gives one output for the row, not one for each token")
        watched = flat[:, places].float()
    weights = torch.arange(watched.numel(), device=watched.device).sin().view(watched.shape)
    return flat.detach(), torch.autograd.grad(watched, embedded[0], weights)[0][0].any(-1).cpu()


def _compare_flat(model: Any, samples: list[Tensor], alone: Tensor) -> bool:
    """Return whether it is causal."""
    row = concat([{"input_ids": ids} for ids in samples])
    row = {name: held.to(alone.device) if torch.is_tensor(held) else held for name, held in row.items()}
    flat, reach = _reach(model, row, torch.arange(_LENGTHS[1] - 1) + _LENGTHS[0])
    first, own, last = reach.split(list(_LENGTHS))
    if first.any() or last.any():
        raise ValueError("it mixes tokens outside attention, so samples would see each other")
    if flat.shape != alone.shape or not _is_close(model, flat, alone):
        raise ValueError("a sample's output in a flat row is not its output alone")
    return not own[-1]


def _shares(model: Any, samples: list[Tensor], alone: Tensor) -> bool:
    row, found, sources = lay_out([ids.cpu().numpy()[:, None] for ids in samples], True, alone.device)
    ids, places = torch.cat(samples)[torch.from_numpy(sources)][None], list(map(torch.from_numpy, found))
    positions = own_positions(model, ids, row.depths(len(sources))[None].to(ids.device))
    later = max(places[0], places[-1], key=lambda held: int(held[-1]))  # of the two that begin alike
    try:
        flat, reach = _reach(model, {"input_ids": ids, "position_ids": positions, "flat_row": row}, later)
    except ValueError:  # its mask is a function of its own
        return False
    return not reach.index_fill(0, later, False).any() and _is_close(model, flat[:, torch.cat(places)], alone)


def _padded_outputs(model: Any, samples: list[Tensor], flat: bool = False) -> list[Tensor]:
    """At the real tokens, padded on the left and then on the right. Then the pooled output, if there is one."""
    outputs, fill = [], getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    table, pooled = model.get_input_embeddings().weight, []
    for side in ("left", "right"):
        batch = pad(
            [{"input_ids": ids} for ids in samples], values={"input_ids": fill % len(table)}, multiple_of=12, side=side
        )
        batch = {name: held.to(table.device) for name, held in batch.items()}
        call.stays_padded = not flat or (side == "left" and getattr(model, "pooler", None) is not None)
        try:
            output = model(**batch, return_dict=True)
        finally:
            call.stays_padded = False
        outputs.append(_tokens(output)[batch["attention_mask"].bool()])
        pooled = [output["pooler_output"]] if "pooler_output" in output else []
    return outputs + pooled


@contextmanager
def _as(setup: Setup, other: Setup) -> Iterator[None]:
    before = dict(vars(setup))
    vars(setup).update(vars(other))
    try:
        yield
    finally:
        vars(setup).update(before)
