"""Turn a backbone's padded call into a flat one, and its outputs back. A call that this would change stays padded."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evenbatch.tensors._row import flatten
from evenbatch.tensors._transfers import to_device, to_host
from evenbatch.tensors.models._capabilities import capabilities_of, will_share_prefixes
from evenbatch.tensors.models._find import on_flash
from evenbatch.tensors.models._media import is_per_token, media_in
from evenbatch.tensors.models._quirks import padding_position, pool

_log = logging.getLogger("evenbatch")
_PER_TOKEN = ("input_ids", "token_type_ids", "position_ids")
_READ_ON_HOST = (*_PER_TOKEN, "attention_mask", "labels", "shift_labels")
_OUTPUTS_PER_TOKEN = ("last_hidden_state", "hidden_states", "router_logits", "logits")
_WORTHWHILE = 0.98  # of the tokens, at most, for sharing to pay where there is no padding


class _PaddedCall(threading.local):
    """What a head leaves for its backbone, to which it may pass no keywords."""

    def __init__(self) -> None:
        self.stays_padded = False
        self.copies: list[tuple[Tensor, Tensor]] = []  # the call's tensors, each with its copy on the host

    @contextmanager
    def staying_padded(self, stays: bool = True) -> Iterator[None]:
        self.stays_padded = stays
        try:
            yield
        finally:
            self.stays_padded = False

    @contextmanager
    def keeping_copies(self) -> Iterator[None]:
        outer, self.copies = self.copies, list(self.copies)
        try:
            yield
        finally:
            self.copies = outer


padded_call = _PaddedCall()


@dataclass(frozen=True)
class FlatCall:
    inputs: dict[str, Any]
    places: Tensor  # in the flat row, of each cell of the padded batch
    is_padding: Tensor
    as_tuple: bool
    padded_inputs: dict[str, Any] | None  # of a model that takes media

    def restore(self, model: Any, output: Any) -> Any:
        """The padding's outputs are zero."""
        for name, value in list(output.items()):
            if self.padded_inputs is not None and name not in _OUTPUTS_PER_TOKEN:  # a tower's, or an input again
                output[name] = self.padded_inputs.get(name, value)
            elif name == "pooler_output":
                output[name] = pool(model, output.last_hidden_state)
            elif isinstance(value, tuple):
                output[name] = tuple(None if part is None else self._padded(name, part) for part in value)
            else:
                output[name] = self._padded(name, value)
        return output.to_tuple() if self.as_tuple else output

    def _padded(self, name: str, flat: Any) -> Tensor:
        tokens = self.inputs["flat_row"].tokens
        if not isinstance(flat, Tensor) or flat.shape[:-1] not in ((1, tokens), (tokens,)):
            raise ValueError(f"unpad cannot put the model's {name} back in the padded shape. Do not ask for them.")
        cells = flat.flatten(0, -2).index_select(0, self.places.to(flat.device))
        cells = cells.masked_fill(self.is_padding.to(flat.device).view(-1, 1), 0)
        return cells.view(*self.is_padding.shape, -1) if flat.ndim == 3 else cells


def uses_cache(inputs: dict[str, Any]) -> bool:
    return bool(inputs.get("use_cache")) or inputs.get("cache") is not None or inputs.get("past_key_values") is not None


def flatten_call(model: Any, names: tuple[str, ...], inputs: dict[str, Any], takes_media: bool) -> FlatCall | None:
    """`names` are the parameters of the model's `forward`."""
    return None if uses_cache(inputs) else _flatten_call(model, names, inputs, takes_media)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _flatten_call(model: Any, names: tuple[str, ...], inputs: dict[str, Any], takes_media: bool) -> FlatCall | None:
    mask, embedded = inputs.get("attention_mask"), inputs.get("inputs_embeds")
    cells: Any = inputs.get("input_ids") if embedded is None else embedded[..., 0]
    if cells is None or cells.ndim != 2 or (mask is None and inputs.get("position_ids") is not None):
        return None
    fields = {name: inputs[name] for name in _PER_TOKEN if inputs.get(name) is not None}
    fields["attention_mask"] = torch.ones_like(cells, dtype=torch.int64, device="cpu") if mask is None else mask
    media = media_in(inputs) if takes_media else frozenset()
    flattened_later = {name for name in (*media, "labels") if takes_media and name not in fields}
    if reason := _obstacle_in_arguments(model, set(names) - flattened_later, inputs, fields, cells.shape):
        return say_it_stays_padded(reason)

    columns = {name: tensor.expand(cells.shape).numpy() for name, tensor in on_host(fields).items()}
    mask = columns.pop("attention_mask")
    is_real = mask != 0
    if "position_ids" not in columns:
        columns["position_ids"] = _positions(model, columns.get("input_ids"), is_real)
    if reason := _obstacle_in_values(model, mask, columns["position_ids"]):
        return say_it_stays_padded(reason)
    if media and capabilities_of(model).counts_padding and not is_real[:, 0].all():
        return say_it_stays_padded("the model's positions count the padding on the left")

    is_plain = embedded is None and not media and inputs.get("is_causal") is not False and not on_flash(model)
    tokens = {name: column[is_real] for name, column in columns.items()}
    flat = flatten(tokens, is_real.sum(1), is_plain and will_share_prefixes(model), cells.device)
    saves_little = is_real.all() and flat.tokens > _WORTHWHILE * is_real.size
    if not flat.tokens or (saves_little and not media):  # all ranks must try their media in the same call
        return None

    flat_inputs = inputs | flat.inputs | {"attention_mask": None, "return_dict": True}
    if takes_media and not media:  # its backbone makes no use of them, and shared tokens would have several
        flat_inputs.pop("labels", None)
    for name in {"inputs_embeds", *flattened_later} & flat_inputs.keys():
        if is_per_token(name, values := inputs[name], cells.shape):
            flat_inputs[name] = values.flatten(0, 1)[to_device(np.flatnonzero(is_real), values.device)][None]
    places = np.zeros(is_real.shape, np.int64)
    places[is_real] = np.concatenate(flat.places)
    as_tuple = not (model.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"])
    layout = to_device(places.ravel(), cells.device), to_device(~is_real, cells.device)
    return FlatCall(flat_inputs, *layout, as_tuple, inputs if takes_media else None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def on_host(inputs: dict[str, Any]) -> dict[str, Tensor]:
    """The call's tokens, masks and labels. A head and its backbone both read them, and they are fetched once."""
    wanted = {name: value for name, value in inputs.items() if name in _READ_ON_HOST and isinstance(value, Tensor)}
    known = {id(tensor): copy for tensor, copy in padded_call.copies}
    new = to_host({name: tensor for name, tensor in wanted.items() if id(tensor) not in known})
    padded_call.copies += [(wanted[name], copy) for name, copy in new.items()]
    return {name: new[name] if name in new else known[id(tensor)] for name, tensor in wanted.items()}


def _obstacle_in_arguments(
    model: Any, names: set[str], inputs: dict[str, Any], fields: dict[str, Any], shape: torch.Size
) -> str | None:
    for name, value in inputs.items():
        if value is None:
            continue
        if name in fields:
            if not isinstance(value, Tensor) or value.shape not in (shape, (1, shape[1])):
                return f"its {name} is not in the shape of its input_ids"
        elif name in names and name != "inputs_embeds" and not isinstance(value, bool | int | str):
            return f"it has {name}"
    if capabilities_of(model).needs_token_types and "token_type_ids" not in fields:
        return "without token_type_ids, the model's output depends on the padding"
    if inputs.get("output_attentions", model.config.output_attentions):
        return "it asks for the attention weights"
    if model.training and getattr(model.get_input_embeddings(), "neftune_noise_alpha", None):
        return "NEFTune scales its noise by the padded length"
    return None


def _obstacle_in_values(model: Any, mask: Any, positions: Any) -> str | None:
    stretches = (np.diff((mask != 0).astype(np.int8), prepend=0) > 0).sum(1)
    if mask.max() > 1 or stretches.max() > 1:
        return "its attention_mask hides or numbers tokens inside a row"
    if max(mask.shape[1], positions.max() + 1) > (limit := capabilities_of(model).plain_length):
        return f"past {limit:,} tokens, the model's output depends on the padding"
    if getattr(model, "pooler", None) is not None and not mask[:, 0].all():
        return "the model pools its first column, which has padding"
    return None


def _positions(model: Any, ids: Any, is_real: Any) -> Any:
    """Those that the model gives a padded call, or for a rotary model any with the same distances."""
    columns = np.broadcast_to(np.arange(is_real.shape[1]), is_real.shape)
    if (padding := padding_position(model)) is not None:
        return columns + padding + 1 if ids is None else (ids != padding).cumsum(1) * (ids != padding) + padding
    return columns if capabilities_of(model).counts_padding else is_real.cumsum(1) - 1


@cache
def say_it_stays_padded(reason: str) -> Any:
    _log.warning("unpad left a call padded, because %s.", reason)
