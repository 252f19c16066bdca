"""Run a model over every sample once, on any number of ranks."""

from typing import Any

import torch
from accelerate.utils import send_to_device

from evenbatch._support.modes import evaluating
from evenbatch._support.types import Budget
from evenbatch.distributed._internal import gathered, together
from evenbatch.sampler import BatchSampler
from evenbatch.training._batches import loaded
from evenbatch.training._cost import cost_of
from evenbatch.training._devices import accelerator_on
from evenbatch.training._progress import progress
from evenbatch.training._task import Task


def evaluate(task: Task, budget: Budget, *, max_samples: int | None = None, device: str = "auto") -> dict[str, Any]:
    """Return the task's metric, with each sample counted once. Every rank must call it, and all get the result.

    A sample over the budget gets a batch of its own.
    """
    return task.metric(predictions(task, budget, max_samples, device))


def predictions(task: Task, budget: Budget, max_samples: int | None, device: str) -> list[Any]:
    accelerator = accelerator_on(device)
    sampler = BatchSampler(
        task.sizes,
        budget,
        layout=task.layout,
        cost=cost_of(task),
        max_samples=max_samples,
        shuffle=False,
        oversize="alone",
        empty="filler",
    )

    def own_share() -> dict[int, Any]:
        found: dict[int, Any] = {}
        with torch.no_grad(), accelerator.autocast(), progress("Evaluating", 0, len(sampler)) as advance:
            for indices, batch in loaded(task, sampler, None):  # a filler repeats a sample, under the same key
                results = task.predict(send_to_device(batch.result(), accelerator.device))
                found.update(zip(indices, results, strict=True))
                advance("")
        return found

    with evaluating(task.model.to(accelerator.device)):
        found = {index: result for share in gathered(together(own_share)) for index, result in share.items()}
    return [found[index] for index in range(len(task.sizes))]
