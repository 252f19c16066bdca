"""Put a task's model on its device, whole or sharded."""

import os
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from evenbatch.training._devices import is_bf16
from evenbatch.training._replicas import share_starting_weights
from evenbatch.training._settings import Settings
from evenbatch.training._sharding import average_every_gradient, is_sharded, shard
from evenbatch.training._task import Task


def place_model(task: Task, settings: Settings, device: torch.device, optimizer: Optimizer | None) -> bool:
    """Return whether the model is sharded, by us or by the caller."""
    model = task.model
    if settings.shard and not is_sharded(model):
        groups = [] if optimizer is None else _named_groups(optimizer, model)
        share_starting_weights(model, device)
        shard(model, task.blocks(), device, is_bf16(device, settings.precision))
        for group, names in groups:  # sharding replaces each parameter
            group["params"] = list(map(model.get_parameter, names))
    if not is_sharded(model):
        for plugin in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
            if os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true":
                raise ValueError(f"Accelerate is set up for {plugin}. Launch with plain torchrun, and pass shard.")
        model.to(device)
        return False
    if optimizer and not set(optimised_by(optimizer)) <= set(model.parameters()):
        raise ValueError("The optimizer has other parameters than the sharded model. Build it after fully_shard.")
    if (placed := next(model.parameters()).device).type != device.type:
        raise ValueError(f"The model is sharded on {placed}, and device is {device}. Pass device={placed.type!r}.")
    average_every_gradient(model, device)
    return True


def optimised_by(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _named_groups(optimizer: Optimizer, model: nn.Module) -> list[tuple[dict[str, Any], list[str]]]:
    """Each group, with its parameters' names."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    if optimizer.state or not set(optimised_by(optimizer)) <= names.keys():
        raise ValueError("The optimizer has state, or parameters that the model lacks. For shard, pass a new one.")
    return [(group, [names[parameter] for parameter in group["params"]]) for group in optimizer.param_groups]
