"""Compile a task's model for the length of a run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from evenbatch._support.private_torch import compiler_settings


@contextmanager
def compiled(blocks: list[nn.Module]) -> Iterator[None]:
    """Compile each block for any shape. Blocks of one class share their code, and FSDP's hooks stay outside it."""
    with ExitStack() as stack:
        # DDP's buckets fill between blocks anyway. Traced, NumPy's random draws would come from PyTorch's generator.
        stack.enter_context(compiler_settings(optimize_ddp=False, trace_numpy=False))
        for block in blocks:
            patched = vars(block).get("forward")
            stack.callback(*(delattr, block, "forward") if patched is None else (setattr, block, "forward", patched))
            block.forward = torch.compile(block.forward, dynamic=True)
        yield
