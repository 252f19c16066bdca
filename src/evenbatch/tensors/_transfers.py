"""Move small tensors between the host and a device. A plain `to` makes the host wait, in either direction."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def sent(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """With no wait. CUDA has read the host's memory by the time that the call returns, which MPS does not promise."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def fetched(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole numbers on the host, with one wait for them all."""
    away = {name: held for name, held in tensors.items() if not held.is_cpu}
    if away:
        device = next(iter(away.values())).device
        joined = torch.cat([held.to(device, torch.int64).flatten() for held in away.values()]).cpu()
        parts = joined.split([held.numel() for held in away.values()])
        away = {name: part.view(held.shape) for (name, held), part in zip(away.items(), parts, strict=True)}
    return {name: away.get(name, held).long() for name, held in tensors.items()}
