"""The log-probabilities of samples' labels, with no padding, each prefix once, and no whole logits."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from evenbatch._support.extras import require
from evenbatch._support.types import Ints
from evenbatch.tensors._collate import IGNORED, pad, unpadded_columns
from evenbatch.tensors._row import flatten
from evenbatch.tensors._transfers import to_device

_log = logging.getLogger("evenbatch")
_refused: WeakSet[nn.Module] = WeakSet()


def log_probs(model: nn.Module, samples: Sequence[Mapping[str, Any]]) -> list[Tensor]:
    """For each sample, a tensor with the log-probability of every label that is not −100. They have gradients.

    The first call makes the model `padding_free`. One that cannot run flat is scored padded, with a warning.

    Args:
        model: A transformers causal model, or a wrapper of one: PEFT, DDP or FSDP2.
        samples: Dicts of `input_ids` and `labels`, of one length and with no padding. As in transformers, a label is
            predicted from the tokens before it, so a sample's first label has no score.
    """
    require("train", "transformers")
    from evenbatch.tensors.head._internal import score_targets
    from evenbatch.tensors.models._internal import transformer_in

    inner = transformer_in(model)
    if inner.config.is_encoder_decoder or not (inner.can_generate() or inner.get_output_embeddings() is not None):
        raise TypeError(
            f"model is a {type(inner).__name__}. Pass a causal language model, as from AutoModelForCausalLM."
        )
    vocabulary = inner.config.get_text_config().vocab_size
    ids, labels = _checked(samples, vocabulary)
    device = inner.get_input_embeddings().weight.device
    device = torch.device("cpu") if device.type == "meta" else device  # its weights are offloaded
    inputs, places = (_flat if _runs_flat(model, inner) else _padded)(inner, ids, device)
    # A place and its target as one number, so that what several samples share is scored once.
    wanted = [(at[:-1] * vocabulary + row[1:])[row[1:] != IGNORED] for at, row in zip(places, labels, strict=True)]
    distinct, copies = np.unique(np.concatenate(wanted), return_inverse=True)
    at, targets = to_device(np.stack(np.divmod(distinct, vocabulary)), device)
    scores = score_targets(model, inputs, targets, places=at).log_probs
    return list(scores[to_device(copies, scores.device)].split(list(map(len, wanted))))


def _checked(samples: Sequence[Mapping[str, Any]], vocabulary: int) -> tuple[list[Ints], list[Ints]]:
    columns, _ = unpadded_columns(samples)
    if set(columns) != {"input_ids", "labels"} or any(rows[0].ndim != 1 for rows in columns.values()):
        raise ValueError(f"The samples have {list(columns)}. Give each a sequence of input_ids and of labels, only.")
    ids, labels = ([row.cpu().numpy() for row in columns[name]] for name in ("input_ids", "labels"))
    for number, row in enumerate(labels):
        if row.dtype != np.int64 or ((row != IGNORED) & ((row < 0) | (row >= vocabulary))).any():
            raise ValueError(f"samples[{number}] has a label that is no token. Use 0 to {vocabulary - 1:,}, or -100.")
    if not any(map(len, ids)):
        raise ValueError("The samples have no tokens. Pass at least one that has.")
    return ids, labels


def _runs_flat(model: nn.Module, inner: nn.Module) -> bool:
    from evenbatch.tensors.models._internal import PaddingFreeError, prepare_for_flat_rows, takes_flat_rows

    if inner not in _refused and not takes_flat_rows(inner):
        try:
            prepare_for_flat_rows(model)
        except PaddingFreeError as refusal:
            _refused.add(inner)
            _log.warning("Samples will be padded, as %s cannot run flat: %s", type(inner).__name__, refusal.reason)
    return inner not in _refused


def _flat(model: Any, ids: list[Ints], device: torch.device) -> tuple[dict[str, Any], list[Ints]]:
    from evenbatch.tensors.models._internal import has_dropout, model_positions

    model._evenbatch.tell_how_to_share()
    lengths, capabilities = list(map(len, ids)), model._evenbatch.capabilities
    share = capabilities.shares_prefixes and max(lengths) <= capabilities.plain_length and not has_dropout(model)
    share = share and not model._evenbatch.splits_samples
    tokens, depths = np.concatenate(ids), np.concatenate(list(map(np.arange, lengths)))
    positions = model_positions(model, torch.from_numpy(tokens)[None], torch.from_numpy(depths)[None])
    flat = flatten({"input_ids": tokens, "position_ids": positions[0].numpy()}, lengths, share, device)
    return flat.inputs, flat.places


def _padded(model: Any, ids: list[Ints], device: torch.device) -> tuple[dict[str, Any], list[Ints]]:
    batch = {name: to_device(tensor, device) for name, tensor in pad([{"input_ids": row} for row in ids]).items()}
    width = batch["input_ids"].shape[1]
    return batch, [number * width + np.arange(len(row)) for number, row in enumerate(ids)]
