"""Switch a model, or PyTorch, to another mode for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.backends import cuda


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode again, as some may be frozen while others train."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def without_gradients() -> Iterator[None]:
    """`no_grad`, for a trial inside the caller's autocast.

    Before PyTorch 2.10, autocast keeps the weights that it cast there, and later calls get no gradient through them.
    """
    try:
        with torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """From Hopper on, SDPA prefers cuDNN, which makes a new plan for every shape. Our shapes seldom repeat."""
    before = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(before)
