"""A run's sampler, from its task and its settings."""

import logging
import math
from collections.abc import Sized
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from evenbatch.distributed._internal import raise_on_all_ranks, rank_and_ranks
from evenbatch.planning._internal import options_among, run_options
from evenbatch.sampler._internal import IndexSampler, sampler_for
from evenbatch.training._batches import LOADED_AHEAD, tensor_bytes
from evenbatch.training._cost import cost_of
from evenbatch.training._record import Record
from evenbatch.training._settings import Settings
from evenbatch.training._sources import sizes_by_source
from evenbatch.training._task import Task
from evenbatch.training._update import Learner
from evenbatch.training.budget._internal import find_budget

_log = logging.getLogger("evenbatch")
_SAME_BUDGET = 0.03  # Within this, a resume keeps the budget that was found before, and so the very same batches.
_FEW_STEPS = 20  # in an epoch


def check_sizes(task: Task) -> None:
    if not isinstance(getattr(task, "sizes", None), Sized):
        raise TypeError(
            "fit needs every sample's size beforehand, so it takes no stream. Give the task an array of sizes, or "
            "train on the stream with attach, prepare or evenbatch.Stream."
        )
    if not len(task.sizes):
        raise ValueError("The task has no samples. Give it some to train on.")


def check_layout(task: Task, settings: Settings) -> None:
    """A task that has not set its `layout` leaves it to the settings."""
    owners = (task, *(kind for kind in type(task).__mro__ if kind is not Task))
    says_it_pads = task.layout == "padded" and any("layout" in vars(owner) for owner in owners)
    if settings.layout == "packed" and says_it_pads:
        raise ValueError("layout is 'packed', and the task pads, so its batches would pass the budget. Leave it out.")


def sampler_of(task: Task, settings: Settings, learner: Learner, record: Record) -> tuple[IndexSampler[Any], Record]:
    """Return it, and the record with the size of its steps and any budget that was found."""
    if not settings.finds_budget:
        sampler, step_size = _planned(task, settings, settings.budget, record)
        return sampler, replace(record, step_size=step_size, found_budget=None)

    # Gradients that are kept between batches take room. A padded step may have several, so that it can be fair.
    may_accumulate = settings.accumulate > 1 or settings.step_budget is not None or _layout(task, settings) != "packed"
    for accumulates in (may_accumulate or learner.will_replicate, True):
        budget = _found_budget(task, settings, learner, accumulates)
        if record.found_budget and math.isclose(budget, record.found_budget, rel_tol=_SAME_BUDGET):
            budget = record.found_budget
        sampler, step_size = _planned(task, settings, budget, record)
        if accumulates or sampler.accumulate == 1:
            break
    steps = len(sampler) // sampler.accumulate
    if sampler.has_epochs and steps < _FEW_STEPS and settings.step_budget is None:
        _log.warning("An epoch has only %d steps, as each fills the memory. For more, pass a step budget.", steps)
    return sampler, replace(record, step_size=step_size, found_budget=budget)


def _planned(task: Task, settings: Settings, budget: Any, record: Record) -> tuple[IndexSampler[Any], dict[str, Any]]:
    decided = {"budget": budget, "layout": _layout(task, settings), "cost": settings.cost or cost_of(task)}
    options = options_among(vars(settings) | decided) | {"ranks": rank_and_ranks()[1]}
    options, step_size = run_options(options, _step_size_of(record), budget_found=settings.finds_budget)
    del options["ranks"]  # the sampler finds them, with its own rank
    if settings.weights is not None:
        of_mixtures = {name: getattr(settings, name) for name in ("steps", "weights", "by", "window", "max_passes")}
        return sampler_for(sizes_by_source(task), **options, **of_mixtures), step_size
    sampler = sampler_for(task.sizes, **options, empty="filler")
    if not len(sampler):
        raise ValueError("Every sample is over the budget, and was dropped. Raise the budget.")
    return sampler, step_size


def _step_size_of(record: Record) -> dict[str, Any] | None:
    """None for a new run. One from before format 3 goes on with the step of its latest settings."""
    if record.step_size is not None or not record.settings:
        return record.step_size
    return {name: record.settings[name] for name in ("ranks", "accumulate", "budget", "max_samples")}


def _layout(task: Task, settings: Settings) -> Any:
    return settings.layout or task.layout


def _found_budget(task: Task, settings: Settings, learner: Learner, accumulates: bool) -> float:
    ranks, step_budget = rank_and_ranks()[1], _single(settings.step_budget)
    rank_share = None if step_budget is None else step_budget / ranks
    most = rank_share
    if most is None and settings.weights is None:  # at least one step, in which every batch has samples
        most = float(np.sum(task.sizes, dtype=float)) / (ranks * settings.accumulate) or None

    def step(indices: list[int]) -> None:
        batch = raise_on_all_ranks(partial(task.batch, indices, np.random.default_rng(settings.seed)))
        turns = settings.accumulate if rank_share is None else 1 + rank_share / np.asarray(task.sizes)[indices].sum()
        # On a CPU, the step's batches and those that are loaded ahead are in the same memory.
        waiting = int(tensor_bytes(batch) * (turns + LOADED_AHEAD)) if learner.device.type == "cpu" else 0
        stand_in = torch.empty(waiting, dtype=torch.uint8)
        learner.backward(batch)
        del stand_in

    return find_budget(
        step,
        task.sizes,
        layout=_single(_layout(task, settings)),
        memory=settings.memory,
        optimizer=learner.optimizer,
        max_samples=settings.max_samples,
        multiple_of=_single(settings.multiple_of),
        oversize=settings.oversize,
        most=most,
        accumulates=accumulates,
        device=learner.device,
    )


def _single(value: Any) -> Any:
    """The value for the first dimension. `find_budget` refuses sizes that have more."""
    return value[0] if np.ndim(value) else value
