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

_known: WeakKeyDictionary[DistributedDataParallel, tuple[bool, Tensor]] = WeakKeyDictionary()


def before_reducing(tensor: Tensor, empty: Sequence[Tensor] = ()) -> Tensor:
    """The same tensor, but DDP reduces nothing until it has its gradient. Each of `empty` then gets an empty one."""
    tied = [*empty, *_first_to_be_reduced()] if tensor.requires_grad else []
    return _Tie.apply(tensor, len(empty), *tied) if tied else tensor  # type: ignore[no-untyped-call]


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, empty: int, *tied: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.gradients = [torch.zeros_like(held) if at < empty else None for at, held in enumerate(tied)]
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return *gradient, None, *ctx.gradients


def _first_to_be_reduced() -> list[Tensor]:
    """The smallest parameter of the first bucket, if this is inside a forward pass whose gradients DDP will reduce."""
    ddp = DistributedDataParallel._active_ddp_module
    if ddp is None or not (ddp.require_backward_grad_sync and torch.is_grad_enabled()):
        return []
    if ddp not in _known or _known[ddp][0] != ddp._has_rebuilt_buckets:  # it sorts its buckets again, once
        bucket = ddp.reducer._get_zeros_like_grad_buckets()[0]
        _known[ddp] = ddp._has_rebuilt_buckets, min(bucket.parameters(), key=Tensor.numel)
    return [_known[ddp][1]]
