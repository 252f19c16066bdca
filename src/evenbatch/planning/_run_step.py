"""The size of a training run's step: fair on one rank, and the same after a resume on other ranks."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from evenbatch._support.types import Budget
from evenbatch.planning._dimension import budgets_of, columns_in
from evenbatch.planning._options import Options, StepSize
from evenbatch.planning._step_size import FAIR_SLOTS, MOST_LIFT


def run_options(
    options: Mapping[str, Any], began: Mapping[str, Any] | None, budget_found: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a sampler's options for a training run, and the record of its step to keep in each checkpoint.

    A run keeps the size of step that it began with, on any ranks, until the user changes an option that sets it. On
    one rank, or with `fair=True`, that step is divided as a `step_budget` is, so that it can be fair.

    Args:
        options: The sampler's keywords, as the user gave them, with `ranks`.
        began: The record in the checkpoint, or None for a new run. With an empty one, the steps are left as they are.
        budget_found: The budget was found from the memory, so a change in it is not the user's. A new run then gets
            its fair steps from more batches, and not from smaller ones.
    """
    given = Options.among(options)
    record = {
        "ranks": given.ranks,
        "accumulate": given.accumulate,
        "budget": _as_json(given.budget),
        "max_samples": given.max_samples,
        "step_budget": _as_json(options.get("step_budget")),
        "divided": (given.ranks == 1 or bool(given.fair)) and began != {},
    }
    if given.step_budget is not None:
        return dict(options), record
    record["slots"] = _slots_for_found_budget(given) if budget_found and record["divided"] else given.slots
    deciding = ["accumulate", "max_samples", "step_budget"] + ([] if budget_found else ["budget"])
    kept = began if began and all(began.get(name) == record[name] for name in deciding) else record
    kept = {"divided": False, "slots": kept["ranks"] * kept["accumulate"]} | dict(kept)
    slots = kept["slots"]
    same_step = slots == given.slots and kept.get("budget") == record["budget"]
    if same_step and not kept["divided"]:
        return dict(options), kept

    samples = None if given.max_samples is None else given.max_samples * slots
    if samples is not None and given.ranks > samples * MOST_LIFT:
        raise ValueError(
            f"The run began with steps of at most {samples:,} samples, which is too few for {given.ranks:,} ranks. "
            "Resume on fewer ranks, or change max_samples or accumulate to take larger steps."
        )
    step = StepSize(_times(kept["budget"], slots), samples, may_divide=kept["divided"] or given.ranks == 1)
    return {**options, "accumulate": 1, "step_budget": step}, kept


def _slots_for_found_budget(options: Options) -> int:
    padded = "padded" in np.ravel(options.layout)
    if padded and options.shuffle and options.fair is not False and options.max_samples is None:
        return options.slots * math.ceil(FAIR_SLOTS / options.slots)
    return options.slots


def _as_json(budget: Budget) -> Any:
    budgets = budgets_of("budget", budget, columns_in(budget))
    return budgets[0] if len(budgets) == 1 else budgets


def _times(budget: Any, slots: int) -> Budget:
    if isinstance(budget, list):
        return tuple(None if limit is None else limit * slots for limit in budget)
    return None if budget is None else budget * slots
