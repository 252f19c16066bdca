"""Keep an exchange's sends and DDP's all-reduces in one order on all ranks, as NCCL deadlocks otherwise.

DDP starts a bucket's all-reduce once the bucket's gradients are ready, and an unused parameter is ready at once. So one
rank may start before an exchange's backward pass, and another after it. But buckets start in a fixed order. If the
exchange holds back one parameter of the first, every rank starts them all after it.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

_known: WeakKeyDictionary[DistributedDataParallel, tuple[bool, Tensor]] = WeakKeyDictionary()


def first_to_be_reduced() -> list[Tensor]:
    """The smallest parameter of the first bucket, if this is inside a forward pass whose gradients DDP will reduce."""
    ddp = DistributedDataParallel._active_ddp_module
    if ddp is None or not (ddp.require_backward_grad_sync and torch.is_grad_enabled()):
        return []
    if ddp not in _known or _known[ddp][0] != ddp._has_rebuilt_buckets:  # it sorts its buckets again, once
        bucket = ddp.reducer._get_zeros_like_grad_buckets()[0]
        _known[ddp] = ddp._has_rebuilt_buckets, min(bucket.parameters(), key=Tensor.numel)
    return [_known[ddp][1]]
