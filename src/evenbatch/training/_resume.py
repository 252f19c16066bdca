"""Which changes a run follows when it is started again, and which it refuses."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from evenbatch.training._checkpoint import Checkpoint
from evenbatch.training._identity import differences, matches_digest, validation_identity
from evenbatch.training._record import Record
from evenbatch.training._result import Result, is_best
from evenbatch.training._settings import Settings
from evenbatch.training._task import Task

_log = logging.getLogger("evenbatch")
# A run that has no step left may differ in these, as they say where it runs, when it stops and what it reports.
_NOT_OF_THE_MODEL = {"out", "epochs", "steps", "save_every", "evaluate_every", "keep_best", "track"}
_NOT_OF_THE_MODEL |= {"device", "shard", "compile", "cost", "ranks", "memory", "context_parallel"}
_NOT_IN_FORMAT_2 = ("step_budget", "by", "window", "max_passes", "lr_schedule")  # such a run had their defaults
_IF_READ_OTHERWISE = (
    " If this is that command, the release that began the run read the data otherwise, as by training on its padding. "
    "Start anew, or finish the run with that release."
)


def resumed_record(stored: Record, given: Record, settings: Settings) -> Record:
    """The record to go on with. It refuses another run's data, model or seed."""
    for name in differences(stored.identity, given.identity):
        is_of_older_release = stored.held_out is None
        raise _other(settings, name, stored.identity, given.identity, _IF_READ_OTHERWISE if is_of_older_release else "")
    if stored.settings.get("seed", settings.seed) != settings.seed:  # it drew the new weights, and cannot again
        raise _other(settings, "seed", stored.settings, vars(settings))
    if stored.held_out is not None and (trained_on := set(given.held_out or ()) - set(stored.held_out)):
        raise ValueError(
            f"{settings.out} has had {len(trained_on):,} of the validation samples in its training data, so their "
            "score would mislead. Validate on other data, or name a new folder, whose run will leave them out."
        )
    defaults = {name: getattr(Settings, name) for name in _NOT_IN_FORMAT_2}
    return replace(stored, identity=stored.identity | given.identity, settings=defaults | stored.settings)


def resumed_result(saved: Checkpoint, stored: Record, settings: Settings, validation: Task | None) -> Result:
    """The checkpoint's result, without any figure that is not of the run's model on this validation data."""
    result = Result(**saved.state["result"])
    check_not_shortened(settings, "steps", result.steps)
    is_replaced = bool(stored.model_files) and result.best is not None and stored.model_step != result.best["step"]
    if not stored.settings.get("keep_best") or (is_replaced and not is_best(result)):
        result = replace(result, best=None)
    if result.best and validation is not None and not _is_same_validation(saved, stored, validation):
        raise ValueError(
            f"{settings.out} is a run with other validation data, and scores on this cannot be compared with its best "
            "model's. Pass that data, or name a new folder."
        )
    is_current = "validation" in saved.state  # before format 3, the scores could be those of an earlier step
    is_wanted = validation is None or result.best is not None  # otherwise the data may have changed unseen
    return result if is_current and is_wanted else replace(result, validation=None)


def check_can_keep_best(result: Result, validation: Task | None, settings: Settings) -> None:
    if result.best and validation is None:
        raise ValueError(
            f"{settings.out} keeps its best model, of step {result.best['step']}, and there is nothing to score later "
            "ones on. Pass its validation data again, or start a new run from its model."
        )


def with_settings(stored: Record, given: Mapping[str, Any], taken: int) -> Record:
    """The record of a run that goes on after `taken` steps, with the settings `given`."""
    changed = [name for name in differences(stored.settings, given) if name != "out"]
    for name in changed:
        _log.info("From here on, %s is %s. It was %s.", name, given[name], stored.settings[name])
    change = [{"until_step": taken} | {name: stored.settings[name] for name in changed}] if changed else []
    return replace(stored, settings=dict(given), changes=stored.changes + change)


def check_not_shortened(settings: Settings, name: str, done: int) -> None:
    """`name` is "steps" or "epochs", of which the run has begun `done`."""
    if (wanted := getattr(settings, name)) is not None and wanted < done:
        raise ValueError(
            f"{settings.out} has already trained for more {name} than {wanted}, and was left as it is. Pass "
            f"{name} of {done} or more, or name a new folder."
        )


def check_same_training(stored: Record, given: Mapping[str, Any], settings: Settings) -> None:
    """A run with no step left cannot follow a setting that would have made another model."""
    changed = [name for name in differences(stored.settings, given) if name not in _NOT_OF_THE_MODEL]
    if _slots(stored.settings) == _slots(given):
        changed = [name for name in changed if name != "accumulate"]
    for name in changed:
        raise ValueError(
            f"{settings.out} has finished, with other {name} ({stored.settings[name]} there, {given[name]} here), and "
            "was left as it is. Name a new folder. To train this run further with that, raise its epochs or steps."
        )


def _is_same_validation(saved: Checkpoint, stored: Record, validation: Task) -> bool:
    """Whether the checkpoint's scores are on this data."""
    if "validation" not in saved.state:  # before format 3, only keep_best recorded it
        return "validation" in stored.identity and matches_digest(validation, stored.identity["validation"])
    scored_on = saved.state["validation"]
    return scored_on is not None and not differences(scored_on, validation_identity(validation))


def _slots(settings: Mapping[str, Any]) -> int:
    return int(settings.get("ranks", 1) * settings.get("accumulate", 1))


def _other(
    settings: Settings, name: str, stored: Mapping[str, Any], given: Mapping[str, Any], more: str = ""
) -> ValueError:
    return ValueError(
        f"{settings.out} is a run with other {name} ({stored[name]} there, {given[name]} here), and was left as it is. "
        f"Name a new folder, or run the command that made it.{more}"
    )
