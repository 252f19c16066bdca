"""The training loop, from top to bottom."""

import hashlib
import json
import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from evenbatch._support.random import key_of
from evenbatch.distributed._internal import gathered, together
from evenbatch.planning._internal import options_among
from evenbatch.sampler import BatchSampler, MixtureSampler, Step
from evenbatch.sampler._internal import sizes_hash
from evenbatch.training._batches import loaded
from evenbatch.training._cost import cost_of
from evenbatch.training._devices import joined_on
from evenbatch.training._evaluate import evaluate
from evenbatch.training._progress import progress
from evenbatch.training._run import Run
from evenbatch.training._settings import Settings
from evenbatch.training._signals import deferred_signals
from evenbatch.training._sources import mixture_of, source_facts, source_tallies
from evenbatch.training._task import Task, digest_of
from evenbatch.training._update import Learner

_log = logging.getLogger("evenbatch")
_Sampler = BatchSampler | MixtureSampler
_Loading = tuple[list[int], Future[Any]]


@dataclass(frozen=True)
class Result:
    """Where a run ended. `samples` and `seconds` add up its steps, over all its resumes."""

    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    loss: float | None = None  # of the last step
    validation: dict[str, Any] | None = None
    best: dict[str, Any] | None = None  # with `keep_best`, the kept model's `step`, `merit` and `validation`
    sources: dict[str, Any] | None = None  # with `weights`, each one's `share`, `passes` and latest `loss`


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
        task: What to train on. Its model may have been through `fully_shard`.
        settings: How to train.
        validation: A task with the same model and other samples, to evaluate.
        optimizer: Replaces AdamW, with its `lr`, `warmup` and `weight_decay`.
        schedule: For that optimiser. It is stepped after each update.
    """
    if not len(task.sizes):
        raise ValueError("The task has no samples. Give it some to train on.")
    if validation is not None and validation.model is not task.model:
        raise ValueError("validation has a model of its own. Build it with the model that is trained.")
    if settings.keep_best and validation is None:
        raise ValueError("keep_best is set, and there is nothing to score the model on. Pass validation data.")
    if schedule is not None and optimizer is None:
        raise ValueError("schedule was given without its optimizer. Pass both.")
    device = joined_on(settings.device)
    own = {"layout": settings.layout or task.layout, "cost": settings.cost or cost_of(task)}
    options, mixed = options_among(vars(settings) | own), settings.weights is not None
    sampler = mixture_of(task, settings, options) if mixed else BatchSampler(task.sizes, **options, empty="filler")
    if not len(sampler):
        raise ValueError("Every sample is over the budget, and was dropped. Raise the budget.")
    judge = validation if settings.keep_best else None
    identity = _identity(task, judge, optimizer, schedule)

    with (
        Run(settings) as run,
        Learner(task, settings, device, optimizer, schedule) as learner,
        deferred_signals() as signals,
    ):
        if saved := run.open(identity):
            learner.restore(saved)
            sampler.load_state_dict(saved.state["sampler"])
            _log.info("Resuming %s after step %d.", settings.out, saved.state["result"]["steps"])
        described = {"identity": identity, "settings": {**asdict(settings), "ranks": sampler.ranks}}
        run.begin(described, saved, on_cpu=device.type == "cpu")
        result = Result(**saved.state["result"]) if saved else Result()
        result = result if settings.keep_best else replace(result, best=None)
        if _is_best(result):  # the run may have been killed between its checkpoint and its model
            _export(run, learner, task)

        total = _last_step(sampler, settings, result.steps)
        with progress("Training", result.steps, total) as advance:
            clock = time.perf_counter()
            for step, done in _steps(task, sampler, settings, result.steps, total):
                number, batches = result.steps + 1, together(partial(_tensors, step, run))
                tallies = partial(_tallies, task, step, signals, mixed)
                facts, (samples, size, stopping, *sums) = learner.update(batches, step.real, number, done, tallies)
                line = {"step": number, "epoch": _epoch(sampler), **facts, "samples": int(samples), "size": size}
                if isinstance(sampler, MixtureSampler):
                    line["sources"] = source_facts(sampler, sums)
                line["seconds"] = time.perf_counter() - clock
                if number == total or number % (settings.evaluate_every or total) == 0:
                    learner.share_buffers()
                    line |= _validated(validation, settings, number)
                run.log(line)
                result = _advanced(result, line, judge)
                advance(_status(line, task.unit))
                if stopping or number == total or number % settings.save_every == 0 or _is_best(result):
                    position = {"sampler": sampler.state_dict(), "result": asdict(result)}
                    run.save(number, learner.state_dict(number) | position)
                if _is_best(result):
                    _export(run, learner, task)
                if stopping and number < total:
                    break
                clock = time.perf_counter()
        if result.steps < total:
            _log.warning("Stopped after step %d.%s", result.steps, " Run it again to resume." * bool(settings.out))
            raise SystemExit(128 + max(gathered(max(signals, default=0))))
        learner.finish()
        if result.best is None:
            _export(run, learner, task)
    return result


def _identity(
    task: Task, judge: Task | None, optimizer: Optimizer | None, schedule: LRScheduler | None
) -> dict[str, Any]:
    shapes = sorted((name, tuple(tensor.shape), tensor.requires_grad) for name, tensor in task.model.named_parameters())
    return {
        **task.identity(),
        "sizes": sizes_hash(task.sizes)[:16],
        "parameters": hashlib.sha256(repr(shapes).encode()).hexdigest()[:16],
        "optimizer": None if optimizer is None else type(optimizer).__name__,
        "schedule": None if schedule is None else type(schedule).__name__,
        # Scores on other data cannot be compared with the best so far.
        **(
            {}
            if judge is None
            else {"validation": digest_of([dict(judge.identity()), np.asarray(judge.sizes).tolist()])}
        ),
    }


def _epoch(sampler: _Sampler) -> int:
    return sampler.epoch if isinstance(sampler, BatchSampler) else 0


def _last_step(sampler: _Sampler, settings: Settings, taken: int) -> int:
    later_epochs = math.inf if settings.epochs is None else settings.epochs - _epoch(sampler) - 1
    left = (sampler.remaining + later_epochs * len(sampler)) / settings.accumulate if later_epochs >= 0 else 0
    return int(max(taken, min(taken + left, settings.steps or math.inf)))


def _steps(
    task: Task, sampler: _Sampler, settings: Settings, taken: int, total: int
) -> Iterator[tuple[Step[_Loading], tuple[float, float]]]:
    """Yield each step that is left, with the share of the run that is over before and after it.

    That share is counted in epochs where it can be, so the learning rate does not jump when the ranks change.
    """
    per_epoch = len(sampler) // settings.accumulate

    def share(steps: int, position: int) -> float:
        return min(max(steps / (settings.steps or math.inf), position / (per_epoch * (settings.epochs or math.inf))), 1)

    while taken < total:
        position = (_epoch(sampler) + 1) * per_epoch - sampler.remaining // settings.accumulate
        for step in sampler.steps(loaded(task, sampler, key_of(settings.seed, _epoch(sampler)))):
            yield step, (share(taken, position), share(taken + 1, position + 1))
            taken, position = taken + 1, position + 1
            if taken == total:
                return
        if isinstance(sampler, MixtureSampler):
            return
        sampler.set_epoch(sampler.epoch + 1)


def _tensors(step: Step[_Loading], run: Run) -> list[Any]:
    run.check()
    return [loading.result() for _, loading in step.batches]


def _tallies(
    task: Task, step: Step[_Loading], signals: list[int], mixed: bool, losses: list[Tensor | None]
) -> list[float]:
    """This rank's samples, their summed size in the first dimension, its signals, and its sources' losses."""
    samples = [index for (indices, _), real in zip(step.batches, step.real, strict=True) if real for index in indices]
    by_source = source_tallies(task, [indices for indices, _ in step.batches], losses) if mixed else []
    return [len(samples), sum(float(np.ravel(task.sizes[index])[0]) for index in samples), len(signals), *by_source]


def _validated(validation: Task | None, settings: Settings, step: int) -> dict[str, Any]:
    if validation is None:
        return {}
    how = {name: getattr(settings, name) for name in ("max_samples", "device", "precision")}
    metric = evaluate(validation, settings.budget, **how)
    _log.info("Step %d, validation: %s", step, json.dumps(metric))
    return {"validation": metric}


def _advanced(result: Result, line: dict[str, Any], judge: Task | None) -> Result:
    """`judge` says which validation score is the best."""
    best, metric = result.best, line.get("validation")
    merit = None if judge is None or metric is None else judge.merit(metric)
    if merit is not None and merit > (best["merit"] if best else -math.inf):
        best = {"step": line["step"], "merit": float(merit), "validation": metric}
    samples, seconds = result.samples + line["samples"], result.seconds + line["seconds"]
    sources = line.get("sources")
    if sources and result.sources:  # a source that this step did not draw keeps its last loss
        before = {name: facts["loss"] for name, facts in result.sources.items()}
        sources = {
            name: own | {"loss": before.get(name)} if own["loss"] is None else own for name, own in sources.items()
        }
    metric = result.validation if metric is None else metric
    return Result(line["step"], samples, seconds, line["loss"], metric, best, sources)


def _is_best(result: Result) -> bool:
    return result.best is not None and result.best["step"] == result.steps


def _export(run: Run, learner: Learner, task: Task) -> None:
    if run.folder is not None:
        with learner.whole(run.folder):
            run.export(task.export)


def _status(line: dict[str, Any], unit: str) -> str:
    loss = "no targets" if line["loss"] is None else f"loss {line['loss']:.4f}"
    return f"{loss}, {line['samples' if unit == 'samples' else 'size'] / line['seconds']:,.1f} {unit}/s"
