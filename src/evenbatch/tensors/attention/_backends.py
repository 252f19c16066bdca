"""The table of attention backends, and the choice among them. To add one, give it an entry."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import torch

from evenbatch.tensors.attention import _kernels
from evenbatch.tensors.attention._comparison import fault_of
from evenbatch.tensors.attention._kernels import AttentionKind, Kernel

_log = logging.getLogger("evenbatch")
_EACH_SAMPLE = "one call for each sample"


class Backend(NamedTuple):
    name: str
    kernel: Kernel
    obstacle: Callable[[AttentionKind], str | None]  # why it cannot serve a kind of layer
    is_switched_on: Callable[[], bool]


BACKENDS = (  # the fastest first
    Backend("FlashAttention", _kernels.flash, _kernels.flash_obstacle, torch.backends.cuda.flash_sdp_enabled),
    Backend(
        "memory-efficient attention",
        _kernels.efficient,
        _kernels.efficient_obstacle,
        torch.backends.cuda.mem_efficient_sdp_enabled,
    ),
)


class Choice(NamedTuple):
    name: str
    kernel: Kernel | None
    reasons: tuple[str, ...]  # why it is not a faster one
    faults: tuple[str, ...] = ()  # those of the reasons that are a kernel's failure


def choose_backend(kind: AttentionKind) -> Choice:
    """The first backend that serves this kind of layer, and that agrees with the plain path on this device."""
    if kind.device.type == "cpu":
        return Choice(_EACH_SAMPLE, None, ("PyTorch has no kernel for a flat row on a CPU",))
    return _cached_choice(kind, *(backend.is_switched_on() for backend in BACKENDS))


@cache
def _cached_choice(kind: AttentionKind, *_switches: bool) -> Choice:
    """A new thread is outside the caller's autocast, `no_grad`, checkpointing and dispatch modes."""

    def choose() -> Choice:
        with torch.get_device_module(kind.device).device(kind.device):  # PyTorch answers for the current device
            return _first_that_works(kind)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(choose).result()


def _first_that_works(kind: AttentionKind) -> Choice:
    reasons, faults = [], []
    for name, kernel, obstacle_for, _ in BACKENDS:
        if obstacle := obstacle_for(kind):
            reasons.append(f"{name}: {obstacle}")
        elif fault := fault_of(kernel, kind):
            _log.warning("%s is not used on %s, because %s. Attention will be slower.", name, kind.device, fault)
            reasons.append(f"{name}: {fault}")
            faults.append(reasons[-1])
        else:
            return Choice(name, kernel, tuple(reasons), tuple(faults))
    return Choice(_EACH_SAMPLE, None, tuple(reasons), tuple(faults))
