"""Find the targets among tokens that come with labels or masks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.reading.text import Fault
from evenbatch._support.types import Flags, Ints

_IGNORED = -100  # a label
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
PER_TOKEN = ("attention_mask", "labels", *_MASKS)


def targets_of(ids: NDArray[Any], fields: Mapping[str, NDArray[Any]]) -> Flags:
    """`fields` has any of `PER_TOKEN`, each as long as `ids`. A token is a target unless one of them rules it out."""
    targets = fields["attention_mask"] != 0 if "attention_mask" in fields else np.ones(len(ids), bool)
    if "labels" in fields:
        targets &= fields["labels"] != _IGNORED
        if (fields["labels"] != ids)[targets].any():
            raise Fault(f'"labels" differ from "input_ids". Make each the same id, not shifted, or {_IGNORED}.')
    for name in _MASKS:
        if name in fields:
            if not ((fields[name] == 0) | (fields[name] == 1)).all():
                raise Fault(f'"{name}" has values other than 0 and 1. Give 1 to the targets, and 0 to the rest.')
            targets &= fields[name] != 0
    return targets


def edges_of(targets: Flags) -> Ints:
    """Where each stretch of tokens that are no targets starts and stops."""
    return np.flatnonzero(np.diff(targets, prepend=True, append=True))
