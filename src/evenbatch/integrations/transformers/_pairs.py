"""TRL's trainers: which can follow a plan, and what those that train on pairs of answers need for it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers.utils.logging import tqdm

from evenbatch._support.types import Ints
from evenbatch._support.wrappers import unwrapped
from evenbatch.integrations.transformers._private import PAIR_TRAINERS, SFT_TRAINER
from evenbatch.tensors import unpad
from evenbatch.tensors._internal import PaddingFreeError, capabilities_of, common_prefix, unpads, will_share_prefixes

_BATCH_WIDE_LOSSES = ("aot", "aot_unpaired", "sft")  # DPO's losses that are not a mean over pairs
_UNPAD = "Leave its batches as they are, and call evenbatch.tensors.unpad(trainer.model) instead."
_PAIRS_A_CALL = 64  # of the collator


def _library_class(trainer: Any) -> str | None:
    """The class from TRL or sentence-transformers that the trainer is, or is derived from."""
    names = (f"{kind.__module__}.{kind.__name__}" for kind in type(trainer).__mro__)
    return next((name for name in names if name.startswith(("trl.", "sentence_transformers."))), None)


def on_pairs(trainer: Any) -> bool:
    return _library_class(trainer) in PAIR_TRAINERS


def truncates_to(trainer: Any) -> int | None:
    """The `max_length` to which `SFTTrainer` has cut its samples, in its constructor."""
    return trainer.args.max_length if _library_class(trainer) == SFT_TRAINER else None


def check_order_is_free(trainer: Any) -> None:
    """KTO pairs a sample with its neighbour, GRPO and RLOO group a prompt's answers, and others may do the like."""
    if _library_class(trainer) not in (None, SFT_TRAINER, *PAIR_TRAINERS):
        raise ValueError(
            f"{type(trainer).__name__}'s loss may depend on which samples share a batch, and a plan would change "
            f"that. {_UNPAD}"
        )
    if on_pairs(trainer) and (
        losses := [name for name in getattr(trainer, "loss_types", ()) if name in _BATCH_WIDE_LOSSES]
    ):
        raise ValueError(
            f"loss_type {losses[0]!r} depends on which pairs share a batch, which a plan changes. {_UNPAD}"
        )


def unpad_models(trainer: Any) -> bool:
    """The policy and the reference. Return whether a pair's prompt will be computed once."""
    if trainer.args.neftune_noise_alpha:
        raise ValueError('NEFTune scales its noise by the padded length. Pass layout="padded".')
    models = [unwrapped(model) for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None]
    for model in models:
        if not unpads(model):
            try:
                unpad(model)
            except PaddingFreeError as refusal:
                raise ValueError(
                    f'{type(model).__name__} cannot run padding-free: {refusal.reason}. Pass layout="padded".'
                ) from refusal
    policy, *references = models
    return will_share_prefixes(policy, True) and all(will_share_prefixes(model, False) for model in references)


def check_can_unpad(trainer: Any, length: int) -> None:
    """A row of that length, after `unpad_models`."""
    if length > (limit := capabilities_of(unwrapped(trainer.model)).plain_length):
        raise ValueError(
            f"Past {limit:,} tokens, this model's output depends on the padding. Lower max_length to that, or "
            'pass layout="padded".'
        )


def pair_sizes(trainer: Any, loader: Any, packed: bool, show_progress: bool = False) -> Ints:
    """The tokens that each pair occupies, as the collator cuts it: two padded rows, or its part of a flat one."""
    shares, sizes = packed and unpad_models(trainer), []
    starts = range(0, len(loader.dataset), _PAIRS_A_CALL)
    for start in tqdm(starts, desc="Measuring pairs", disable=not show_progress, delay=1):
        pairs = [loader.dataset[index] for index in range(start, min(start + _PAIRS_A_CALL, len(loader.dataset)))]
        batch = loader.collate_fn(pairs)
        if any(name.startswith("pixel_values") for name in batch):
            raise ValueError("These pairs have images. Put those in a column named images, or pass sizes=.")
        if packed:
            check_can_unpad(trainer, batch["input_ids"].shape[1])
        rows = [
            ids[mask != 0]
            for ids, mask in zip(batch["input_ids"].numpy(), batch["attention_mask"].numpy(), strict=True)
        ]
        for chosen, rejected in zip(rows[: len(pairs)], rows[len(pairs) :], strict=True):
            flat = len(chosen) + len(rejected) - (common_prefix(chosen, rejected) if shares else 0)
            sizes.append(flat if packed else 2 * max(len(chosen), len(rejected)))
    return np.array(sizes, np.int64)


def uneven_gather(gather: Callable[[Any], Any], real: bool) -> Callable[[Any], Any]:
    """For the values that TRL logs, one for each pair, of which ranks have unequal counts. A filler's are left out."""

    def gathered(value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.ndim:
            return gather(value)
        parts = gather_object([(real, value.detach().cpu())])
        kept = [part for counts, part in parts if counts] or [part for _, part in parts]
        return torch.cat(kept).to(value.device)

    return gathered
