"""One optimiser update, from one step's batches."""

import math
import random
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from evenbatch._support.random import key_of
from evenbatch.distributed._internal import summed
from evenbatch.training._settings import Settings
from evenbatch.training._task import Task

_FLOOR = 0.1  # of the peak learning rate


class _Loss(nn.Module):
    """What DDP wraps, so that a task may call any part of its model."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model, self._task = task.model, task
        self.unused = nn.Parameter(torch.zeros(1))  # DDP looks for unused parameters, and complains if it finds none

    def forward(self, batch: Any) -> tuple[Tensor, float | Tensor]:
        return self._task.loss(batch)


class Learner:
    """A task's model with its optimiser and schedule."""

    def __init__(
        self,
        task: Task,
        settings: Settings,
        accelerator: Accelerator,
        optimizer: Optimizer | None,
        schedule: LRScheduler | None,
    ) -> None:
        if schedule is not None and optimizer is None:
            raise ValueError("schedule was given without its optimizer. Pass both.")
        self._model, self._settings, self._accelerator = task.model, settings, accelerator
        self._loss = accelerator.prepare_model(_Loss(task).train())
        self._parameters = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
        groups = [{"params": [p for p in self._parameters if (p.ndim > 1) == matrix]} for matrix in (True, False)]
        self._own, self._schedule = optimizer is None, schedule
        self._optimizer = optimizer or AdamW(groups, fused=True)
        task.model.zero_grad()

    def update(self, batches: list[Any], real: list[bool], step: int, done: tuple[float, float]) -> dict[str, Any]:
        """Take step number `step`. `done` is the share of the run that is over before it, and after it.

        The summed losses go backward as they are, and the gradient is divided by the step's targets afterwards.
        """
        accelerator, ranks = self._accelerator, self._accelerator.num_processes
        losses, counts = [], []
        for turn, (batch, counted) in enumerate(zip(batches, real, strict=True)):
            _seed(key_of(self._settings.seed, step, turn * ranks + accelerator.process_index), accelerator.device)
            with nullcontext() if turn == len(batches) - 1 else accelerator.no_sync(self._loss):
                loss, targets = self._loss(send_to_device(batch, accelerator.device))
                (loss * counted).backward()
            losses.append(loss.detach() * counted)
            counts.append(targets * counted)
        loss, targets = summed([sum(map(float, losses)), sum(map(float, counts))])

        if self._own:
            for group, decay in zip(self._optimizer.param_groups, (self._settings.weight_decay, 0.0), strict=True):
                group.update(lr=self._settings.lr * _share_of_peak(*done, self._settings.warmup), weight_decay=decay)
        facts = {"loss": None, "targets": targets, "lr": float(self._optimizer.param_groups[0]["lr"])}
        if targets:
            facts |= {"loss": loss / targets, "gradient_norm": self._descend(loss, ranks / targets, step)}
        self._model.zero_grad()
        return facts

    def _descend(self, loss: float, scale: float, step: int) -> float:
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm = float(nn.utils.get_total_norm(gradients)) * scale
        if not math.isfinite(loss + norm):
            raise _diverged("loss" if not math.isfinite(loss) else "gradient", step)
        torch._foreach_mul_(gradients, scale / max(1, norm / (self._settings.clip or math.inf)))
        self._optimizer.step()
        if self._schedule is not None:
            self._schedule.step()
        return norm

    def share_buffers(self) -> None:
        """Give every rank the first one's batch norm statistics, which are the ones that are saved."""
        if self._accelerator.num_processes > 1:
            for name, buffer in self._model.named_buffers():
                if name.endswith(("running_mean", "running_var")):
                    torch.distributed.broadcast(buffer, 0)

    def state_dict(self, step: int) -> dict[str, Any]:
        if not all(parameter.isfinite().all() for parameter in self._parameters):
            raise _diverged("model", step)
        return {
            "model": self._model.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "schedule": None if self._schedule is None else self._schedule.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._model.load_state_dict(state["model"])
        self._optimizer.load_state_dict(state["optimizer"])
        if self._schedule is not None:
            self._schedule.load_state_dict(state["schedule"])

    def identity(self) -> dict[str, str | None]:
        return {
            "optimizer": None if self._own else type(self._optimizer).__name__,
            "schedule": None if self._schedule is None else type(self._schedule).__name__,
        }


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
