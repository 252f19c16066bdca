"""Run a model on trial, and leave what the run depends on as it was."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from evenbatch._support.private_torch import saved_buffers

_LARGEST_COUNTER = 1 << 20  # numbers. A larger buffer of integers holds frozen, quantised weights


@contextmanager
def keeping_random_state(device: torch.device | None = None) -> Iterator[None]:
    """Python's, NumPy's and PyTorch's global generators, and that of `device`."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    accelerator = None if device is None or device.type == "cpu" else device
    devices, device_type = ([accelerator], accelerator.type) if accelerator else ([], "cuda")
    try:
        with torch.random.fork_rng(devices=devices, device_type=device_type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


@contextmanager
def keeping_buffers(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Those that a checkpoint holds, such as batch norm's. The others are caches, which a module keeps in step."""
    with ExitStack() as undo:
        for module in modules:
            for name, buffer in saved_buffers(module).items():
                may_change = buffer.is_floating_point() or buffer.numel() <= _LARGEST_COUNTER
                if may_change and not (buffer.is_meta or buffer.is_inference()):
                    undo.callback(_restore_buffer, module, name, buffer, buffer.detach().to("cpu", copy=True))
        yield


@contextmanager
def keeping_gradients(parameters: list[Tensor]) -> Iterator[None]:
    """Inside the block, the parameters start with no gradients."""
    gradients = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        yield
    finally:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient


def _restore_buffer(module: nn.Module, name: str, buffer: Tensor, values: Tensor) -> None:
    buffer.data.copy_(values)
    if getattr(module, name) is not buffer:
        setattr(module, name, buffer)
