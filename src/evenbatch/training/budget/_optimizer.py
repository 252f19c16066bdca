"""The memory that an optimiser will take, measured on stand-ins for its parameters."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from evenbatch.training._sharding import local
from evenbatch.training.budget._meters import Meter

_SIDE = 128  # of a stand-in. Eight-bit optimisers keep smaller ones in float32


@dataclass(frozen=True)
class OptimizerMemory:
    state: float = 0  # that it does not have yet
    temporary: float = 0  # during an update


def optimizer_memory(optimizer: Any, meter: Meter) -> OptimizerMemory:
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):  # Accelerate's and Lightning's wrappers
        optimizer = optimizer.optimizer
    state = temporary = 0.0
    for group in optimizer.param_groups:
        trained = [parameter for parameter in group["params"] if parameter.requires_grad]
        if not trained:
            continue
        counts = [local(parameter).numel() for parameter in trained]
        largest = trained[counts.index(max(counts))]
        _trial_update(optimizer, group, largest, meter, 1)  # cuBLAS keeps a workspace from the first product it makes
        (kept, for_one), (_, for_two) = (_trial_update(optimizer, group, largest, meter, count) for count in (1, 2))
        lacking = sum(count for count, weight in zip(counts, trained, strict=True) if not optimizer.state.get(weight))
        state += kept * lacking
        # One that takes a parameter at a time needs no more for two than for one.
        temporary = max(temporary, for_one * max(counts) + max(for_two - for_one, 0) * (sum(counts) - max(counts)))
    return OptimizerMemory(state, temporary)


def _trial_update(
    optimizer: Optimizer, group: dict[str, Any], like: Tensor, meter: Meter, count: int
) -> tuple[float, float]:
    """Step a twin on `count` stand-ins. Return the bytes kept, and those used and freed, for each value of one."""
    shape = (_SIDE, _SIDE) if like.ndim > 1 else (_SIDE * _SIDE,)
    stand_ins = [nn.Parameter(torch.ones(shape, dtype=like.dtype, device=like.device)) for _ in range(count)]
    for stand_in in stand_ins:
        stand_in.grad = torch.ones_like(stand_in)
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: {} if name.endswith("_hooks") else value for name, value in vars(optimizer).items()})
    twin.state, twin.param_groups = defaultdict(dict), [group | {"params": stand_ins}]

    before = meter.in_use()
    try:
        peak = meter.peak_of(lambda: type(twin).step(twin))  # a schedule binds the instance's `step` to the original
    except Exception as error:
        raise ValueError(
            f"{type(optimizer).__name__} cannot be tried on a stand-in ({error}), so its memory is not known. Pass a "
            "number as the budget, or give find_budget its state's bytes as reserve, in place of optimizer."
        ) from error
    after = meter.in_use()
    meter.peak_of(twin.state.clear)
    return (after - before) / _SIDE**2, (peak - after) / _SIDE**2
