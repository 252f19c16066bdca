"""Whether a head would read its backbone's outputs at the padding, which `unpad` leaves at zero."""

from typing import Any

import torch
from torch import Tensor

from evenbatch.tensors._collate import IGNORED
from evenbatch.tensors.models._capabilities import capabilities_of, is_causal
from evenbatch.tensors.models._padded import on_host, say_it_stays_padded, uses_cache
from evenbatch.tensors.models._quirks import classifies_sequences, classifies_tokens


def with_classifier_padding(model: Any, inputs: Any) -> Any:
    """The call's inputs, with the config's padding token after each row's end if the model classifies sequences.

    A decoder's classifier pools the last token that is not that one, whatever the mask says.
    """
    if not classifies_sequences(model):
        return inputs
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    padding_id = getattr(model.config.get_text_config(), "pad_token_id", None)
    if padding_id is None or padding_id < 0:
        return inputs
    if not isinstance(ids, Tensor) or not isinstance(mask, Tensor) or ids.shape != mask.shape:
        return inputs
    after_end = mask.flip(-1).cumsum(-1).flip(-1) == 0
    return {**inputs, "input_ids": ids.masked_fill(after_end.to(ids.device), padding_id)}


def head_reads_padding(model: Any, inputs: dict[str, Any]) -> bool:
    """In its loss, or in its pooling."""
    mask = inputs.get("attention_mask")
    return isinstance(mask, Tensor) and mask.ndim == 2 and not uses_cache(inputs) and _reads_padding(model, inputs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _reads_padding(model: Any, inputs: dict[str, Any]) -> bool:
    if reason := _how_it_reads_padding(model, inputs | on_host(inputs)):
        say_it_stays_padded(reason)
    return reason is not None


def _how_it_reads_padding(model: Any, inputs: dict[str, Any]) -> str | None:
    is_padding, causal = inputs["attention_mask"] == 0, capabilities_of(model).attends_causally
    if inputs.get("start_positions") is not None:
        return "the loss of a span head counts the padding"
    if classifies_sequences(model):
        ids, padding_id = inputs.get("input_ids"), model.config.get_text_config().pad_token_id
        pools_padding = is_padding[:, -1 if causal else 0]
        if causal and ids is not None and padding_id is not None:  # it passes over the config's padding token
            pools_padding = pools_padding & (ids[:, -1] != padding_id)
        return "the classifier pools a padding token" if pools_padding.any() else None
    are_shifted = inputs.get("shift_labels") is not None
    labels = inputs["shift_labels"] if are_shifted else inputs.get("labels")
    if isinstance(labels, Tensor) and labels.shape == is_padding.shape:
        is_target = labels != IGNORED
        shifts = (causal or is_causal(model)) and not are_shifted and not classifies_tokens(model)
        if (is_target[:, 1:] & is_padding[:, :-1] if shifts else is_target & is_padding).any():
            return "a label is predicted from padding. Set the padding's labels, and each row's first, to -100"
    return None
