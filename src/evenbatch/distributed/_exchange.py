"""Send tensors of any shape and type between ranks, and their gradients back.

Each pair of ranks that has traffic trades one message of bytes. A rank with none takes no part, forward or backward.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from evenbatch.distributed._collectives import device_for
from evenbatch.distributed._order import before_reducing

_ALIGNMENT = 16  # bytes


@dataclass(frozen=True)
class Spec:
    """What other ranks are told of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad and torch.is_grad_enabled())

    def unbind(self) -> list["Spec"]:
        return [Spec(self.shape[1:], self.dtype, self.requires_grad)] * self.shape[0]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


_Parcels = Sequence[tuple[int, Spec]]  # each tensor's other rank, and its spec


def exchange(
    kept: list[tuple[Tensor, Spec]],
    leaving: list[tuple[Tensor, int, Spec]],
    awaited: _Parcels,
    group: Any,
    device: torch.device,
    empty: Sequence[Tensor] = (),
) -> tuple[list[Tensor], list[Tensor]]:
    """Return copies of the `kept` tensors, and the `awaited` ones. Both sides of a parcel must hold the same spec.

    All come out of one node of the graph, so a loss on any of them makes this rank join in the backward pass. That
    gives each of the `empty` tensors an empty gradient.
    """
    route = [spec for _, spec in kept], [(rank, spec) for _, rank, spec in leaving], awaited, group, device
    anchor = torch.empty(0, device=device, requires_grad=True)  # puts the node in the graph, whatever this rank holds
    inputs = before_reducing(anchor, empty), *(entry[0] for entry in [*kept, *leaving])
    results = _Exchange.apply(route, *inputs)  # type: ignore[no-untyped-call]
    return list(results[: len(kept)]), list(results[len(kept) :])


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Any, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        kept, leaving, awaited, group, device = ctx.route = route
        outgoing = [(rank, tensor) for (rank, _), tensor in zip(leaving, tensors[len(kept) :], strict=True)]
        results = [tensor.clone() for tensor in tensors[: len(kept)]] + _trade(outgoing, awaited, group, device)
        specs = [*kept, *(spec for _, spec in awaited)]
        ctx.mark_non_differentiable(
            *(result for result, spec in zip(results, specs, strict=True) if not spec.requires_grad)
        )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(anchor)
        ctx.devices = [tensor.device for tensor in tensors[len(kept) :]]
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        """Each gradient travels with a flag, so that an output that no loss used gives its parameters none."""
        kept, leaving, awaited, group, device = ctx.route
        _ = ctx.saved_tensors  # under checkpointing, this makes every rank repeat the forward pass this far
        outgoing, flag = [], Spec((), torch.bool)
        for (rank, spec), gradient in zip(awaited, gradients[len(kept) :], strict=True):
            if spec.requires_grad:
                values = torch.zeros(spec.shape, dtype=spec.dtype) if gradient is None else gradient
                outgoing += [(rank, torch.tensor(gradient is not None)), (rank, values)]
        due = [(rank, part) for rank, spec in leaving if spec.requires_grad for part in (flag, spec)]
        arrived, returned = iter(_trade(outgoing, due, group, device)), []
        for (_, spec), home in zip(leaving, ctx.devices, strict=True):
            used, values = islice(arrived, 2) if spec.requires_grad else (False, flag)  # type: ignore[assignment]
            returned.append(values.to(home) if used else None)
        return None, None, *gradients[: len(kept)], *returned


def _trade(outgoing: list[tuple[int, Tensor]], awaited: _Parcels, group: Any, device: torch.device) -> list[Tensor]:
    wire = device_for(group)
    parts: dict[int, list[Tensor]] = {}
    for rank, tensor in outgoing:
        raw = tensor.detach().to(wire).flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        parts.setdefault(rank, []).extend([raw, raw.new_zeros(-len(raw) % _ALIGNMENT)])
    lengths: dict[int, int] = {}
    starts = []
    for rank, spec in awaited:
        starts.append(lengths.get(rank, 0))
        lengths[rank] = starts[-1] + spec.bytes + -spec.bytes % _ALIGNMENT

    messages = {rank: torch.cat(pieces) for rank, pieces in parts.items()}
    inboxes = {rank: torch.empty(length, dtype=torch.uint8, device=wire) for rank, length in lengths.items()}
    operations = [
        dist.P2POp(operation, message, group=group, group_peer=rank)
        for operation, buffers in ((dist.irecv, inboxes), (dist.isend, messages))
        for rank, message in buffers.items()
        if len(message)
    ]
    for work in dist.batch_isend_irecv(operations) if operations else []:
        work.wait()
    return [
        inboxes[rank][start : start + spec.bytes].view(spec.dtype).view(spec.shape).to(device, copy=True)
        for (rank, spec), start in zip(awaited, starts, strict=True)
    ]
