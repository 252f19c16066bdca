"""What is known of a prepared model, and whether its samples may share prefixes."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass
class Setup:
    """One for a model and the models inside it, under the attribute `_evenbatch`."""

    per_token: bool = False  # the whole model has passed the probe, and not only its backbone
    causal: bool = False
    can_share: bool = False
    plain_length: float = math.inf
    needs_ones: bool = False  # given no mask, transformers waits for the device to look for packed samples
    unpads: bool = False
    wants_to_share: bool = False
    counts_padding: bool = False  # in the positions of a padded call


def setup_of(model: Any) -> Setup | None:
    return model.__dict__.get("_evenbatch")


def has_dropout(model: nn.Module, training: bool | None = None) -> bool:
    """Whether it draws noise for each token, which shared tokens would share. By default in each part's own mode."""
    for part in model.modules():
        if part.training if training is None else training:
            if isinstance(part, nn.modules.dropout._DropoutNd) and part.p:
                return True
            for name, value in vars(part).items():
                if type(value) is float and value and ("dropout" in name or "noise" in name or "drop_prob" in name):
                    return True
    return False
