"""Say which attention kernel a flat row gets on a device, and why."""

from typing import Any

import torch

from evenbatch.check._outcome import expect
from evenbatch.tensors._internal import AttentionKind, choose_backend

_KINDS: dict[str, dict[str, Any]] = {
    "causal": {"width": 128, "value_width": 128, "grouped": True},
    "window": {"width": 128, "value_width": 128, "grouped": True, "window": True},
    "dropout": {"width": 64, "value_width": 64, "causal": False, "dropout": True},
    "heads of 256": {"width": 256, "value_width": 256},
}


def kernels(device: torch.device, dtypes: list[torch.dtype]) -> str:
    """Choosing a kernel compares it with the plain path."""
    kinds: dict[str, list[str]] = {}
    faults: list[str] = []
    for dtype in dtypes:
        for kind, traits in _KINDS.items():
            choice = choose_backend(AttentionKind(device, dtype, **traits))
            why = f" ({'; '.join(choice.reasons)})" if choice.reasons else ", the fastest"
            kinds.setdefault(f"{str(dtype).removeprefix('torch.')}: {choice.name}{why}", []).append(kind)
            faults += choice.faults
    lines = "\n".join(f"{', '.join(names)} in {verdict}" for verdict, names in kinds.items())
    expect(not faults, f"a kernel is faulty, so a slower one stands in for it\n{lines}")
    return lines
