"""Compile a task's model for the length of a run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn


@contextmanager
def compiled(blocks: list[nn.Module]) -> Iterator[None]:
    """Compile each block for any shape. Blocks of one class share their code, and FSDP's hooks stay outside it."""
    with ExitStack() as stack:
        # DDP's buckets fill between blocks anyway. Traced, NumPy's random draws would come from PyTorch's generator.
        stack.enter_context(torch._dynamo.config.patch(optimize_ddp=False, trace_numpy=False))
        for block in blocks:
            own = vars(block).get("forward")
            stack.callback(*(delattr, block, "forward") if own is None else (setattr, block, "forward", own))
            block.forward = torch.compile(block.forward, dynamic=True)
        yield
