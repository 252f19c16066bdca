"""The flags that every `train` command has."""

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from typing import Any

import typer

from evenbatch.cli import _options as options


@dataclass(frozen=True, kw_only=True)
class TrainingFlags:
    out: options.RunOption
    memory: options.MemoryOption = None
    step_budget: options.StepBudgetOption = None
    max_samples: options.MaxSamplesOption = None
    accumulate: options.AccumulateOption = 1
    epochs: options.EpochsOption = None
    steps: options.StepsOption = None
    max_passes: options.MaxPassesOption = None
    lr_schedule: options.LrScheduleOption = options.LrSchedule.cosine
    warmup: options.WarmupOption = 0.05
    weight_decay: options.WeightDecayOption = 0.01
    clip: options.ClipOption = 1.0
    save_every: options.SaveEveryOption = 500
    validation: options.ValidationOption = None
    evaluate_every: options.EvaluateEveryOption = None
    keep_best: options.KeepBestOption = False
    track: options.TrackOption = None
    shard: options.ShardOption = False
    precision: options.PrecisionOption = options.Precision.auto
    compile: options.CompileOption = False
    seed: options.SeedOption = 0
    device: options.DeviceOption = "auto"
    as_json: options.JsonOption = False

    def settings(self, **of_the_task: Any) -> Any:
        """The `Settings` of these flags, and of those that differ by task, such as `budget` and `lr`."""
        from evenbatch.training import Settings

        shared = {field.name: getattr(self, field.name) for field in fields(Settings) if hasattr(self, field.name)}
        shared |= {"precision": self.precision.value, "lr_schedule": self.lr_schedule.value, "clip": self.clip or None}
        shared["max_passes"] = passes_of(self.max_passes, list(of_the_task.get("weights") or ()))
        return Settings(**shared | of_the_task)


def budget_flag(meaning: str, whole: bool = False) -> Any:
    """A command's `--budget`, for `Annotated[Any, ...]`. Its value is a number, or "auto"."""

    def parse(text: str | float) -> str | float:
        if str(text).strip().lower() == "auto":
            return "auto"
        try:
            budget = float(text)
        except ValueError:
            budget = math.nan
        if not 0 < budget < math.inf or (whole and budget % 1):
            raise typer.BadParameter(f"{text!r} is neither auto nor a {'whole ' * whole}number above zero.")
        return int(budget) if whole else budget

    return typer.Option(parser=parse, metavar="B", help=f"{meaning} auto finds it from the memory.")


def fixed_budget(budget: Any) -> Any:
    """The number, or None if it is yet to be found."""
    return None if budget == "auto" else budget


def passes_of(text: str | None, names: list[str]) -> float | dict[str, float] | None:
    """The value of `--max-passes`, for the sources `names`."""
    if text is None:
        return None
    try:
        limits = [float(part) for part in re.split(r"\s*[,:\s]\s*", text.strip())]
    except ValueError:
        limits = []
    if not limits or len(limits) not in (1, len(names)):
        raise ValueError(f"--max-passes is {text!r}. Pass one number, or one for each file of --weights, as in 4,inf.")
    return limits[0] if len(limits) == 1 else dict(zip(names, limits, strict=True))


def with_training_flags(train: Callable[..., None]) -> Callable[..., None]:
    """Add the flags to a command, whose first parameter gets their values.

    The command may declare one of them too, to give it another default or help.
    """
    shared = inspect.signature(TrainingFlags).parameters
    _, *declared = inspect.signature(train).parameters.values()
    parameters = {parameter.name: parameter for parameter in declared}

    @wraps(train)
    def command(**values: Any) -> None:
        flags = TrainingFlags(**{name: values[name] for name in shared})
        train(flags, **{name: values[name] for name in parameters})

    every = [*declared, *(parameter for name, parameter in shared.items() if name not in parameters)]
    vars(command)["__signature__"] = inspect.Signature(every)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in every}
    return command
