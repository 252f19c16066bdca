"""Where a run is, and the figures of its model."""

import math
from dataclasses import dataclass, replace
from typing import Any

from evenbatch.training._task import Task


@dataclass(frozen=True)
class Result:
    """Where a run ended. `samples` and `seconds` add up its steps, over all its resumes."""

    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    loss: float | None = None  # of the last step
    validation: dict[str, Any] | None = None  # of the model after the last step
    best: dict[str, Any] | None = None  # with `keep_best`, the kept model's `step`, `merit` and `validation`
    sources: dict[str, Any] | None = None  # with `weights`, each one's `share`, `passes` and latest `loss`
    held_out: int | None = None  # the samples that were left out of training, since validation has them too


def after_step(result: Result, line: dict[str, Any]) -> Result:
    """Add a line of the metrics. An earlier step's validation scores are not this model's, so they go."""
    sources = line.get("sources")
    if sources and result.sources:  # a source that this step did not draw keeps its last loss
        before = {name: source["loss"] for name, source in result.sources.items()}
        sources = {
            name: source | {"loss": before.get(name)} if source["loss"] is None else source
            for name, source in sources.items()
        }
    return replace(
        result,
        steps=line["step"],
        samples=result.samples + line["samples"],
        seconds=result.seconds + line["seconds"],
        loss=line["loss"],
        validation=line.get("validation"),
        sources=sources,
    )


def with_best(result: Result, judge: Task | None) -> Result:
    """Make the current model the best, if `judge` finds its validation scores better than any before."""
    merit = None if judge is None or result.validation is None else judge.merit(result.validation)
    if merit is None or not merit > (result.best["merit"] if result.best else -math.inf):
        return result
    return replace(result, best={"step": result.steps, "merit": float(merit), "validation": result.validation})


def is_best(result: Result) -> bool:
    return result.best is not None and result.best["step"] == result.steps
