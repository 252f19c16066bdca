"""Move small tensors between the host and a device. A plain `to` makes the host wait, in either direction."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """With no wait. CUDA has read the host's memory by the time that the call returns, which MPS does not promise."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def to_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole numbers, as int64, with one wait for them all."""
    on_device = {name: tensor for name, tensor in tensors.items() if not tensor.is_cpu}
    copies = {}
    if on_device:
        device = next(iter(on_device.values())).device
        joined = torch.cat([tensor.to(device, torch.int64).flatten() for tensor in on_device.values()]).cpu()
        parts = joined.split([tensor.numel() for tensor in on_device.values()])
        copies = {name: part.view(on_device[name].shape) for name, part in zip(on_device, parts, strict=True)}
    return {name: copies.get(name, tensor).long() for name, tensor in tensors.items()}
