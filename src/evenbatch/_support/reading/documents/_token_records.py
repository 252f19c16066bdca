"""Read a record that is tokenized already."""

from typing import Any

import numpy as np

from evenbatch._support.reading.documents._fields import Fields, decoded
from evenbatch._support.reading.documents._passages import Tokenized
from evenbatch._support.reading.documents._vocabulary import Vocabulary
from evenbatch._support.reading.marks import refuse_unread_marks
from evenbatch._support.reading.text import Fault, shown
from evenbatch._support.reading.tokens import PER_TOKEN, targets_of, unpadded
from evenbatch._support.types import Ints


def tokenized(fields: Fields, vocabulary: Vocabulary) -> Tokenized:
    ids = _pop_numbers(fields, "input_ids", None)
    per_token = {name: _pop_numbers(fields, name, len(ids)) for name in PER_TOKEN if name in fields}
    if "attention_mask" not in per_token:
        (start,), (stop,) = unpadded(ids[None], vocabulary.special) if len(ids) else ([0], [0])
        per_token["attention_mask"] = np.zeros(len(ids), np.int64)
        per_token["attention_mask"][start:stop] = 1
    real, targets = per_token["attention_mask"] != 0, targets_of(ids, per_token)
    fields.pop("special_tokens_mask", None)  # a tokenizer's own output, which says nothing of targets
    refuse_unread_marks(fields)
    if len(unknown := ids[real & ((ids < 0) | (ids > vocabulary.largest_id))]):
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
