"""What a rank tells the others of its items, and whether they can all be exchanged."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from evenbatch.distributed._exchange import Spec
from evenbatch.distributed._nesting import leaves_of
from evenbatch.planning import Cost

ItemCost = Cost | Callable[[Any], float] | None


@dataclass(frozen=True)
class Offer:
    form: str | None = None  # "rows", "tensors" or "tuples", or None for an empty list
    specs: list[tuple[Spec, ...]] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)
    arguments: str | None = None  # a summary of the call's other arguments, or None if they may belong to the items
    grad_enabled: bool = False
    fault: str | None = None


def parts_of(items: Any) -> list[tuple[Tensor, ...]]:
    return [(item,) if isinstance(item, Tensor) else tuple(item) for item in items]


def offer_of(items: Any, cost: ItemCost, others: object) -> Offer:
    """It never raises, as the other ranks would be left waiting."""
    try:
        form, specs = _described(items)
        if cost is None or isinstance(cost, Cost):
            costs = [(cost or Cost())(float(sum(math.prod(spec.shape) for spec in item))) for item in specs]
        else:
            costs = [float(cost(item)) for item in items]
        if not all(0 <= price < math.inf for price in costs):
            raise ValueError("an item's cost is negative or not finite. Mend the cost function")
        return Offer(form, specs, costs, _summary(others, len(specs)), torch.is_grad_enabled())
    except Exception as error:
        return Offer(fault=f"{type(error).__name__}: {error}")


def check_alike(offers: list[Offer]) -> None:
    for rank, offer in enumerate(offers):
        if offer.fault:
            raise ValueError(f"Rank {rank}'s items cannot be balanced ({offer.fault}).")
    kinds: dict[object, int] = {}
    for rank, offer in enumerate(offers):
        for item in set(offer.specs):
            parts = [(spec.dtype, spec.shape if offer.form == "rows" else f"{len(spec.shape)} axes") for spec in item]
            kinds.setdefault(f"{offer.form} of {parts}", rank)
    if len(kinds) > 1:
        (kind, rank), (other_kind, other_rank), *_ = sorted(kinds.items(), key=str)
        raise ValueError(
            f"Rank {rank} has {kind}, and rank {other_rank} has {other_kind}, so they cannot be exchanged. Give all "
            "ranks the same types, and pass items of different shapes as a list."
        )
    if len({offer.grad_enabled for offer in offers}) > 1:
        raise ValueError("Some ranks are under no_grad and some are not. Call the encoder alike on all.")


def _described(items: Any) -> tuple[str | None, list[tuple[Spec, ...]]]:
    if isinstance(items, Tensor) and items.ndim:
        return "rows", [(spec,) for spec in Spec.of(items).unbind()]
    if not isinstance(items, list | tuple):
        raise TypeError(f"they are a {type(items).__name__}. Pass a tensor whose rows are items, or a list")
    if all(isinstance(item, Tensor) for item in items):
        return "tensors" if items else None, [(Spec.of(item),) for item in items]
    if not all(isinstance(item, tuple) and item and all(isinstance(part, Tensor) for part in item) for item in items):
        raise TypeError("they are not all tensors, or all tuples of tensors")
    return "tuples", [tuple(map(Spec.of, item)) for item in items]


def _summary(others: object, count: int) -> str | None:
    leaves = leaves_of(others)
    if any(isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) for leaf in leaves):
        return None
    return repr([_brief(leaf) for leaf in leaves])


def _brief(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return tuple(leaf.shape), leaf.detach().float().sum().item()
    return leaf if isinstance(leaf, str | float | int | None) else type(leaf).__name__
