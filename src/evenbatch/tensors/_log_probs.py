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
from evenbatch.tensors._positions import own_positions
from evenbatch.tensors._row import lay_out
from evenbatch.tensors._setup import has_dropout
from evenbatch.tensors._transfers import sent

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
    from evenbatch.tensors._head import score_targets
    from evenbatch.tensors._models import transformer_in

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
    at, targets = sent(np.stack(np.divmod(distinct, vocabulary)), device)
    scores = score_targets(model, inputs, targets, places=at).log_probs
    return list(scores[sent(copies, scores.device)].split(list(map(len, wanted))))


def _checked(samples: Sequence[Mapping[str, Any]], vocabulary: int) -> tuple[list[Ints], list[Ints]]:
    columns, _ = unpadded_columns(samples)
    if set(columns) != {"input_ids", "labels"} or any(rows[0].ndim != 1 for rows in columns.values()):
        raise ValueError(f"The samples have {list(columns)}. Give each a sequence of input_ids and of labels, only.")
    ids, labels = ([row.cpu().numpy() for row in columns[name]] for name in ("input_ids", "labels"))
    for number, held in enumerate(labels):
        if held.dtype != np.int64 or ((held != IGNORED) & ((held < 0) | (held >= vocabulary))).any():
            raise ValueError(f"samples[{number}] has a label that is no token. Use 0 to {vocabulary - 1:,}, or -100.")
    if not any(map(len, ids)):
        raise ValueError("The samples have no tokens. Pass at least one that has.")
    return ids, labels


def _runs_flat(model: nn.Module, inner: nn.Module) -> bool:
    from evenbatch.tensors._forward import is_installed
    from evenbatch.tensors._probe import prepare

    if inner not in _refused and not is_installed(inner):
        try:
            prepare(model, unpadding=False)
        except ValueError as refusal:
            _refused.add(inner)
            _log.warning("Samples will be padded, as %s cannot run flat: %s", type(inner).__name__, refusal.__cause__)
    return inner not in _refused


def _flat(model: Any, ids: list[Ints], device: torch.device) -> tuple[dict[str, Any], list[Ints]]:
    setup = model._evenbatch
    setup.tell_how_to_share()
    share = setup.can_share and max(map(len, ids)) <= setup.plain_length and not has_dropout(model)
    row, places, sources = lay_out([held[:, None] for held in ids], share, device)
    tokens = torch.from_numpy(np.concatenate(ids))[None]
    positions = own_positions(model, tokens, torch.cat([torch.arange(len(held)) for held in ids])[None])
    tokens, positions = (sent(held[:, torch.from_numpy(sources)], device) for held in (tokens, positions))
    return {"input_ids": tokens, "position_ids": positions, "flat_row": row}, places


def _padded(model: Any, ids: list[Ints], device: torch.device) -> tuple[dict[str, Any], list[Ints]]:
    batch = {name: sent(held, device) for name, held in pad([{"input_ids": held} for held in ids]).items()}
    width = batch["input_ids"].shape[1]
    return batch, [number * width + np.arange(len(held)) for number, held in enumerate(ids)]
