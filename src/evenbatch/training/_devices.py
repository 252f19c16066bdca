"""Choose the device, and join the processes that `torchrun` started."""

import os
import re

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType


def accelerator_on(device: str) -> Accelerator:
    """On CPUs that is Gloo and float32. On CUDA it is NCCL, and bf16 autocast where the GPU has it."""
    device = str(device).lower()
    if not (named := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device)):
        raise ValueError(f"device is {device!r}. Pass auto, cpu, cuda or cuda:N.")
    cuda = device.startswith("cuda") or (device == "auto" and torch.cuda.is_available())
    if cuda and int(named[1] or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device}, but PyTorch sees {torch.cuda.device_count()} GPUs. Pass cpu or auto.")
    if named[1]:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ValueError(f"device is {device}, which all the processes would share. Pass cuda.")
        torch.cuda.set_device(int(named[1]))
    accelerator = Accelerator(
        cpu=not cuda,
        mixed_precision="bf16" if cuda and torch.cuda.is_bf16_supported(including_emulation=False) else "no",
        # Layer drop, and heads that a task does not use, leave parameters without a gradient.
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True, gradient_as_bucket_view=True)],
    )
    if accelerator.distributed_type not in (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU):
        raise ValueError(f"Accelerate is set up for {accelerator.distributed_type.value}. Launch with plain torchrun.")
    return accelerator
