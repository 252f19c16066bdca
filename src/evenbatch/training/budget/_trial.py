"""Run a step on trial, and say how much memory it will take in training."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from evenbatch._support.errors import is_out_of_memory
from evenbatch._support.keeping import keeping_buffers, keeping_gradients, keeping_random_state
from evenbatch.distributed._internal import gathered
from evenbatch.training._sharding import local
from evenbatch.training.budget._meters import Alive, Meter


class Trial(ExitStack):
    """Every figure is the largest of any rank, so all ranks choose the same next batch.

    `future` is the bytes that training will hold and the trial does not, such as the optimiser's state.
    """

    def __init__(
        self, step: Callable[[list[int]], object], meter: Meter, future: float, accumulates: bool, group: Any
    ) -> None:
        super().__init__()
        self._step, self._meter, self._future, self._accumulates, self._group = step, meter, future, accumulates, group
        self._parameters: list[Tensor] = []
        self._gradient_bytes = 0

    def isolate(self, alive: Alive, device: torch.device) -> None:
        """Until the trial ends, nothing that the step does to the model or the generators will last."""
        self._parameters = alive.trainable()
        self.enter_context(keeping_random_state(device))
        self.enter_context(keeping_gradients(self._parameters))
        self.enter_context(keeping_buffers(alive.modules))
        self.enter_context(_running_every_layer(alive.modules))
        self.enter_context(torch.enable_grad())
        self.enter_context(register_optimizer_step_pre_hook(_refuse_update))

    def peak_of(self, indices: list[int]) -> float:
        """Infinite if the device ran out of memory."""
        try:
            peak: float = self._meter.peak_of(lambda: self._run(indices))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            peak = math.inf
            if not self._accumulates:
                self._drop_gradients()
        return self._of_any_rank(peak + self._future)

    def idle(self) -> float:
        return self._of_any_rank(self._meter.in_use() + self._future)

    def before_update(self) -> float:
        """What is taken once the step's gradients are whole."""
        dropped = 0 if self._accumulates else self._gradient_bytes
        return self._of_any_rank(self._meter.in_use() + self._future + dropped)

    def _run(self, indices: list[int]) -> None:
        self._step(indices)
        if not self._accumulates:
            gradients: list[Any] = [parameter.grad for parameter in self._parameters]
            nbytes = sum(local(gradient).nbytes for gradient in gradients if _is_dense(gradient))
            self._gradient_bytes = max(self._gradient_bytes, nbytes)
            self._drop_gradients()

    def _drop_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _of_any_rank(self, nbytes: float) -> float:
        return max(gathered(nbytes, self._group))


def _refuse_update(*_: object) -> NoReturn:
    raise ValueError(
        "The step calls its optimiser, so finding the budget would train the model. Have it run only the forward and "
        "backward pass, and give find_budget the optimiser as optimizer=."
    )


def _is_dense(gradient: Any) -> bool:
    return gradient is not None and not gradient.is_sparse


@contextmanager
def _running_every_layer(modules: list[nn.Module]) -> Iterator[None]:
    """transformers' speech models skip layers at random, so a trial could pass where a step would not."""
    with ExitStack() as undo:
        for module in modules:
            for owner in (module, vars(module).get("config")):
                if isinstance(chance := getattr(owner, "__dict__", {}).get("layerdrop"), float) and chance:
                    undo.callback(setattr, owner, "layerdrop", chance)
                    setattr(owner, "layerdrop", 0.0)  # noqa: B010
        yield
