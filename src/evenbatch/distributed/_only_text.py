"""Refuse images and audio under context parallelism before training, and not at the first batch that has some."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from evenbatch._support.wrappers import unwrapped
from evenbatch.tensors._internal import media_in, takes_media

_TOWER_INPUTS = ("pixel_values", "input_features", "input_values")


def check_only_text(model: nn.Module, batches: Iterable[Any]) -> None:
    """`batches` are some of the training set's. They are read only if the model takes more than text."""
    if not takes_media(unwrapped(model)):
        return
    for batch in batches:
        if isinstance(batch, Mapping) and any(name.startswith(_TOWER_INPUTS) for name in media_in(batch)):
            raise ValueError("context_parallel does not work with images or audio. Leave one of the two out.")
