"""One optimiser update, from one step's batches."""

import math
import os
import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from evenbatch._support.modes import without_cudnn_attention
from evenbatch._support.random import key_of
from evenbatch.distributed._internal import rank_and_ranks, summed, together
from evenbatch.training._checkpoint import Checkpoint, Place
from evenbatch.training._compile import compiled
from evenbatch.training._devices import autocast, is_bf16
from evenbatch.training._replicas import Replica, share_starting_weights
from evenbatch.training._settings import Settings
from evenbatch.training._sharding import (
    average_every_gradient,
    call_sharded,
    copies_of,
    is_sharded,
    local,
    shard,
    whole_on_first_rank,
)
from evenbatch.training._task import Task

_FLOOR = 0.1  # of the peak learning rate


class Learner(ExitStack):
    """A task's model on its device, with its optimiser and schedule."""

    def __init__(
        self,
        task: Task,
        settings: Settings,
        device: torch.device,
        optimizer: Optimizer | None,
        schedule: LRScheduler | None,
    ) -> None:
        super().__init__()
        self._task, self._model, self._settings, self._device = task, task.model, settings, device
        self._sharded = _place(task, settings, device, optimizer)
        self._parameters = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
        groups = [{"params": [p for p in self._parameters if (p.ndim > 1) == matrix]} for matrix in (True, False)]
        self._own, self._schedule = optimizer is None, schedule
        self._optimizer = optimizer or AdamW(groups, fused=True)
        task.model.train().zero_grad()
        self.enter_context(without_cudnn_attention())

        self._task_loss = task.loss
        if settings.compile:
            self.enter_context(compiled(blocks := task.blocks()))
            self._task_loss = task.loss if blocks else torch.compile(task.loss, dynamic=True)
        replicated = rank_and_ranks()[1] > 1 and not self._sharded
        self._replica = self.enter_context(Replica(task.model, self._loss)) if replicated else None

    def update(
        self,
        batches: list[Any],
        real: list[bool],
        step: int,
        done: tuple[float, float],
        tallies: Callable[[list[Tensor | None]], Sequence[float]],
        loss_scale: Callable[[float], float],
    ) -> tuple[dict[str, Any], list[float]]:
        """Take step number `step`. `done` is the share of the run that is over before it, and after it.

        The summed losses go backward as they are, and the gradient is multiplied afterwards by the `loss_scale` of all
        ranks' targets. The ranks meet once, and add up the caller's `tallies` too. Return the step's facts, and those
        sums.
        """
        (rank, ranks), losses, counts = rank_and_ranks(), [], []
        by_sample: list[Tensor | None] = []
        for turn, (batch, counted) in enumerate(zip(batches, real, strict=True)):
            _seed(key_of(self._settings.seed, step, turn * ranks + rank), self._device)
            loss, targets = self._backward(send_to_device(batch, self._device), counted, turn == len(batches) - 1)
            losses.append(loss.detach() * counted)
            counts.append(targets * counted)
            by_sample.append(self._task.sample_losses if counted else None)
        gradients = [local(parameter.grad) for parameter in self._parameters if parameter.grad is not None]
        squares = float(nn.utils.get_total_norm(gradients)) ** 2 / copies_of(self._parameters[0])
        own, used = tallies(by_sample), self._replica.used if self._replica else []
        loss, targets, squares, *sums = summed([sum(map(float, losses)), sum(map(float, counts)), squares, *own, *used])
        for parameter, users in zip(self._parameters, sums[len(own) :], strict=False):
            if not users:  # as on one process, the optimiser passes over a parameter that no batch used
                parameter.grad = None

        if self._own:
            for group, decay in zip(self._optimizer.param_groups, (self._settings.weight_decay, 0.0), strict=True):
                group.update(lr=self._settings.lr * _share_of_peak(*done, self._settings.warmup), weight_decay=decay)
        facts = {"loss": None, "targets": targets, "lr": float(self._optimizer.param_groups[0]["lr"])}
        scale = loss_scale(targets)
        if targets:
            norm = math.sqrt(squares) * scale
            if not math.isfinite(loss + norm):
                raise _diverged("loss" if not math.isfinite(loss) else "gradient", step)
            torch._foreach_mul_(gradients, scale / max(1, norm / (self._settings.clip or math.inf)))
            self._optimizer.step()
            if self._schedule is not None:
                self._schedule.step()
            facts |= {"loss": loss / targets, "gradient_norm": norm}
        self._model.zero_grad()
        return facts, sums[: len(own)]

    def _backward(self, batch: Any, weight: float, last: bool) -> tuple[Any, Any]:
        if self._replica:
            return self._replica.backward(batch, weight, last)
        loss, targets = call_sharded(self._model, self._loss, batch) if self._sharded else self._loss(batch)
        (loss * weight).backward()
        return loss, targets

    def _loss(self, batch: Any) -> tuple[Tensor, float | Tensor]:
        with autocast(self._device, self._settings.precision):
            return self._task_loss(batch)

    def share_buffers(self) -> None:
        """Give every rank the first one's batch norm statistics, which are the ones that are saved."""
        if rank_and_ranks()[1] > 1:
            for name, buffer in self._model.named_buffers():
                if name.endswith(("running_mean", "running_var")):
                    torch.distributed.broadcast(buffer, 0)

    def state_dict(self, step: int) -> dict[str, Any]:
        def check() -> None:
            # A NaN reaches both extremes, which take one pass and no copy.
            held = [local(parameter).detach() for parameter in self._parameters]
            real = [torch.view_as_real(one) if one.is_complex() else one for one in held if one.numel()]
            if not all(extreme.isfinite() for one in real for extreme in one.aminmax()):
                raise _diverged("model", step)

        together(check)
        return {
            "model": self._kept(),
            "optimizer": self._optimizer.state_dict(),
            "schedule": None if self._schedule is None else self._schedule.state_dict(),
        }

    def restore(self, saved: Checkpoint) -> None:
        weights = self._model.state_dict()
        optimised = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        for name in (saved.state["model"].keys() - weights.keys()) | (
            self._kept().keys() - saved.state["model"].keys()
        ):
            raise ValueError(f"{saved.path} is of another model: only one of them has {name}. Name a new folder.")

        def room_for(place: Place, stored: Tensor) -> Tensor:
            if place[0] == "model" and len(place) == 2:
                return weights[place[1]]
            parameter = optimised[place[2]] if place[:2] == ("optimizer", "state") and place[-1] != "step" else None
            if parameter is not None and parameter.shape == stored.shape:
                return torch.empty_like(parameter, dtype=stored.dtype)  # sharded as the parameter is
            return torch.empty(stored.shape, dtype=stored.dtype)

        state = saved.read(room_for)
        self._model.load_state_dict(weights | state["model"])
        wanted = self.hyperparameters() or ()
        self._optimizer.load_state_dict(state["optimizer"])
        for group, values in zip(self._optimizer.param_groups, wanted, strict=False):
            group.update(values)
        if self._schedule is not None:
            self._schedule.load_state_dict(state["schedule"])

    def hyperparameters(self) -> list[dict[str, Any]] | None:
        """For each group of the caller's optimiser, the values that the caller sets, and that no schedule moves."""
        if self._own:
            return None
        groups = []
        for group in self._optimizer.param_groups:
            names = ["weight_decay", "eps"]
            names += [] if "max_momentum" in group else ["momentum", "betas"]
            names += [] if self._schedule else ["lr"]
            groups.append({name: group[name] for name in names if name in group})
        return groups

    def finish(self) -> None:
        """Free the state of our own optimiser, which makes room for exporting the model."""
        if self._own:
            self._optimizer.state.clear()

    def whole(self, folder: Path) -> AbstractContextManager[None]:
        """A block in which the first rank can export the model."""
        return whole_on_first_rank(self._model, list(filter(self._is_own, self._model.parameters())), folder)

    def _kept(self) -> dict[str, Any]:
        """The model's state, with a tied weight once."""
        kept: dict[int | str, tuple[str, Any]] = {}
        for name, held in self._model.state_dict(keep_vars=True).items():
            if not isinstance(held, nn.Parameter) or self._is_own(held):
                kept.setdefault(id(held) if isinstance(held, Tensor) else name, (name, held))
        return dict(kept.values())

    def _is_own(self, parameter: nn.Parameter) -> bool:
        """The frozen weights under a PEFT adapter are loaded from where they came."""
        borrowed = hasattr(self._model, "peft_config") and getattr(self._model, "name_or_path", None)
        return parameter.requires_grad or not borrowed


def _place(task: Task, settings: Settings, device: torch.device, optimizer: Optimizer | None) -> bool:
    """Put the model on the device, and return whether it is sharded."""
    model = task.model
    if settings.shard and not is_sharded(model):
        groups = [] if optimizer is None else _names_in(optimizer, model)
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
    own = set(model.parameters())
    if optimizer and not all(parameter in own for group in optimizer.param_groups for parameter in group["params"]):
        raise ValueError("The optimizer has other parameters than the sharded model. Build it after fully_shard.")
    if (placed := next(model.parameters()).device).type != device.type:
        raise ValueError(f"The model is sharded on {placed}, and device is {device}. Pass device={placed.type!r}.")
    average_every_gradient(model, device)
    return True


def _names_in(optimizer: Optimizer, model: nn.Module) -> list[tuple[dict[str, Any], list[str]]]:
    """Each group, with its parameters' names."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    if optimizer.state or any(one not in names for group in optimizer.param_groups for one in group["params"]):
        raise ValueError("The optimizer has state, or parameters that the model lacks. For shard, pass a new one.")
    return [(group, [names[one] for one in group["params"]]) for group in optimizer.param_groups]


def _share_of_peak(before: float, after: float, warmup: float) -> float:
    if after < warmup:
        return after / warmup
    decayed = max(before - warmup, 0) / (1 - warmup or 1)
    return _FLOOR + (1 - _FLOOR) * (1 + math.cos(math.pi * decayed)) / 2


def _seed(key: int, device: torch.device) -> None:
    """Seeding each batch by its step and slot makes dropout the same after a resume, with no generator to save."""
    random.seed(key)
    np.random.seed(key % 2**32)  # noqa: NPY002 - transformers masks speech with it
    torch.default_generator.manual_seed(key)
    if device.type == "cuda":
        torch.cuda.manual_seed(key)


def _diverged(what: str, step: int) -> ValueError:
    return ValueError(
        f"The {what} is not finite at step {step}, so training stopped. The last checkpoint is untouched. Lower lr, "
        "and run it again."
    )
