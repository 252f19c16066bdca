"""The training loop, from top to bottom."""

import json
import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from evenbatch._support.random import key_of
from evenbatch.distributed._internal import check_only_text, gathered, prepare_to_split, raise_on_all_ranks, splitting
from evenbatch.sampler import Step
from evenbatch.sampler._internal import IndexSampler
from evenbatch.training import _resume as resume
from evenbatch.training._batches import loaded, single_samples
from evenbatch.training._checkpoint import Checkpoint
from evenbatch.training._devices import joined_on
from evenbatch.training._evaluate import predictions
from evenbatch.training._held_out import overlap_of, without
from evenbatch.training._identity import as_stored, identity_of, validation_identity
from evenbatch.training._progress import progress
from evenbatch.training._record import Record
from evenbatch.training._result import Result, after_step, is_best, with_best
from evenbatch.training._run import Run
from evenbatch.training._sampling import check_layout, check_sizes, sampler_of
from evenbatch.training._schedule import RunPosition
from evenbatch.training._settings import Settings
from evenbatch.training._signals import deferred_signals
from evenbatch.training._sources import source_metrics, source_tallies
from evenbatch.training._task import Task
from evenbatch.training._update import BatchLoss, Learner
from evenbatch.training.budget._internal import explaining_out_of_memory

_log = logging.getLogger("evenbatch")
_Loading = tuple[list[int], Future[Any]]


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
        validation: A task with the same model, to evaluate. Its samples are left out of training, by `sample_key`.
        optimizer: Replaces AdamW, with its `lr`, `lr_schedule`, `warmup` and `weight_decay`.
        schedule: For that optimiser. It is stepped after each update.
    """
    check_sizes(task)
    if validation is not None and validation.model is not task.model:
        raise ValueError("validation has a model of its own. Build it with the model that is trained.")
    if settings.keep_best and validation is None:
        raise ValueError("keep_best is set, and there is nothing to score the model on. Pass validation data.")
    if schedule is not None and optimizer is None:
        raise ValueError("schedule was given without its optimizer. Pass both.")
    check_layout(task, settings)
    if settings.evaluate_every and validation is None:
        _log.warning("evaluate_every is set, and there is no validation data, so nothing will be scored.")
    device = joined_on(settings.device)

    with Run(settings) as run:
        stored, overlap = run.stored(), overlap_of(task, validation)
        identity = {} if run.folder is None else identity_of(task, run.folder, optimizer, schedule)
        record = Record(identity, {}, held_out=overlap)
        if stored is not None:
            record = resume.resumed_record(stored, record, settings)
        task = without(task, record.held_out or ())
        also_trained_on = len(overlap) if record.held_out is None else 0

        with Learner(task, settings, device, optimizer, schedule) as learner, deferred_signals() as signals:
            sampler, record = sampler_of(task, settings, learner, record)
            if settings.context_parallel != 1:
                prepare_to_split(task.model, sampler)  # type: ignore[arg-type]  # it refuses a mixture
                raise_on_all_ranks(partial(check_only_text, task.model, single_samples(task)))
                learner.enter_context(splitting(task.model))
            learner.replicate()
            budget = record.found_budget or settings.budget
            keeps_best = settings.keep_best or record.settings.get("keep_best")
            judge = validation if keeps_best else None
            loop = _Loop(task, settings, budget, sampler, learner, run, signals, validation, judge, also_trained_on)
            return loop.train(loop.begin(record, run.open(stored)))


@dataclass(frozen=True)
class _Loop:
    task: Task
    settings: Settings
    budget: Any  # a number, where the settings say "auto"
    sampler: IndexSampler[Any]
    learner: Learner
    run: Run
    signals: list[int]
    validation: Task | None
    judge: Task | None  # the validation task, if the run keeps its best model
    also_trained_on: int  # validation samples that a run from before format 3 has trained on from its start

    def begin(self, record: Record, saved: Checkpoint | None) -> Result:
        """Go to where the run has got to. Whatever it cannot follow is refused before its folder changes."""
        settings, result = self.settings, Result(held_out=len(record.held_out or ()) or None)
        if saved is not None:
            result = resume.resumed_result(saved, record, settings, self.validation)
            self.learner.restore(saved)
            self.sampler.load_state_dict(saved.state["sampler"])
            resume.check_not_shortened(settings, "epochs", self.sampler.epoch + 1)
        is_finished = result.steps == _last_step(self.sampler, settings, result.steps)
        starts_keeping_best = self.judge is not None and not record.settings.get("keep_best")
        if is_finished:
            resume.check_same_training(record, self._described(), settings)
        else:
            resume.check_can_keep_best(result, self.validation, settings)
            record = resume.with_settings(record, self._described(), result.steps)
        self.run.begin(record, saved, is_finished, on_cpu=self.learner.device.type == "cpu")

        if result.held_out:
            _log.info("%d samples are left out of training, as they are validation samples.", result.held_out)
        if saved is not None:
            _log.info("Resuming %s after step %d.", settings.out, result.steps)
            if is_finished or starts_keeping_best:
                scores = result.validation or self._scores(result.steps)
                result = with_best(replace(result, validation=scores), self.judge)
        if is_best(result) and not self.run.has_model(result.steps):  # as when it was killed after its checkpoint
            self._export(result.steps)
        return result

    def train(self, result: Result) -> Result:
        settings, first = self.settings, result.steps
        total = _last_step(self.sampler, settings, first)
        with progress("Training", first, total) as advance:
            clock = time.perf_counter()
            for step, position in _steps(self.task, self.sampler, settings, first, total):
                number = position.step
                line, stopping = self._update(step, position)
                line["seconds"] = time.perf_counter() - clock
                if number == total or number % (settings.evaluate_every or total) == 0:
                    self.learner.share_buffers()
                    if self.validation is not None:
                        line["validation"] = self._scores(number)
                self.run.log(line)
                result = with_best(after_step(result, line), self.judge)
                advance(_status(line, self.task.unit))
                if stopping or number == total or number % settings.save_every == 0 or is_best(result):
                    self._save(result)
                if is_best(result):
                    self._export(number)
                if stopping and number < total:
                    break
                clock = time.perf_counter()
        if result.steps < total:
            _log.warning("Stopped after step %d.%s", result.steps, " Run it again to resume." * bool(settings.out))
            raise SystemExit(128 + max(gathered(max(self.signals, default=0))))
        self.learner.finish()
        if result.best is None and (first < total or not self.run.has_model(total)):
            self._export(total)
        return result

    def _update(self, step: Step[_Loading], position: RunPosition) -> tuple[dict[str, Any], bool]:
        """Return the step's line of the metrics, and whether any rank has been told to stop."""
        losses = self._backward(step, position.step)
        tallies = [*_samples_and_size(self.task, step), len(self.signals)]
        if not self.sampler.has_epochs:
            batches = [indices for indices, _ in step.batches]
            tallies += source_tallies(self.task, batches, [loss.sample_losses for loss in losses])
        sums = self.learner.sum_over_ranks(losses, tallies)
        metrics = self.learner.update(sums, step.loss_scale(sums.targets, summed=True), position)

        samples, size, signals, *by_source = sums.tallies
        line = {"step": position.step, "epoch": self.sampler.epoch, **metrics, "samples": int(samples), "size": size}
        if by_source:
            line["sources"] = source_metrics(self.sampler, by_source)
        return line, bool(signals)

    def _backward(self, step: Step[_Loading], number: int) -> list[BatchLoss]:
        batches = raise_on_all_ranks(partial(_tensors, step, self.run))
        losses = []
        for turn, (batch, real) in enumerate(zip(batches, step.real, strict=True)):
            self.learner.seed(number, turn * self.sampler.ranks + self.sampler.rank)
            indices, _ = step.batches[turn]
            with explaining_out_of_memory(partial(np.take, self.task.sizes, indices, axis=0), self.budget):
                losses.append(self.learner.backward(batch, real=real, is_last=turn == len(batches) - 1))
        return losses

    def _scores(self, step: int) -> dict[str, Any] | None:
        if self.validation is None:
            return None
        how = {
            name: getattr(self.settings, name) for name in ("max_samples", "device", "precision", "context_parallel")
        }
        metric = self.validation.metric(predictions(self.validation, self.budget, **how))
        if self.also_trained_on:
            metric = metric | {"also_trained_on": self.also_trained_on}
        _log.info("Step %d, validation: %s", step, json.dumps(metric))
        return metric

    def _described(self) -> dict[str, Any]:
        in_effect = {"keep_best": self.judge is not None, "optimizer": self.learner.hyperparameters()}
        return as_stored(asdict(self.settings) | in_effect | {"ranks": self.sampler.ranks})

    @cached_property
    def _validation_identity(self) -> dict[str, Any] | None:
        return None if self.validation is None or self.run.folder is None else validation_identity(self.validation)

    def _save(self, result: Result) -> None:
        state = self.learner.state_dict(result.steps) | {"sampler": self.sampler.state_dict()}
        self.run.save(result.steps, state | {"result": asdict(result), "validation": self._validation_identity})

    def _export(self, step: int) -> None:
        if self.run.folder is not None:
            with self.learner.whole(self.run.folder):
                self.run.export(step, self.task.export)


def _last_step(sampler: IndexSampler[Any], settings: Settings, taken: int) -> int:
    later_epochs = math.inf if settings.epochs is None else settings.epochs - sampler.epoch - 1
    left = (sampler.remaining + later_epochs * len(sampler)) / sampler.accumulate if later_epochs >= 0 else 0
    return int(max(taken, min(taken + left, settings.steps or math.inf)))


def _steps(
    task: Task, sampler: IndexSampler[Any], settings: Settings, taken: int, total: int
) -> Iterator[tuple[Step[_Loading], RunPosition]]:
    """Yield each step that is left, with the share of the run that is over before and after it.

    That share is counted in epochs where it can be, so the learning rate does not jump when the ranks change.
    """
    per_epoch = len(sampler) // sampler.accumulate

    def share(steps: int, position: int) -> float:
        return min(max(steps / (settings.steps or math.inf), position / (per_epoch * (settings.epochs or math.inf))), 1)

    while taken < total:
        position = (sampler.epoch + 1) * per_epoch - sampler.remaining // sampler.accumulate
        for step in sampler.steps(loaded(task, sampler, partial(_batch_key, sampler, settings, taken))):
            yield step, RunPosition(taken + 1, total, share(taken, position), share(taken + 1, position + 1))
            taken, position = taken + 1, position + 1
            if taken == total:
                return
        if not sampler.has_epochs:
            return
        sampler.set_epoch(sampler.epoch + 1)


def _batch_key(sampler: IndexSampler[Any], settings: Settings, taken: int, number: int, indices: list[int]) -> int:
    """What seeds a batch's `rng`. It is this rank's batch `number` after `taken` steps."""
    if sampler.has_epochs:
        return key_of(key_of(settings.seed, sampler.epoch), indices[0])
    steps, turn = divmod(number, sampler.accumulate)  # a mixture has no epochs, and serves a sample in many passes
    return key_of(key_of(settings.seed, taken + steps, turn * sampler.ranks + sampler.rank), indices[0])


def _tensors(step: Step[_Loading], run: Run) -> list[Any]:
    run.check()
    return [loading.result() for _, loading in step.batches]


def _samples_and_size(task: Task, step: Step[_Loading]) -> tuple[int, float]:
    """This rank's count of samples, and their summed size in the first dimension."""
    samples = [index for (indices, _), real in zip(step.batches, step.real, strict=True) if real for index in indices]
    return len(samples), sum(float(np.ravel(task.sizes[index])[0]) for index in samples)


def _status(line: dict[str, Any], unit: str) -> str:
    loss = "no targets" if line["loss"] is None else f"loss {line['loss']:.4f}"
    return f"{loss}, {line['samples' if unit == 'samples' else 'size'] / line['seconds']:,.1f} {unit}/s"
