"""Which rows go to which rank. Every rank works it out from the block's pieces, and one all-to-all moves them."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from evenbatch._support.types import Ints
from evenbatch.distributed._collectives import device_for
from evenbatch.tensors._internal import to_device


class Segments(NamedTuple):
    """Runs of rows, each of which goes from one rank's tensor to another's."""

    senders: Ints
    starts: Ints  # in the sender's tensor
    receivers: Ints
    places: Ints  # in the receiver's
    lengths: Ints


class Route:
    """Moves the rows that `segments` name, and their gradients back. Every rank of `group` must call it, in one order.

    Only the segments that this rank sends or receives need be given. Those that it receives must leave no gaps.
    """

    def __init__(self, segments: Segments, group: Any, device: torch.device) -> None:
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        senders, starts, receivers, places, lengths = segments
        order = np.lexsort((places, senders, receivers))
        leaving, arriving = order[senders[order] == rank], order[receivers[order] == rank]
        self._group = group
        self._leaving_counts = np.bincount(receivers[leaving], lengths[leaving], ranks).astype(int).tolist()
        self._arriving_counts = np.bincount(senders[arriving], lengths[arriving], ranks).astype(int).tolist()
        self._leaving_rows = to_device(runs(starts[leaving], lengths[leaving]), device)
        in_inbox, by_place = starts_of(lengths[arriving]), places[arriving].argsort()
        self._inbox_order = to_device(runs(in_inbox[by_place], lengths[arriving][by_place]), device)

    def __call__(self, rows: Tensor) -> Tensor:
        outbox = rows.index_select(0, self._leaving_rows.to(rows.device))
        inbox = _AllToAll.apply(outbox, self._leaving_counts, self._arriving_counts, self._group)  # type: ignore[no-untyped-call]
        return inbox.index_select(0, self._inbox_order.to(rows.device))


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outbox: Tensor, leaving: list[int], arriving: list[int], group: Any) -> Tensor:
        ctx.way_back = arriving, leaving, group
        return _all_to_all(outbox, leaving, arriving, group)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _all_to_all(gradient, *ctx.way_back), None, None, None


def _all_to_all(outbox: Tensor, leaving: list[int], arriving: list[int], group: Any) -> Tensor:
    on_wire = outbox.to(device_for(group)).contiguous()
    inbox = on_wire.new_empty(sum(arriving), *outbox.shape[1:])
    dist.all_to_all_single(inbox, on_wire, arriving, leaving, group=group)
    return inbox.to(outbox.device)


def starts_of(lengths: Ints, rows: Ints | None = None) -> Ints:
    """Where each run begins when they are laid end to end: in one row, or each in its own of the ascending `rows`."""
    starts = np.cumsum(lengths) - lengths
    return starts if rows is None else starts - starts[np.searchsorted(rows, rows)]


def runs(starts: Ints, lengths: Ints) -> Ints:
    """`arange(start, start + length)` for each run, end to end."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())
