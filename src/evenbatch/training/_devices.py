"""Choose the device and the precision, and join the processes that `torchrun` started."""

import logging
import os
import re
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from evenbatch._support.checks import one_of
from evenbatch._support.files import redirected
from evenbatch._support.launch import check_can_join, check_is_alone

PRECISIONS = ("auto", "fp32", "bf16")
_log = logging.getLogger("evenbatch")


def device_named(name: str) -> torch.device:
    """Under `torchrun`, "cuda" is this process's own GPU."""
    name = str(name).lower()
    if not (named := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name)):
        raise ValueError(f"device is {name!r}. Pass auto, cpu, cuda or cuda:N.")
    if name == "cpu":
        return torch.device("cpu")
    if name == "auto" and not torch.cuda.is_available():
        _say_if_an_accelerator_is_idle()
        return torch.device("cpu")
    if int(named[1] or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device is {name}, but PyTorch sees {count} GPUs. Pass cpu or auto.")
    if not _is_launched():
        return torch.device("cuda", int(named[1] or torch.cuda.current_device()))
    if named[1]:
        raise ValueError(f"device is {name}, which all the processes would share. Pass cuda.")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % count)


def joined_on(name: str, timeout: timedelta | None = None) -> torch.device:
    """The device, after joining the other processes, if there are any: by Gloo on CPUs, and by NCCL on CUDA."""
    if not dist.is_initialized():
        check_is_alone()
    device = device_named(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if _is_launched() and not dist.is_initialized():
        check_can_join()
        with redirected(1, 2):  # Gloo greets on standard output in some releases, which would spoil a command's JSON
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
    return device


def is_bf16(device: torch.device, precision: str) -> bool:
    able = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if one_of("precision", precision, PRECISIONS) == "bf16" and device.type == "cuda" and not able:
        raise ValueError("precision is 'bf16', which this GPU lacks. Pass 'fp32'.")
    return precision == "bf16" or (precision == "auto" and able)


def autocast(device: torch.device, precision: str = "auto") -> AbstractContextManager[object]:
    """With "auto", that is bf16 on a GPU that has it, and otherwise float32."""
    return torch.autocast(device.type, torch.bfloat16) if is_bf16(device, precision) else nullcontext()


@cache
def _say_if_an_accelerator_is_idle() -> None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and accelerator.type != "cuda":
        _log.warning(
            "This runs on the CPU. evenbatch's own loop uses CUDA and ROCm GPUs, and not %s.", accelerator.type
        )


def _is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE") or 1) > 1
