"""What is known of a prepared model, and whether its samples may share prefixes."""

import logging
import math
from dataclasses import dataclass
from itertools import chain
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
    """Whether it draws noise for each token, which shared tokens would share. By default in each part's own mode."""
    rates = vars(model).get("_evenbatch_rates")
    if rates is None or rates.is_outdated():
        rates = vars(model)["_evenbatch_rates"] = _NoiseRates(model)
    return any(getattr(part, name) and (part.training if training is None else training) for part, name in rates.places)


class _NoiseRates:
    """Where a model keeps its rates of dropout and other noise. To search in every call would leave the GPU waiting."""

    def __init__(self, model: nn.Module) -> None:
        self.places = [(part, name) for part in model.modules() for name in _rate_names(part)]
        self._children_by_part = [part._modules for part in model.modules()]
        self._children = self._children_now()

    def is_outdated(self) -> bool:
        """Whether a module has been added or replaced, as an adapter does."""
        return self._children_now() != self._children

    def _children_now(self) -> list[nn.Module | None]:
        return list(chain.from_iterable(map(dict.values, self._children_by_part)))


def _rate_names(part: nn.Module) -> list[str]:
    if isinstance(part, nn.modules.dropout._DropoutNd):
        return ["p"]
    numbers = [name for name, value in vars(part).items() if type(value) is float or (type(value) is int and not value)]
    return [name for name in numbers if "dropout" in name or "noise" in name or "drop_prob" in name]
