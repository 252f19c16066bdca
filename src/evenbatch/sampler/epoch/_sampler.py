"""Serve one rank's batches of a plan, and decide when the next epoch begins."""

import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from numpy.typing import ArrayLike

from evenbatch._support.checks import one_of, whole
from evenbatch._support.types import Budget, Labels, Layout, Oversize
from evenbatch.planning import Cost, Plan
from evenbatch.planning._internal import ContextParallel, Options, problem_of
from evenbatch.sampler._index_sampler import IndexSampler, check_ranks_agree
from evenbatch.sampler._interface import check_not_before
from evenbatch.sampler._lightning import resumed_epoch
from evenbatch.sampler._loops import Loop, Loops
from evenbatch.sampler._ranks import find_ranks
from evenbatch.sampler.epoch._schedule import EpochSchedule, Samples, planned, resumed
from evenbatch.sampler.epoch._state import read_state


class BatchSampler(IndexSampler[EpochSchedule]):
    """Yield this rank's batches, as lists of indices. Pass it to a `DataLoader` as its `batch_sampler`.

    >>> sampler = BatchSampler([3, 5, 2, 6, 4, 4], budget=8, layout="packed", rank=0, ranks=1)
    >>> sorted(sorted(batch) for batch in sampler)
    [[0, 1], [2, 3], [4, 5]]

    It takes the options of `evenbatch.plan`, and these:

    Args:
        rank: This process's data-parallel rank. It comes with `ranks`. By default both are the process group's.
        ranks: Data-parallel ranks.
        group: The data-parallel process group, to take both from, when that is not the whole world.
        empty: A plan with empty slots is an "error", or they get a "filler": the smallest sample, to weigh zero.
            With `context_parallel`, they always get one.
    """

    def __init__(
        self,
        sizes: ArrayLike,
        budget: Budget = None,
        *,
        layout: Layout | Sequence[Layout] = "padded",
        rank: int | None = None,
        ranks: int | None = None,
        group: Any = None,
        accumulate: int = 1,
        step_budget: Budget = None,
        seed: int = 0,
        epoch: int = 0,
        cost: Cost | Sequence[Cost] | None = None,
        max_samples: int | None = None,
        buckets: Labels | None = None,
        shuffle: bool = True,
        fair: bool | None = None,
        jitter: float = 0.02,
        multiple_of: int | Sequence[int] = 1,
        oversize: Oversize = "error",
        context_parallel: ContextParallel = 1,
        empty: Literal["error", "filler"] = "error",
    ) -> None:
        self._fills = one_of("empty", empty, ("error", "filler")) == "filler" or context_parallel != 1
        rank_group = find_ranks(rank, ranks, group)
        epoch = whole("epoch", epoch, least=0)
        problem = problem_of(sizes, Options.among(locals(), ranks=rank_group.ranks), buckets=buckets)
        self._samples = Samples(problem)
        super().__init__(problem.options, rank_group, self._planned(epoch), len(self._samples))
        self._loaded: EpochSchedule | None = None
        self._moves_on = True  # to the next epoch with each loop, as `set_epoch` has never been called
        self._after_whole_loop = False  # the loop that it last moved on from was a loader's, and ran to its end
        self._repeats = False  # a loop that is no peek has run since `set_epoch`
        self._requested_epoch: int | None = None  # by `set_epoch`, since a batch was last drawn

    @property
    def plan(self) -> Plan:
        """The plan that is followed. After a resume under other options, it holds only the rest of the epoch."""
        return self._schedule.plan

    @property
    def sampler(self) -> Self:
        """This sampler. Lightning calls `set_epoch` on `batch_sampler.sampler`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Plan another epoch. For the current one, a loaded position is kept. From now on, only this changes it."""
        resumed_epoch(self)  # for its refusals, as Lightning may make its iterator before it reads the checkpoint
        self._go_to(whole("epoch", epoch, least=0))
        self._requested_epoch, self._moves_on, self._repeats = int(epoch), False, False

    def _follow_lightning(self) -> None:
        if (epoch := resumed_epoch(self)) is not None:  # Lightning makes its iterator before it calls set_epoch
            self.set_epoch(epoch)

    def _resumed(self, state: Mapping[str, Any]) -> EpochSchedule:
        saved = read_state(state, len(self._samples), self._samples.fingerprint)
        return self._checked(resumed(saved, self._schedule))

    def _begin_at(self, schedule: EpochSchedule) -> None:
        super()._begin_at(schedule)
        self._loaded, self._repeats = schedule, False

    def _load_for_loader(self, state: Mapping[str, Any]) -> None:
        """The loader holds a state back until it is iterated, so a later epoch may have been asked for meanwhile."""
        self.load_state_dict(state)
        self._go_to(max(self.epoch, self._requested_epoch or 0))

    def _go_to(self, epoch: int) -> None:
        check_not_before(self._loaded.epoch if self._loaded else 0, epoch, "sampler")
        trained = self._loops.schedule(self._schedule)
        known = [other for other in (trained, self._schedule, self._loaded) if other and other.epoch == epoch]
        self._schedule, self._unagreed = known[0] if known else self._planned(epoch), None
        if self._schedule is not trained:
            self._loops = Loops(self.accumulate)

    def _follow_loop(self, last: Loop[EpochSchedule]) -> None:
        """Take the next epoch, if nobody else will."""
        if self._moves_on and self._differs_in_next_epoch:
            self._schedule = self._planned(last.schedule.epoch + 1)
            self._unagreed = self._schedule if self.ranks > 1 and not last.by_steps else None
            self._after_whole_loop = last.draws.ended and last.draws.through_loader

    @property
    def _differs_in_next_epoch(self) -> bool:
        return self._options.shuffle or self.remaining != len(self)

    def _check_may_go_on(self, loop: Loop[EpochSchedule]) -> None:
        if loop.schedule is self._unagreed:
            if not self._after_whole_loop or threading.current_thread() is not threading.main_thread():
                raise RuntimeError(
                    "This is a new loop, which needs a new shuffle, but the other ranks may not have run the last one. "
                    "Call sampler.set_epoch(epoch) before each epoch."
                )
            check_ranks_agree(self)
        if self._repeats and not self._moves_on and self._differs_in_next_epoch:
            warnings.warn(
                f"This is another loop over epoch {loop.schedule.epoch}, which set_epoch last asked for, so it has the "
                "same batches. Call sampler.set_epoch(epoch) before each epoch.",
                stacklevel=3,
            )
        self._repeats = True

    def _indices(self, schedule: EpochSchedule, turn: int) -> list[int]:
        self._requested_epoch = None
        return super()._indices(schedule, turn)

    def _planned(self, epoch: int) -> EpochSchedule:
        return self._checked(planned(self._samples, epoch))

    def _checked(self, schedule: EpochSchedule) -> EpochSchedule:
        plan = schedule.plan
        slots = len(plan) * plan.slots
        if slots > len(plan.indices) and not self._fills:
            what = "The plan" if schedule.before is None else f"The rest of epoch {schedule.epoch}"
            raise ValueError(
                f"{what} has {len(plan.indices):,} samples for {slots:,} slots, which leaves "
                f'{slots - len(plan.indices):,} empty. Pass empty="filler" and weigh the fillers zero, or use fewer '
                "ranks, a smaller accumulate or a larger budget."
            )
        return schedule
