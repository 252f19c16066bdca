"""Small collectives that work on any backend, and with no process group at all."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_Value = TypeVar("_Value")


def rank_and_ranks(group: Any = None) -> tuple[int, int]:
    joined = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(group), dist.get_world_size(group)) if joined else (0, 1)


def device_for(group: Any) -> str:
    """Where a tensor must be for this group to carry it. A group with a backend for each device takes the GPU's.

    The backend's plain name will not do: it is "undefined" for a group that was made without naming one.
    """
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return next((device for device, backend in backends.items() if backend != backends.get("cpu")), "cpu")


def summed(numbers: Sequence[float], group: Any = None) -> list[float]:
    if rank_and_ranks(group)[1] == 1:
        return [float(number) for number in numbers]
    if (device := device_for(group)) not in ("cpu", "cuda"):  # Ascend's chips, and some of Intel's, have no float64
        return [math.fsum(column) for column in zip(*gathered(list(numbers), group), strict=True)]
    totals = torch.tensor(numbers, dtype=torch.float64, device=device)
    dist.all_reduce(totals, group=group)
    return totals.tolist()


def gathered(value: _Value, group: Any = None) -> list[_Value]:
    values = [value] * rank_and_ranks(group)[1]
    if len(values) > 1:
        dist.all_gather_object(values, value, group=group)
    return values


def raise_on_all_ranks(work: Callable[[], _Value]) -> _Value:
    """Run `work`, which must not communicate. A user's mistake on any rank is raised on all, so that none waits."""
    failure = None
    try:
        result = work()
    except (ValueError, OSError) as error:
        failure = error
    if summed([failure is not None])[0]:
        messages = gathered(str(failure or ""))
        raise failure or ValueError(max(messages))
    return result
