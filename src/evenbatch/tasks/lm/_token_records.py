"""Read a record that is tokenized already."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.reading.text import Fault, shown
from evenbatch._support.types import Ints
from evenbatch.tasks.lm._fields import Fields, decoded, refuse_unread_marks
from evenbatch.tasks.lm._padding import SpecialTokens, unpadded
from evenbatch.tensors._internal import IGNORED

_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


@dataclass(frozen=True)
class Tokenized:
    """A document that came as tokens."""

    ids: Ints
    targets: NDArray[np.bool_]


def tokenized(fields: Fields, largest_id: int, special: SpecialTokens) -> Tokenized:
    ids = _pop_numbers(fields, "input_ids", None)
    real = np.ones(len(ids), bool)
    if "attention_mask" in fields:
        real = _pop_numbers(fields, "attention_mask", len(ids)) != 0
    elif len(ids):
        (start,), (stop,) = unpadded(ids[None], special)
        real[:start] = real[stop:] = False
    targets = real.copy()
    if "labels" in fields:
        labels = _pop_numbers(fields, "labels", len(ids))
        targets &= labels != IGNORED
        if (labels != ids)[targets].any():
            raise Fault(f'"labels" differ from "input_ids". Make each the same id, not shifted, or {IGNORED}.')
    for name in _MASKS:
        if name in fields:
            mask = _pop_numbers(fields, name, len(ids))
            if not np.isin(mask, (0, 1)).all():
                raise Fault(f'"{name}" has values other than 0 and 1. Give 1 to the targets, and 0 to the rest.')
            targets &= mask != 0
    fields.pop("special_tokens_mask", None)  # a tokenizer's own output, which says nothing of targets
    refuse_unread_marks(fields)
    if len(unknown := ids[real & ((ids < 0) | (ids > largest_id))]):
        raise Fault(f'"input_ids" has {unknown[0]}, which the tokenizer lacks. Pass the one that made them.')
    return Tokenized(ids[real], targets[real])


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**63 and value % 1 == 0


def _pop_numbers(fields: Fields, name: str, length: int | None) -> Ints:
    given = decoded(fields.pop(name))
    if not (isinstance(given, list | tuple) and all(map(_is_whole, given))):
        raise Fault(f"{shown(name)} is {shown(given)}. Make it one list of whole numbers.")
    if length not in (None, len(given)):
        raise Fault(f'{shown(name)} has {len(given)} values, and "input_ids" {length}. Give it one for each token.')
    return np.array(given, np.int64)
