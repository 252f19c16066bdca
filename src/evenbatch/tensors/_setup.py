"""What is known of a prepared model, and whether its samples may share prefixes."""

import logging
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import nn

_log = logging.getLogger("evenbatch")


@dataclass
class Setup:
    """One for a model and the models inside it, under the attribute `_evenbatch`."""

    per_token: bool = False  # the whole model has passed the probe, and not only its backbone
    causal: bool = False
    can_share: bool = False
    shares_only_on_sdpa: bool = False  # and the user has not been told yet
    plain_length: float = math.inf
    needs_ones: bool = False  # given no mask, transformers waits for the device to look for packed samples
    unpads: bool = False
    wants_to_share: bool = False
    counts_padding: bool = False  # in the positions of a padded call

    def tell_how_to_share(self) -> None:
        if self.shares_only_on_sdpa:
            self.shares_only_on_sdpa = False
            _log.warning(
                "A prompt will be computed again for each of its answers, because the model was loaded with "
                'FlashAttention. Load it with attn_implementation="sdpa" to compute each prompt once. evenbatch then '
                "calls the FlashAttention kernel that PyTorch has."
            )


def setup_of(model: Any) -> Setup | None:
    return model.__dict__.get("_evenbatch")


def has_dropout(model: nn.Module, training: bool | None = None) -> bool:
    """Whether it draws noise for each token, which shared tokens would share. By default in each part's own mode.

    Adapters and rates may change between calls, so each call looks again. The device waits meanwhile, which is why
    this does not use `modules()`: that takes several times as long.
    """
    parts: list[Any] = [model]
    for part in parts:
        fields = vars(part)
        parts += [child for child in fields["_modules"].values() if child is not None]
        if fields["training"] if training is None else training:
            for name in _rate_names(type(part), tuple(fields)):
                if fields[name] and (type(fields[name]) is float or name == "p"):
                    return True
    return False


@cache
def _rate_names(kind: type, names: tuple[str, ...]) -> list[str]:
    """The attributes of a module that may hold a rate of noise."""
    if issubclass(kind, nn.modules.dropout._DropoutNd):
        return ["p"]
    return [name for name in names if "dropout" in name or "noise" in name or "drop_prob" in name]
