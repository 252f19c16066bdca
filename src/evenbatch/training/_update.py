"""One optimiser update, from one step's batches, in three parts.

1. `backward` runs each batch's summed loss backward, as it is.
2. `sum_over_ranks` adds up the loss, the targets and the gradient's norm, in one all-reduce.
3. `update` multiplies the gradient by the step's loss scale, clips it, and steps the optimiser.
"""

import math
import random
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from evenbatch._support.modes import without_cudnn_attention
from evenbatch._support.private_torch import multiply_all
from evenbatch._support.random import key_of
from evenbatch.distributed._internal import raise_on_all_ranks, rank_and_ranks, summed
from evenbatch.training._checkpoint import Checkpoint, KeyPath
from evenbatch.training._compile import compiled
from evenbatch.training._devices import autocast
from evenbatch.training._placement import optimised_by, place_model
from evenbatch.training._replicas import Replica
from evenbatch.training._schedule import RateSchedule, RunPosition
from evenbatch.training._settings import Settings
from evenbatch.training._sharding import call_sharded, copies_of, local, whole_on_first_rank
from evenbatch.training._task import Task


@dataclass(frozen=True)
class BatchLoss:
    """The numbers may still be on the device. A filler's are zero."""

    loss: Tensor
    targets: float | Tensor
    sample_losses: Tensor | None


@dataclass(frozen=True)
class StepSums:
    """Over all batches of all ranks."""

    loss: float
    targets: float
    gradient_norm: float  # before the loss scale
    tallies: list[float]  # the caller's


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
        self._task, self._model, self._settings, self.device = task, task.model, settings, device
        self._is_sharded = place_model(task, settings, device, optimizer)
        self.will_replicate = rank_and_ranks()[1] > 1 and not self._is_sharded
        self._parameters = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
        self._has_callers_optimizer = optimizer is not None
        self.optimizer = optimizer or _default_optimizer(self._parameters)
        self._callers_schedule = schedule
        self._rates = RateSchedule(settings.lr_schedule, settings.warmup)
        self._replica: Replica | None = None
        task.model.train().zero_grad()
        self.enter_context(without_cudnn_attention())

        self._task_loss = task.loss
        if settings.compile:
            self.enter_context(compiled(blocks := task.blocks()))
            self._task_loss = task.loss if blocks else torch.compile(task.loss, dynamic=True)

    def replicate(self) -> None:
        """From here on, a whole model's gradients are averaged over the ranks."""
        if self.will_replicate:
            self._replica = self.enter_context(Replica(self._model, self._loss))

    def backward(self, batch: Any, *, real: bool = True, is_last: bool = True) -> BatchLoss:
        """Add a batch's gradient. `is_last` says that it ends the step."""
        batch = send_to_device(batch, self.device)
        if self._replica:
            loss, targets = self._replica.backward(batch, real, is_last)
        else:
            loss, targets = call_sharded(self._model, self._loss, batch) if self._is_sharded else self._loss(batch)
            (loss * real).backward()
        return BatchLoss(loss.detach() * real, targets * real, self._task.sample_losses if real else None)

    def seed(self, step: int, slot: int) -> None:
        """Seeding each batch makes dropout the same after a resume, with no generator to save."""
        key = key_of(self._settings.seed, step, slot)
        random.seed(key)
        np.random.seed(key % 2**32)  # noqa: NPY002 - transformers masks speech with it
        torch.default_generator.manual_seed(key)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(key)

    def sum_over_ranks(self, batches: Sequence[BatchLoss], tallies: Sequence[float]) -> StepSums:
        """It also drops the gradient of a parameter that no rank used, so the optimiser passes over that."""
        rank_loss = sum(float(batch.loss) for batch in batches)
        rank_targets = sum(float(batch.targets) for batch in batches)
        rank_squares = float(nn.utils.get_total_norm(self._gradients())) ** 2 / copies_of(self._parameters[0])
        used = self._replica.used if self._replica else []

        loss, targets, squares, *rest = summed([rank_loss, rank_targets, rank_squares, *tallies, *used])
        summed_tallies, users = rest[: len(tallies)], rest[len(tallies) :]
        for parameter, count in zip(self._parameters, users, strict=False):
            if not count:
                parameter.grad = None
        return StepSums(loss, targets, math.sqrt(squares), summed_tallies)

    def update(self, sums: StepSums, loss_scale: float, position: RunPosition) -> dict[str, Any]:
        """Return the step's metrics. A step with no targets changes nothing."""
        if not self._has_callers_optimizer:
            self._set_rate_and_decay(position)
        metrics = {"loss": None, "targets": sums.targets, "lr": float(self.optimizer.param_groups[0]["lr"])}
        if sums.targets:
            norm = sums.gradient_norm * loss_scale
            if not math.isfinite(sums.loss):
                raise _diverged("loss", position.step)
            if not math.isfinite(norm):
                raise _diverged("gradient", position.step)
            over_clip = max(1, norm / (self._settings.clip or math.inf))
            multiply_all(self._gradients(), loss_scale / over_clip)
            self.optimizer.step()
            if self._callers_schedule is not None:
                self._callers_schedule.step()
            metrics |= {"loss": sums.loss / sums.targets, "gradient_norm": norm}
        self._model.zero_grad()
        return metrics

    def _set_rate_and_decay(self, position: RunPosition) -> None:
        lr = self._settings.lr * self._rates.share_of_peak(position)
        matrices, vectors = self.optimizer.param_groups
        matrices.update(lr=lr, weight_decay=self._settings.weight_decay)
        vectors.update(lr=lr, weight_decay=0.0)

    def _gradients(self) -> list[Tensor]:
        return [local(parameter.grad) for parameter in self._parameters if parameter.grad is not None]

    def _loss(self, batch: Any) -> tuple[Tensor, float | Tensor]:
        with autocast(self.device, self._settings.precision):
            return self._task_loss(batch)

    def share_buffers(self) -> None:
        """Give every rank the first one's batch norm statistics, which are the ones that are saved."""
        if rank_and_ranks()[1] > 1:
            for name, buffer in self._model.named_buffers():
                if name.endswith(("running_mean", "running_var")):
                    torch.distributed.broadcast(buffer, 0)

    def state_dict(self, step: int) -> dict[str, Any]:
        def check_finite() -> None:
            if not all(_is_finite(local(parameter).detach()) for parameter in self._parameters):
                raise _diverged("model", step)

        raise_on_all_ranks(check_finite)
        return {
            "model": self._stored_weights(),
            "optimizer": self.optimizer.state_dict(),
            "schedule": None if self._callers_schedule is None else self._callers_schedule.state_dict(),
            "is_warm": self._rates.is_warm,
        }

    def restore(self, saved: Checkpoint) -> None:
        weights, optimised = self._model.state_dict(), optimised_by(self.optimizer)
        stored_names = saved.state["model"].keys()
        for name in (stored_names - weights.keys()) | (self._stored_weights().keys() - stored_names):
            raise ValueError(f"{saved.path} is of another model: only one of them has {name}. Name a new folder.")

        def destination(keys: KeyPath, stored: Tensor) -> Tensor:
            if keys[0] == "model" and len(keys) == 2:
                return weights[keys[1]]
            parameter = optimised[keys[2]] if keys[:2] == ("optimizer", "state") and keys[-1] != "step" else None
            if parameter is not None and parameter.shape == stored.shape:
                return torch.empty_like(parameter, dtype=stored.dtype)  # sharded as the parameter is
            return torch.empty(stored.shape, dtype=stored.dtype)

        state = saved.read(destination)
        self._model.load_state_dict(weights | state["model"])
        wanted = self.hyperparameters() or ()
        self.optimizer.load_state_dict(state["optimizer"])
        for group, values in zip(self.optimizer.param_groups, wanted, strict=False):
            group.update(values)
        if self._callers_schedule is not None:
            self._callers_schedule.load_state_dict(state["schedule"])
        self._rates.is_warm = state.get("is_warm", False)

    def hyperparameters(self) -> list[dict[str, Any]] | None:
        """For each group of the caller's optimiser, the values that the caller sets, and that no schedule moves."""
        if not self._has_callers_optimizer:
            return None
        groups = []
        for group in self.optimizer.param_groups:
            names = ["weight_decay", "eps"]
            names += [] if "max_momentum" in group else ["momentum", "betas"]
            names += [] if self._callers_schedule else ["lr"]
            groups.append({name: group[name] for name in names if name in group})
        return groups

    def finish(self) -> None:
        """Free the state of our own optimiser, which makes room for exporting the model."""
        if not self._has_callers_optimizer:
            self.optimizer.state.clear()

    def whole(self, folder: Path) -> AbstractContextManager[None]:
        """A block in which the first rank can export the model."""
        return whole_on_first_rank(self._model, list(filter(self._is_stored, self._model.parameters())), folder)

    def _stored_weights(self) -> dict[str, Any]:
        """The model's state, with a tied weight once."""
        entries: dict[int | str, tuple[str, Any]] = {}
        for name, value in self._model.state_dict(keep_vars=True).items():
            if not isinstance(value, nn.Parameter) or self._is_stored(value):
                entries.setdefault(id(value) if isinstance(value, Tensor) else name, (name, value))
        return dict(entries.values())

    def _is_stored(self, parameter: nn.Parameter) -> bool:
        """The frozen weights under a PEFT adapter are loaded from where they came."""
        has_named_base = hasattr(self._model, "peft_config") and getattr(self._model, "name_or_path", None)
        return parameter.requires_grad or not has_named_base


def _default_optimizer(parameters: list[nn.Parameter]) -> AdamW:
    matrices = [parameter for parameter in parameters if parameter.ndim > 1]
    vectors = [parameter for parameter in parameters if parameter.ndim <= 1]
    return AdamW([{"params": matrices}, {"params": vectors}], fused=True)


def _is_finite(tensor: Tensor) -> bool:
    """A NaN reaches both extremes, which take one pass and no copy."""
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return not values.numel() or all(extreme.isfinite() for extreme in values.aminmax())


def _diverged(what: str, step: int) -> ValueError:
    return ValueError(
        f"The {what} is not finite at step {step}, so training stopped. The last checkpoint is untouched. Lower lr, "
        "and run it again."
    )
