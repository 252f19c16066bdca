"""Run a check that may draw random numbers, and leave the run's own draws as they would have been."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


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
