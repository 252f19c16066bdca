"""Keep an exchange's sends and DDP's all-reduces in one order on all ranks, as NCCL deadlocks otherwise.

DDP starts a bucket's all-reduce once the bucket's gradients are ready, and an unused parameter is ready at once. So one
rank may start before an exchange's backward pass, and another after it. But buckets start in a fixed order. If the
exchange holds back one parameter of the first, every rank starts them all after it.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from evenbatch._support.private_torch import has_sorted_its_buckets, parameters_of_first_bucket, reducing_ddp

_known: WeakKeyDictionary[DistributedDataParallel, tuple[bool, Tensor]] = WeakKeyDictionary()


def before_reducing(tensor: Tensor, empty: Sequence[Tensor] = ()) -> Tensor:
    """The same tensor, but DDP reduces nothing until it has its gradient. Each of `empty` then gets an empty one."""
    tied = [*empty, *_first_to_be_reduced()] if tensor.requires_grad else []
    return _Tie.apply(tensor, len(empty), *tied) if tied else tensor  # type: ignore[no-untyped-call]


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, empty: int, *tied: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.gradients = [torch.zeros_like(tensor) if at < empty else None for at, tensor in enumerate(tied)]
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return *gradient, None, *ctx.gradients


def _first_to_be_reduced() -> list[Tensor]:
    """The smallest parameter of the first bucket, if this is inside a forward pass whose gradients DDP will reduce."""
    ddp = reducing_ddp()
    if ddp is None:
        return []
    is_sorted = has_sorted_its_buckets(ddp)  # which it does once, after the first step
    if ddp not in _known or _known[ddp][0] != is_sorted:
        _known[ddp] = is_sorted, min(parameters_of_first_bucket(ddp), key=Tensor.numel)
    return [_known[ddp][1]]
