"""The line of code that `evenbatch plan` ends with, which trains on the batches that it showed."""

import json
import math
from dataclasses import fields
from typing import Any

from evenbatch.planning import Cost
from evenbatch.planning._internal import Options

_DEFAULTS = {field.name: field.default for field in fields(Options)} | {"cost": Cost()}
_THE_TRAINERS = ("ranks", "accumulate", "seed")
_IN_THE_UNIT = ("step_budget", "multiple_of", "cost")


def line_of_code(
    unit: str | None, is_whole: bool, budget: float, options: dict[str, Any], mixture: dict[str, Any]
) -> tuple[str, str]:
    """A sentence, and the line. Sizes that may be tokens get the one for a trainer."""
    options = {name: value for name, value in options.items() if value != _DEFAULTS.get(name)}
    context = options.pop("context", None)
    if mixture or not is_whole or unit == "seconds":
        options.pop("ranks", None)
        call = "eb.MixtureSampler(sizes_by_source" if mixture else "eb.BatchSampler(sizes"
        return "To train on these batches, pass this to a DataLoader as batch_sampler:", _call(
            call, budget, mixture | options
        )
    left_out = (*_THE_TRAINERS, *(_IN_THE_UNIT if unit == "characters" else ()))
    options = {name: value for name, value in options.items() if name not in left_out} | {"context": context}
    also = " and evenbatch as eb" if "cost" in options else ""
    how = f"import attach from evenbatch.integrations.transformers{also}, and add:"
    if unit == "characters":  # a trainer's budget is in tokens
        return f"To train on batches that fill a GPU's memory, {how}", _call("attach(trainer", "auto", options)
    return f"To train on such batches, {how}", _call("attach(trainer", budget, options)


def _call(start: str, budget: float | str, options: dict[str, Any]) -> str:
    keywords = (f"{name}={_literal(value)}" for name, value in options.items() if value is not None)
    return ", ".join([start, _literal(budget), *keywords]) + ")"


def _literal(value: Any) -> str:
    if isinstance(value, Cost):
        return f"eb.Cost(quadratic={value.quadratic!r})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(name)}: {_literal(weight)}" for name, weight in value.items()) + "}"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if value == math.inf:
        return 'float("inf")'
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
