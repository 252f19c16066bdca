"""Whether a model draws noise for each token, which tokens that are computed once would share."""

from itertools import chain

from torch import nn

from evenbatch._support.private_torch import AnyDropout, children_by_name


def has_dropout(model: nn.Module, training: bool | None = None) -> bool:
    """By default in the mode that each part is in."""
    rates = vars(model).get("_evenbatch_rates")
    if rates is None or rates.is_outdated():
        rates = vars(model)["_evenbatch_rates"] = _NoiseRates(model)
    return any(getattr(part, name) and (part.training if training is None else training) for part, name in rates.places)


class _NoiseRates:
    """Where a model keeps its rates of dropout and other noise. To search in every call would leave the GPU waiting."""

    def __init__(self, model: nn.Module) -> None:
        self.places = [(part, name) for part in model.modules() for name in _rate_names(part)]
        self._children_by_part = [children_by_name(part) for part in model.modules()]
        self._children = self._children_now()

    def is_outdated(self) -> bool:
        """Whether a module has been added or replaced, as an adapter does."""
        return self._children_now() != self._children

    def _children_now(self) -> list[nn.Module | None]:
        return list(chain.from_iterable(map(dict.values, self._children_by_part)))


def _rate_names(part: nn.Module) -> list[str]:
    if isinstance(part, AnyDropout):
        return ["p"]
    numbers = [name for name, value in vars(part).items() if type(value) is float or (type(value) is int and not value)]
    return [name for name in numbers if "dropout" in name or "noise" in name or "drop_prob" in name]
