"""Turn a backbone's padded call into a flat one, and its outputs back. A call that this would change stays padded."""

import logging
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evenbatch.tensors._collate import IGNORED
from evenbatch.tensors._models import on_flash
from evenbatch.tensors._positions import padding_position
from evenbatch.tensors._row import call, lay_out
from evenbatch.tensors._setup import has_dropout
from evenbatch.tensors._transfers import fetched, sent

_log = logging.getLogger("evenbatch")
_PER_TOKEN = ("input_ids", "token_type_ids", "position_ids")
_READ = (*_PER_TOKEN, "attention_mask", "labels", "shift_labels")
_WORTHWHILE = 0.98  # of the tokens, at most, for sharing to pay where there is no padding


@dataclass(frozen=True)
class Flattened:
    inputs: dict[str, Any]
    places: Tensor  # in the flat row, of each cell of the padded batch
    padding: Tensor
    as_tuple: bool

    def restore(self, model: Any, output: Any) -> Any:
        """The padding's outputs are zero."""
        for name, held in list(output.items()):
            if name == "pooler_output":
                first = output.last_hidden_state
                if hasattr(model, "pooler_activation"):  # ALBERT's pooler is only the linear layer
                    output[name] = model.pooler_activation(model.pooler(first[:, 0]))
                else:
                    output[name] = model.pooler(first)
            elif isinstance(held, tuple):
                output[name] = tuple(None if part is None else self._padded(name, part) for part in held)
            else:
                output[name] = self._padded(name, held)
        return output.to_tuple() if self.as_tuple else output

    def _padded(self, name: str, flat: Any) -> Tensor:
        tokens = self.inputs["position_ids"].shape[1]
        if not isinstance(flat, Tensor) or flat.shape[:-1] not in ((1, tokens), (tokens,)):
            raise ValueError(f"unpad cannot put the model's {name} back in the padded shape. Do not ask for them.")
        cells = flat.flatten(0, -2).index_select(0, self.places.to(flat.device))
        cells = cells.masked_fill(self.padding.to(flat.device).view(-1, 1), 0)
        return cells.view(*self.padding.shape, -1) if flat.ndim == 3 else cells


def is_cached(given: dict[str, Any]) -> bool:
    return bool(given.get("use_cache")) or given.get("cache") is not None or given.get("past_key_values") is not None


def flatten(model: Any, names: tuple[str, ...], given: dict[str, Any]) -> Flattened | None:
    """`names` are the parameters of the model's `forward`."""
    return None if is_cached(given) else _flatten(model, names, given)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _flatten(model: Any, names: tuple[str, ...], given: dict[str, Any]) -> Flattened | None:
    setup, mask, embedded = model._evenbatch, given.get("attention_mask"), given.get("inputs_embeds")
    lead: Any = given.get("input_ids") if embedded is None else embedded[..., 0]
    if lead is None or lead.ndim != 2 or (mask is None and "position_ids" in _present(given)):
        return None
    fields = {name: given[name] for name in _PER_TOKEN if name in _present(given)}
    fields["attention_mask"] = torch.ones_like(lead, dtype=torch.int64, device="cpu") if mask is None else mask
    if reason := _obstacle(model, names, given, fields, lead.shape):
        return _stays_padded(reason)
    table = torch.stack([held.expand(lead.shape) for held in on_host(fields).values()], -1).numpy()
    columns = dict(zip(fields, np.moveaxis(table, -1, 0), strict=True))
    real = columns.pop("attention_mask") != 0
    if table[..., -1].max() > 1 or (np.diff(real.astype(np.int8), prepend=0) > 0).sum(1).max() > 1:
        return _stays_padded("its attention_mask hides or numbers tokens inside a row")
    if "position_ids" not in columns:
        columns["position_ids"] = _positions(model, columns.get("input_ids"), real)
    if max(real.shape[1], columns["position_ids"].max() + 1) > setup.plain_length:
        return _stays_padded(f"past {setup.plain_length:,} tokens, the model's output depends on the padding")
    if getattr(model, "pooler", None) is not None and not real[:, 0].all():
        return _stays_padded("the model pools its first column, which has padding")

    tokens = np.stack(list(columns.values()), axis=-1)[real]
    samples = np.split(tokens, real.sum(1).cumsum()[:-1])
    share = setup.wants_to_share and setup.can_share and embedded is None and given.get("is_causal") is not False
    row, places, sources = lay_out(samples, share := share and not on_flash(model), lead.device)
    if share and len(sources) < len(tokens) and has_dropout(model):
        row, places, sources = lay_out(samples, False, lead.device)
    if not len(sources) or (real.all() and len(sources) > _WORTHWHILE * real.size):
        return None

    cells = np.zeros(real.shape, np.int64)
    cells[real] = np.concatenate(places)
    flat = sent(tokens[sources].T.copy(), lead.device)
    inputs = given | dict(zip(columns, flat[:, None], strict=True))
    inputs |= {"attention_mask": None, "flat_row": row, "return_dict": True}
    if embedded is not None:
        inputs["inputs_embeds"] = embedded.flatten(0, 1)[sent(np.flatnonzero(real), lead.device)][None]
    as_tuple = not (model.config.return_dict if given.get("return_dict") is None else given["return_dict"])
    index, padding = (sent(held, lead.device) for held in (cells.ravel(), ~real))
    return Flattened(inputs, index, padding, as_tuple)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def on_host(given: dict[str, Any]) -> dict[str, Tensor]:
    """The call's tokens, masks and labels. A head and its backbone both read them, and they are fetched once."""
    wanted = {name: held for name, held in given.items() if name in _READ and isinstance(held, Tensor)}
    copies = {id(held): copy for held, copy in call.on_host}
    new = fetched({name: held for name, held in wanted.items() if id(held) not in copies})
    call.on_host += [(wanted[name], copy) for name, copy in new.items()]
    return {name: new[name] if name in new else copies[id(held)] for name, held in wanted.items()}


def _present(given: dict[str, Any]) -> list[str]:
    return [name for name, held in given.items() if held is not None]


def _obstacle(
    model: Any, names: tuple[str, ...], given: dict[str, Any], fields: dict[str, Any], shape: torch.Size
) -> str | None:
    for name in _present(given):
        if name in fields:
            if not isinstance(given[name], Tensor) or given[name].shape not in (shape, (1, shape[1])):
                return f"its {name} is not in the shape of its input_ids"
        elif name in names and name != "inputs_embeds" and not isinstance(given[name], bool | int | str):
            return f"it has {name}"
    if given.get("output_attentions", model.config.output_attentions):
        return "it asks for the attention weights"
    if model.training and getattr(model.get_input_embeddings(), "neftune_noise_alpha", None):
        return "NEFTune scales its noise by the padded length"
    return None


def _positions(model: Any, ids: Any, real: Any) -> Any:
    """Those that the model gives a padded call, or for a rotary model any with the same distances."""
    columns = np.broadcast_to(np.arange(real.shape[1]), real.shape)
    if (padding := padding_position(model)) is not None:
        return columns + padding + 1 if ids is None else (ids != padding).cumsum(1) * (ids != padding) + padding
    return columns if model._evenbatch.counts_padding else real.cumsum(1) - 1


def with_classifier_padding(model: Any, given: Any) -> Any:
    """The call's inputs, with the config's padding token after each row's end if the model classifies sequences.

    A decoder's classifier pools the last token that is not that one, whatever the mask says.
    """
    if not _pools(model):
        return given
    ids, mask = given.get("input_ids"), given.get("attention_mask")
    padding_id = getattr(model.config.get_text_config(), "pad_token_id", None)
    if padding_id is None or padding_id < 0:
        return given
    if not isinstance(ids, Tensor) or not isinstance(mask, Tensor) or ids.shape != mask.shape:
        return given
    after_end = mask.flip(-1).cumsum(-1).flip(-1) == 0
    return {**given, "input_ids": ids.masked_fill(after_end.to(ids.device), padding_id)}


def _pools(model: Any) -> bool:
    heads = ("ForSequenceClassification", "ForMultipleChoice")
    return hasattr(model, "base_model_prefix") and any(
        head in kind.__name__ for kind in type(model).__mro__ for head in heads
    )


def head_reads_padding(model: Any, given: dict[str, Any]) -> bool:
    """Whether the loss or the pooling of a model with a head uses an output at the padding, which would be zero."""
    mask = given.get("attention_mask")
    return isinstance(mask, Tensor) and mask.ndim == 2 and not is_cached(given) and _reads(model, given)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _reads(model: Any, given: dict[str, Any]) -> bool:
    given = given | on_host(given)
    padding = given["attention_mask"] == 0
    kinds, reason = " ".join(kind.__name__ for kind in type(model).__mro__), None
    labels = given.get("labels") if given.get("shift_labels") is None else given["shift_labels"]
    if given.get("start_positions") is not None:
        reason = "the loss of a span head counts the padding"
    elif _pools(model):
        ids, pad = given.get("input_ids"), model.config.get_text_config().pad_token_id
        if not model._evenbatch.causal:
            pooled = padding[:, 0]
        else:  # the last token that is not the config's padding
            pooled = padding[:, -1] if ids is None or pad is None else padding[:, -1] & (ids[:, -1] != pad)
        reason = "the classifier pools a padding token" if pooled.any() else None
    elif isinstance(labels, Tensor) and labels.shape == padding.shape:
        shifts = given.get("shift_labels") is None and model._evenbatch.causal and "TokenClassification" not in kinds
        targets = labels != IGNORED
        if (targets[:, 1:] & padding[:, :-1] if shifts else targets & padding).any():
            reason = "a label is predicted from padding. Set the padding's labels, and each row's first, to -100"
    if reason:
        _stays_padded(reason)
    return reason is not None


@cache
def _stays_padded(reason: str) -> Any:
    _log.warning("unpad left a call padded, because %s.", reason)
