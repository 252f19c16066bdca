"""Run a model over every sample once, on any number of ranks."""

from typing import Any

import torch
from accelerate.utils import send_to_device

from evenbatch._support.modes import evaluating, without_cudnn_attention
from evenbatch._support.types import Budget
from evenbatch.distributed._internal import gathered, raise_on_all_ranks, splits_samples
from evenbatch.planning._internal import ContextParallel
from evenbatch.sampler import BatchSampler
from evenbatch.training._batches import loaded
from evenbatch.training._cost import cost_of
from evenbatch.training._devices import autocast, joined_on
from evenbatch.training._progress import progress
from evenbatch.training._sharding import call_sharded, is_sharded, reshard
from evenbatch.training._task import Task


def evaluate(
    task: Task, budget: Budget, *, max_samples: int | None = None, device: str = "auto", precision: str = "auto"
) -> dict[str, Any]:
    """Return the task's metric, with each sample counted once. Every rank must call it, and all get the result.

    A sample over the budget gets a batch of its own.
    """
    return task.metric(predictions(task, budget, max_samples, device, precision))


def predictions(
    task: Task,
    budget: Budget,
    max_samples: int | None,
    device: str,
    precision: str = "auto",
    context_parallel: ContextParallel = 1,
) -> list[Any]:
    target, sharded = joined_on(device), is_sharded(task.model)
    ranks_meet = sharded or splits_samples(task.model)  # in every batch
    sampler = BatchSampler(
        task.sizes,
        budget,
        layout=task.layout,
        cost=cost_of(task),
        max_samples=max_samples,
        shuffle=False,
        oversize="alone",
        empty="filler",
        context_parallel=context_parallel,
    )

    def predict_share() -> dict[int, Any]:
        predicted: dict[int, Any] = {}
        with torch.no_grad(), autocast(target, precision), progress("Evaluating", 0, len(sampler)) as advance:
            for indices, batch in loaded(task, sampler, None):  # a filler repeats a sample, under the same key
                tensors = send_to_device(raise_on_all_ranks(batch.result) if ranks_meet else batch.result(), target)
                results = call_sharded(task.model, task.predict, tensors) if sharded else task.predict(tensors)
                predicted.update(zip(indices, results, strict=True))
                advance("")
        return predicted

    with evaluating(task.model if sharded else task.model.to(target)), without_cudnn_attention():
        shares = gathered(predict_share() if ranks_meet else raise_on_all_ranks(predict_share))
    reshard(task.model)
    by_index = {index: result for share in shares for index, result in share.items()}
    return [by_index[index] for index in range(len(task.sizes))]
