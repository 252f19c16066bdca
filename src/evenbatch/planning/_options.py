"""A plan's options, checked once. `evenbatch.plan` says what each means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from evenbatch._support.checks import MOST_SAMPLES, check_not_auto, flag, number, one_of, whole
from evenbatch._support.types import Budget, Layout, Oversize
from evenbatch.planning._cost import Cost

MOST_SLOTS = 2**20
ContextParallel = int | Literal["all"]


@dataclass(frozen=True)
class StepSize:
    """A `step_budget` that may limit the step's samples too, so that it can stand for any other options' step."""

    budget: Budget
    samples: int | None = None  # which replaces `max_samples`, and is divided as the budget is
    may_divide: bool = True  # into more turns than the fewest, for fairness


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options that take a value for each dimension are checked in `problem_of`, which knows how many there are."""

    budget: Budget = None
    layout: Layout | Sequence[Layout] = "padded"
    ranks: int = 1
    accumulate: int = 1
    step_budget: Budget | StepSize = None
    seed: int = 0
    cost: Cost | Sequence[Cost] | None = None
    max_samples: int | None = None
    shuffle: bool = True
    fair: bool | None = None
    jitter: float = 0.02
    multiple_of: int | Sequence[int] = 1
    oversize: Oversize = "error"
    min_batches: int = 1
    batches_multiple_of: int = 1
    context_parallel: ContextParallel = 1
    batch_limit: tuple[float | None, ...] | None = None  # a batch's part of `step_budget`, from `with_turns`
    step_dimensions: tuple[int, ...] = ()  # those that `step_budget` is to fill, if other limits may end a batch first

    def __post_init__(self) -> None:
        check_not_auto(self.budget)
        most = None if self.max_samples is None else min(whole("max_samples", self.max_samples, least=1), MOST_SAMPLES)
        vars(self).update(
            ranks=whole("ranks", self.ranks, least=1),
            accumulate=whole("accumulate", self.accumulate, least=1),
            min_batches=whole("min_batches", self.min_batches, least=0, most=MOST_SLOTS),
            batches_multiple_of=whole("batches_multiple_of", self.batches_multiple_of, least=1, most=MOST_SLOTS),
            seed=whole("seed", self.seed),
            max_samples=most,
            shuffle=flag("shuffle", self.shuffle),
            fair=None if self.fair is None else flag("fair", self.fair),
            jitter=number("jitter", self.jitter, "Pass a fraction, zero or more, such as 0.02.", least=0),
            oversize=one_of("oversize", self.oversize, ("error", "drop", "alone")),
        )
        if self.step_budget is not None and self.accumulate != 1:
            raise ValueError(
                f"accumulate is {self.accumulate}, and step_budget decides the batches in a step. Pass only one."
            )
        if self.slots > MOST_SLOTS:
            raise ValueError(
                f"ranks × accumulate is {self.slots:,}, and the limit is {MOST_SLOTS:,}. Lower one of them."
            )
        if (least := self.turns_for(0) * self.ranks) > MOST_SLOTS:
            raise ValueError(
                f"min_batches and batches_multiple_of ask for {least:,} batches on all ranks, and the limit is "
                f"{MOST_SLOTS:,}. Lower them."
            )
        if self.context_parallel != "all":
            self._check_block()

    def _check_block(self) -> None:
        if isinstance(self.context_parallel, str):
            raise ValueError(f'context_parallel is {self.context_parallel!r}. Pass a number of ranks, or "all".')
        vars(self).update(context_parallel=whole("context_parallel", self.context_parallel, least=1))
        if self.ranks % self.block:
            raise ValueError(
                f"context_parallel is {self.block:,}, and there are {self.ranks:,} ranks. Pass a number that divides "
                'the ranks, or "all".'
            )

    @classmethod
    def among(cls, arguments: Mapping[str, Any], **decided: Any) -> Self:
        """The options among a public function's `locals()`, which have the same names."""
        return cls(**options_among(arguments) | decided)

    @property
    def slots(self) -> int:
        return self.ranks * self.accumulate

    def turns_for(self, batches: int) -> int:
        """The fewest turns that hold that many batches, and that `plan_step` may take."""
        turns = max(-(-batches // self.ranks), self.min_batches, 1)
        return -(-turns // self.batches_multiple_of) * self.batches_multiple_of

    @property
    def block(self) -> int:
        """How many neighbouring ranks may share a sample."""
        return self.ranks if self.context_parallel == "all" else self.context_parallel

    @property
    def batch_budget(self) -> Budget:
        """What a batch is filled to."""
        return self.budget if self.batch_limit is None else self.batch_limit


def options_among(values: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(Options) if field.name in values}
