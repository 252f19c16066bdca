"""How to train."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from evenbatch._support.checks import number, one_of, whole
from evenbatch._support.foreign_options import ForeignOptions
from evenbatch._support.types import Budget, Layout, Oversize
from evenbatch.planning import Cost
from evenbatch.planning._internal import ContextParallel, Options
from evenbatch.sampler._internal import MaxPasses, Weights
from evenbatch.training._devices import PRECISIONS
from evenbatch.training._schedule import SCHEDULES
from evenbatch.training.budget._internal import bytes_in

_NOT_FOR_FIT = ForeignOptions(
    {"buckets": None}, "is not a setting of fit. Pass it to attach or prepare, or to a BatchSampler in your own loop."
)


@_NOT_FOR_FIT.refused_by
@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of `fit`. A run ends after `epochs` or `steps`, whichever is first. With neither, it is one epoch.

    Attributes:
        out: The run's folder. If it holds a checkpoint, training resumes. None keeps nothing.
        budget: The most that one batch may occupy, in the unit of the task's sizes. "auto" finds it from `memory`.
        memory: For "auto", the most that a process's tensors may take, as in `find_budget`.
        step_budget: The most that a whole step may occupy, over all ranks. It takes the place of `accumulate`.
        max_samples: The most samples in a batch.
        accumulate: Batches that a rank runs in each step.
        weights: Draw the task's `sources` in these shares, as `evenbatch.MixtureSampler` does. It needs `steps`.
        by, window, max_passes: As in `evenbatch.MixtureSampler`, for `weights`.
        lr: AdamW's peak learning rate.
        lr_schedule: After the warm-up, "cosine" falls to a tenth, and "constant" stays at the peak. "wsd" stays there
            too, and then falls to zero over the run's last fifth.
        warmup: The share of the run over which the learning rate rises or, if over 1, the number of steps.
        weight_decay: For parameters with two axes or more.
        clip: The largest norm of a step's gradient, or None.
        seed: Picks the shuffle, and dropout's draws.
        save_every: Steps between checkpoints. There is also one at the end, and on SIGTERM.
        evaluate_every: Steps between evaluations of the validation task. There is also one at the end.
        device: "auto", "cpu", "cuda" or, for one process, "cuda:N".
        precision: "fp32", or "bf16" for autocast. "auto" is bf16 on a GPU that has it.
        shard: Give each rank a part of the weights, gradients and optimiser state, with FSDP2. The model stays sharded.
        compile: Run the model through `torch.compile`.
        keep_best: The run's model is the one with the best validation score, and not the last. The run remembers it.
        track: Names of Accelerate's trackers that get the metrics too, such as "tensorboard".
        layout: By default the task's. A task that says it is "padded" cannot be packed.
        cost: By default the task's.
        shuffle, fair, jitter, multiple_of, oversize: As in `evenbatch.plan`.
        context_parallel: Let blocks of this many ranks, or "all", share a long sample of a causal language model.
    """

    out: str | os.PathLike[str] | None = None
    budget: Budget | Literal["auto"] = None
    memory: float | str | None = None
    step_budget: Budget = None
    max_samples: int | None = None
    accumulate: int = 1
    epochs: int | None = None
    steps: int | None = None
    weights: Weights = None
    by: str = "size"
    window: int | None = None
    max_passes: MaxPasses = None
    lr: float = 1e-4
    lr_schedule: str = "cosine"
    warmup: float = 0.05
    weight_decay: float = 0.01
    clip: float | None = 1.0
    seed: int = 0
    save_every: int = 500
    evaluate_every: int | None = None
    device: str = "auto"
    precision: str = "auto"
    shard: bool = False
    compile: bool = False
    keep_best: bool = False
    track: Sequence[str] = ()
    layout: Layout | Sequence[Layout] | None = None
    cost: Cost | Sequence[Cost] | None = None
    shuffle: bool = Options.shuffle
    fair: bool | None = Options.fair
    jitter: float = Options.jitter
    multiple_of: int | Sequence[int] = Options.multiple_of
    oversize: Oversize = Options.oversize
    context_parallel: ContextParallel = Options.context_parallel

    @property
    def finds_budget(self) -> bool:
        """Whether the budget is "auto"."""
        return isinstance(self.budget, str)

    def __post_init__(self) -> None:
        if self.finds_budget and self.budget != "auto":
            raise ValueError(f"budget is {self.budget!r}. Pass a number, or 'auto'.")
        if self.finds_budget and self.context_parallel != 1:
            raise ValueError(
                "budget is 'auto', which is found from whole samples, and leaves no room for the keys that "
                "context_parallel fetches. Pass a number as the budget."
            )
        if self.memory is not None:
            bytes_in(self.memory)
            if not self.finds_budget:
                raise ValueError("memory is set, and only a budget of 'auto' reads it. Pass that, or leave memory out.")
        for name in ("by", "window", "max_passes"):
            if self.weights is None and getattr(self, name) != getattr(Settings, name):
                raise ValueError(f"{name} is set, and only a mixture reads it. Pass weights and steps too.")
        if self.weights is not None and (self.steps is None or self.epochs is not None or not self.shuffle):
            raise ValueError("weights makes a shuffled mixture, which has no epochs. Pass steps, and leave epochs out.")
        if self.epochs is None and self.steps is None:
            object.__setattr__(self, "epochs", 1)
        object.__setattr__(self, "track", (self.track,) if isinstance(self.track, str) else tuple(self.track or ()))
        one_of("precision", self.precision, PRECISIONS)
        one_of("lr_schedule", self.lr_schedule, SCHEDULES)
        if self.keep_best and self.out is None:
            raise ValueError("keep_best is set, and there is no folder to keep the model in. Pass out.")
        whole("save_every", self.save_every, least=1)
        for name in ("epochs", "steps", "evaluate_every"):
            if getattr(self, name) is not None:
                whole(name, getattr(self, name), least=1)
        for name in ("lr", "weight_decay"):
            number(name, getattr(self, name), "Pass a finite number, zero or more.", least=0)
        if self.clip is not None:
            number("clip", self.clip, "Pass a finite number above zero, or None.", least=1e-200)
        remedy = "Pass a share of the run, from 0 to 1, or a whole number of steps."
        if number("warmup", self.warmup, remedy, least=0) > 1 and self.warmup % 1:
            raise ValueError(f"warmup is {self.warmup}. {remedy}")
