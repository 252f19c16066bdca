"""The training loop, from top to bottom."""

import hashlib
import json
import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from evenbatch._support.random import key_of
from evenbatch.distributed._internal import gathered, summed, together
from evenbatch.planning._internal import options_among
from evenbatch.sampler import BatchSampler, Step
from evenbatch.sampler._internal import sizes_hash
from evenbatch.training._batches import loaded
from evenbatch.training._cost import cost_of
from evenbatch.training._devices import accelerator_on
from evenbatch.training._evaluate import evaluate
from evenbatch.training._progress import progress
from evenbatch.training._run import Run
from evenbatch.training._settings import Settings
from evenbatch.training._signals import deferred_signals
from evenbatch.training._task import Task
from evenbatch.training._update import Learner

_log = logging.getLogger("evenbatch")
_Loading = tuple[list[int], Future[Any]]


@dataclass(frozen=True)
class Result:
    """Where a run ended. `samples` and `seconds` add up its steps, over all its resumes."""

    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    loss: float | None = None  # of the last step
    validation: dict[str, Any] | None = None


def fit(
    task: Task,
    settings: Settings,
    *,
    validation: Task | None = None,
    optimizer: Optimizer | None = None,
    schedule: LRScheduler | None = None,
) -> Result:
    """Train the task's model in place, resuming from `settings.out`. Under `torchrun`, every process calls it.

    On SIGTERM or Ctrl-C it finishes the step, saves, and raises `SystemExit`. It seeds the global random generators.

    Args:
        task: What to train on.
        settings: How to train.
        validation: A task with the same model and other samples, to evaluate.
        optimizer: Replaces AdamW, with its `lr`, `warmup` and `weight_decay`.
        schedule: For that optimiser. It is stepped after each update.
    """
    if not len(task.sizes):
        raise ValueError("The task has no samples. Give it some to train on.")
    if validation is not None and validation.model is not task.model:
        raise ValueError("validation has a model of its own. Build it with the model that is trained.")
    accelerator = accelerator_on(settings.device)
    own = {"layout": settings.layout or task.layout, "cost": settings.cost or cost_of(task)}
    sampler = BatchSampler(task.sizes, **options_among(vars(settings) | own), empty="filler")
    if not len(sampler):
        raise ValueError("Every sample is over the budget, and was dropped. Raise the budget.")
    learner = Learner(task, settings, accelerator, optimizer, schedule)
    identity = {**task.identity(), **_shapes(task, sampler), **learner.identity()}

    with Run(None if settings.out is None else Path(settings.out)) as run, deferred_signals() as signals:
        result = _resume(run, identity, settings, sampler, learner)
        total, stop = _last_step(sampler, settings, result.steps), 0
        with progress("Training", result.steps, total) as advance:
            clock = time.perf_counter()
            for step, done in _steps(task, sampler, settings, result.steps, total):
                number = result.steps + 1
                batches = together(partial(_tensors, step))
                line = {"step": number, "epoch": sampler.epoch, **learner.update(batches, step.real, number, done)}
                samples, size, stopping = summed([*_served(task, step), len(signals)])
                line |= {"samples": int(samples), "size": size, "seconds": time.perf_counter() - clock}
                if due := number == total or number % (settings.evaluate_every or total) == 0:
                    learner.share_buffers()
                if due and validation is not None:
                    limits = {"max_samples": settings.max_samples, "device": settings.device}
                    line["validation"] = evaluate(validation, settings.budget, **limits)  # type: ignore[arg-type]
                    _log.info("Step %d, validation: %s", number, json.dumps(line["validation"]))
                run.log(line)
                result = _advanced(result, line)
                advance(_status(line, task.unit))
                if stopping or number == total or number % settings.save_every == 0:
                    run.save({**learner.state_dict(number), "sampler": sampler.state_dict(), "result": asdict(result)})
                if stopping and number < total:
                    stop = max(gathered(max(signals, default=0)))
                    break
                clock = time.perf_counter()
        if stop:
            _log.warning("Stopped after step %d.%s", result.steps, " Run it again to resume." * bool(settings.out))
            raise SystemExit(128 + stop)
        run.export(task.export)
    return result


def _shapes(task: Task, sampler: BatchSampler) -> dict[str, str]:
    shapes = sorted((name, tuple(tensor.shape), tensor.requires_grad) for name, tensor in task.model.named_parameters())
    return {
        "sizes": sizes_hash(sampler)[:16],
        "parameters": hashlib.sha256(repr(shapes).encode()).hexdigest()[:16],
    }


def _resume(run: Run, identity: dict[str, Any], settings: Settings, sampler: BatchSampler, learner: Learner) -> Result:
    saved = run.open(identity)
    if saved is not None:
        learner.load_state_dict(saved)
        sampler.load_state_dict(saved["sampler"])
        _log.info("Resuming %s after step %d.", settings.out, saved["result"]["steps"])
    run.begin(identity, {**asdict(settings), "ranks": sampler.ranks}, saved)
    return Result() if saved is None else Result(**saved["result"])


def _last_step(sampler: BatchSampler, settings: Settings, taken: int) -> int:
    later_epochs = math.inf if settings.epochs is None else settings.epochs - sampler.epoch - 1
    left = (sampler.remaining + later_epochs * len(sampler)) / settings.accumulate if later_epochs >= 0 else 0
    return int(max(taken, min(taken + left, settings.steps or math.inf)))


def _steps(
    task: Task, sampler: BatchSampler, settings: Settings, taken: int, total: int
) -> Iterator[tuple[Step[_Loading], tuple[float, float]]]:
    """Yield each step that is left, with the share of the run that is over before and after it.

    That share is counted in epochs where it can be, so the learning rate does not jump when the ranks change.
    """
    per_epoch = len(sampler) // settings.accumulate

    def share(steps: int, position: int) -> float:
        return min(max(steps / (settings.steps or math.inf), position / (per_epoch * (settings.epochs or math.inf))), 1)

    while taken < total:
        position = (sampler.epoch + 1) * per_epoch - sampler.remaining // settings.accumulate
        for step in sampler.steps(loaded(task, sampler, key_of(settings.seed, sampler.epoch))):
            yield step, (share(taken, position), share(taken + 1, position + 1))
            taken, position = taken + 1, position + 1
            if taken == total:
                return
        sampler.set_epoch(sampler.epoch + 1)


def _tensors(step: Step[_Loading]) -> list[Any]:
    return [loading.result() for _, loading in step.batches]


def _served(task: Task, step: Step[_Loading]) -> tuple[int, float]:
    """This rank's count of samples, and the sum of their sizes in the first dimension."""
    samples = [index for (indices, _), real in zip(step.batches, step.real, strict=True) if real for index in indices]
    return len(samples), sum(float(np.ravel(task.sizes[index])[0]) for index in samples)


def _advanced(result: Result, line: dict[str, Any]) -> Result:
    samples, seconds = result.samples + line["samples"], result.seconds + line["seconds"]
    return Result(line["step"], samples, seconds, line["loss"], line.get("validation", result.validation))


def _status(line: dict[str, Any], unit: str) -> str:
    loss = "no targets" if line["loss"] is None else f"loss {line['loss']:.4f}"
    return f"{loss}, {line['samples' if unit == 'samples' else 'size'] / line['seconds']:,.1f} {unit}/s"
