"""Count the bytes that a process's tensors take on a device. Nothing else here depends on the kind of device."""

import gc
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from evenbatch._support.files import redirected
from evenbatch.training.budget._messages import in_words

_log = logging.getLogger("evenbatch")
_USABLE = 0.9  # of what a GPU can give. The rest is for the gaps between the allocator's blocks
_LIBRARIES = 2**29  # bytes that NCCL and kernels take later, outside PyTorch's allocator


@dataclass(frozen=True)
class Alive:
    """The process's tensors and modules. A step is only a function, so this is how its model is found."""

    tensors: list[Tensor]
    modules: list[nn.Module]

    @classmethod
    def now(cls) -> "Alive":
        gc.collect()
        objects = gc.get_objects()
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, Tensor | nn.Module)}
        ours = [item for item in objects if type(item) in kinds]
        tensors = [item for item in ours if isinstance(item, Tensor)]
        return cls(tensors, [item for item in ours if isinstance(item, nn.Module) and hasattr(item, "training")])

    def trainable(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.requires_grad and tensor.is_leaf and not tensor.is_meta]


class Meter(Protocol):
    def allowed(self, asked: int | None) -> int:
        """The bytes that tensors may take: as `asked`, if the device has so many, or else as many as are safe."""

    def in_use(self) -> int: ...

    def peak_of(self, work: Callable[[], object]) -> int:
        """The most that is in use at any moment of `work`."""


def meter_for(device: torch.device, alive: Alive) -> Meter:
    return _CpuMeter(alive) if device.type == "cpu" else _GpuMeter(device)


class _GpuMeter:
    """PyTorch's allocator keeps the count."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, torch.get_device_module(device)
        if not hasattr(self._backend, "max_memory_allocated"):
            raise ValueError(f"PyTorch does not record the peak memory of {device}. Pass a number as the budget.")

    def allowed(self, asked: int | None) -> int:
        free, total = self._backend.mem_get_info(self._device)
        can_give = free + self._backend.memory_reserved(self._device)
        if self._device.type == "cuda":
            can_give = min(can_give, total * torch.cuda.get_per_process_memory_fraction(self._device.index))
        if asked is not None and asked <= can_give:
            return asked
        safe = int(_USABLE * can_give - min(_LIBRARIES, can_give / 10))
        if asked is not None:  # a trial holds no optimiser state, so it would pass where the run would not
            amounts = map(in_words, (asked, can_give, safe))
            _log.warning("memory is %s, and the GPU can give only %s. The budget is found for %s.", *amounts)
        return safe

    def in_use(self) -> int:
        return int(self._backend.memory_allocated(self._device))

    def peak_of(self, work: Callable[[], object]) -> int:
        self._backend.reset_peak_memory_stats(self._device)
        try:
            work()
            return int(self._backend.max_memory_allocated(self._device))
        finally:
            self._backend.empty_cache()  # blocks of a trial's shapes would only split the memory


class _CpuMeter:
    """Nothing keeps a count. So it adds up the tensors that are alive, and then follows the profiler's record."""

    def __init__(self, alive: Alive) -> None:
        gradients = [tensor.grad for tensor in alive.trainable() if tensor.grad is not None]
        self._in_use = _storage_bytes([*alive.tensors, *gradients]) + _bucket_bytes(alive.modules)

    def allowed(self, asked: int | None) -> int:
        if asked is not None:
            return asked
        raise ValueError(
            "A CPU has no memory of its own to find a budget from. Say how much the tensors may take, as in "
            'memory="8GiB" (--memory 8GiB for a command), or pass a number as the budget.'
        )

    def in_use(self) -> int:
        return self._in_use

    def peak_of(self, work: Callable[[], object]) -> int:
        profile = torch.autograd.profiler.profile(profile_memory=True)
        _silently(profile.__enter__)
        try:
            work()
        finally:
            _silently(lambda: profile.__exit__(None, None, None))
        record: Any = profile.kineto_results
        changes = sorted((event.start_ns(), event.nbytes()) for event in record.events() if event.nbytes())
        totals = self._in_use + np.cumsum([0, *(change for _, change in changes)])
        self._in_use = int(totals[-1])
        return int(totals.max())


def _silently(switch: Callable[[], object]) -> None:
    """The profiler prints a line on standard error whenever it starts or stops."""
    with Path(os.devnull).open("wb") as nowhere, redirected(2, nowhere.fileno()):
        switch()


def _storage_bytes(tensors: list[Tensor]) -> int:
    storages = {}
    for tensor in tensors:
        with suppress(RuntimeError):  # a wrapper, such as a DTensor, has no storage. Its parts are counted
            if tensor.is_cpu:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(nbytes for address, nbytes in storages.items() if address)


def _bucket_bytes(modules: list[nn.Module]) -> int:
    """Python does not see DDP's buckets."""
    wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
    return sum(weight.nbytes for wrapper in wrappers for weight in wrapper.parameters() if weight.requires_grad)
