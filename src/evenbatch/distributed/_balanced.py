"""Level an encoder's work across ranks: agree on who encodes what, send the items, encode, and return the outputs."""

import warnings
from collections.abc import Callable
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from evenbatch._support.launch import process_group
from evenbatch._support.private_torch import MODULE_STATE, AnyBatchNorm, is_in_backward_pass
from evenbatch.distributed._collectives import device_for, gathered, rank_and_ranks, summed
from evenbatch.distributed._items import ItemCost, Offer, check_alike, offer_of, parts_of
from evenbatch.distributed._jobs import Dispatch, Job
from evenbatch.distributed._nesting import leaves_of, outline_of
from evenbatch.planning._internal import destinations


class Balanced(nn.Module):
    """An encoder whose busy ranks hand items to idle ones. A call returns what the encoder would have returned here.

    Every rank of the group must make the same calls, with no items if it has none, and use the result in its loss.
    Attributes are read from the encoder, and the names of its parameters and checkpoint keys stay as they are.

    Args:
        encoder: Takes a tensor whose rows are items, or a list of tensors or of tuples of them. It treats each alone.
        cost: A `Cost` over an item's number of elements, or a function of the item. By default that number.
        group: The process group or `DeviceMesh` to balance over. Its ranks must hold the same weights, and average
            their gradients.
    """

    _encoder: Any

    def __init__(self, encoder: nn.Module, cost: ItemCost = None, group: Any = None, *, _rows: bool = False) -> None:
        super().__init__()
        if not isinstance(encoder, nn.Module) or not (cost is None or callable(cost)):
            raise TypeError("Pass a torch.nn.Module as encoder, and an evenbatch.Cost or a function as cost.")
        shared = (*MODULE_STATE, "training")
        self.__dict__.update(
            {name: encoder.__dict__[name] for name in shared}, _encoder=encoder, _cost=cost, _group=process_group(group)
        )
        # Whether the last output had a tensor of rows. Without one, a rank with no items has nothing for its loss.
        self._has_rows = self._had_rows = _rows
        self._connected = False

    def forward(self, items: Any, *arguments: Any, **keywords: Any) -> Any:
        """Return the encoder's output for this rank's `items`. The other arguments go to the encoder as they are."""

        def encode(batch: Any) -> Any:
            return self._encoder(batch, *arguments, **keywords)

        rank, ranks = rank_and_ranks(self._group)
        if ranks <= 1:
            return encode(items)
        _check_items_stay_apart(self._encoder)
        if not self._connected:  # all ranks must make a group's first call on its device, and an exchange involves few
            summed([0], self._group)
            self._connected = True
        if not is_in_backward_pass():  # checkpointing's second pass must choose as the first did
            self._had_rows = self._has_rows
        offers = gathered(offer_of(items, self._cost, (arguments, sorted(keywords.items()))), self._group)
        check_alike(offers)
        if (jobs := self._jobs(offers)) is None:
            return encode(items)
        dispatch, parts = Dispatch(jobs, rank, self._group), parts_of(items)
        first = next(chain(leaves_of(parts[:1]), self._encoder.parameters()), None)
        device = torch.device(device_for(self._group)) if first is None else first.device
        form = next(offer.form for offer in offers if offer.specs)
        batch = _formed(dispatch.send_items(parts, offers, device), form, len(jobs[rank]))
        output, outlines = self._encoded(encode, batch)
        output, self._has_rows = dispatch.return_outputs(output, outlines, form != "rows", items)
        return output

    def _jobs(self, offers: list[Offer]) -> list[list[Job]] | None:
        """What each rank encodes, its own items first, or None if each only encodes its own."""
        all_jobs = [Job(home, number) for home, offer in enumerate(offers) for number in range(len(offer.costs))]
        if not all_jobs:
            return None
        summaries = {offer.arguments for offer in offers}
        if None in summaries or len(summaries) > 1:
            message = "Balanced moves nothing, as the call's other arguments differ by rank or by item."
            warnings.warn(f"{message} Put what belongs to an item in a tuple with it.", stacklevel=1)
            return None
        able = [rank for rank, offer in enumerate(offers) if offer.form or self._had_rows or not offer.grad_enabled]
        costs = np.array([cost for offer in offers for cost in offer.costs])
        counts = np.array([len(offers[rank].costs) for rank in able])
        workers = np.array(able)[destinations(costs, counts)].tolist()
        staying: list[list[Job]] = [[] for _ in offers]
        arriving: list[list[Job]] = [[] for _ in offers]
        for worker, job in zip(workers, all_jobs, strict=True):
            (staying if worker == job.home else arriving)[worker].append(job)
        if all(staying) and not any(arriving):
            return None
        # An idle rank encodes a copy of the cheapest item, so that DDP sees the same graph on every rank.
        copy = all_jobs[costs.argmin()]._replace(wanted=False)
        return [first + then or [copy] for first, then in zip(staying, arriving, strict=True)]

    def _encoded(self, encode: Callable[[Any], Any], batch: Any) -> tuple[Any, list[Any]]:
        """The output, and every rank's outline. If the encoder fails on any rank, all raise."""
        failure = outline = None
        try:
            outline = outline_of(output := encode(batch))
        except Exception as error:
            failure = error
        outlines, faults = zip(*gathered((outline, failure and repr(failure)), self._group), strict=True)
        for rank, fault in enumerate(faults):
            if fault:
                raise failure or RuntimeError(f"The encoder failed on rank {rank}: {fault}")
        return output, list(outlines)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_encoder" not in self.__dict__:  # as while it is being copied
            raise AttributeError(name)
        return getattr(self._encoder, name)

    def train(self, mode: bool = True) -> Self:
        """Set the encoder's mode, and return the wrapper."""
        self.training = self._encoder.train(mode).training
        return self

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        """The encoder's state, under the keys that it has without the wrapper."""
        return self._encoder.state_dict(*arguments, **keywords)

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        self._encoder._load_from_state_dict(*arguments, **keywords)

    def _apply(self, *arguments: Any, **keywords: Any) -> Self:
        self._encoder._apply(*arguments, **keywords)
        return self


def _check_items_stay_apart(encoder: nn.Module) -> None:
    for name, part in encoder.named_modules():
        if isinstance(part, AnyBatchNorm) and (part.training or part.running_mean is None):
            raise ValueError(
                f"The encoder's batch norm, {name or 'itself'}, takes its statistics from the batch, so moving items "
                "would change their outputs. Give it running statistics and call .eval() on it after each .train(), "
                "or leave this encoder unwrapped."
            )


def _formed(tensors: list[Tensor], form: str | None, items: int) -> Any:
    if form == "tuples":
        parts = len(tensors) // items
        return [tuple(tensors[start : start + parts]) for start in range(0, len(tensors), parts)]
    return torch.stack(tensors) if form == "rows" else tensors
