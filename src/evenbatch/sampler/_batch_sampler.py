"""Serve one rank's batches of a plan, and remember which samples the finished steps have served."""

import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from evenbatch._support.checks import array_of, checked_sizes, one_of, whole
from evenbatch._support.types import Budget, Layout, Oversize
from evenbatch.planning import Cost, Plan
from evenbatch.planning._internal import Options, plan_epoch, problem_of
from evenbatch.sampler._epoch import Epoch, resumed
from evenbatch.sampler._lightning import resumed_epoch
from evenbatch.sampler._loops import Indices, Loop, Loops
from evenbatch.sampler._mixture import MixtureSampler
from evenbatch.sampler._ranks import find_place
from evenbatch.sampler._recent_targets import RecentTargets
from evenbatch.sampler._state import Ledger, fingerprint_of, read_state
from evenbatch.sampler._steps import Batch, Step, StepWeight, in_order


class BatchSampler:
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
        seed: int = 0,
        epoch: int = 0,
        cost: Cost | Sequence[Cost] | None = None,
        max_samples: int | None = None,
        shuffle: bool = True,
        fair: bool | None = None,
        jitter: float = 0.02,
        multiple_of: int | Sequence[int] = 1,
        oversize: Oversize = "error",
        empty: Literal["error", "filler"] = "error",
    ) -> None:
        self._fills = one_of("empty", empty, ("error", "filler")) == "filler"
        self._place = find_place(rank, ranks, group)
        epoch = whole("epoch", epoch, least=0)
        options = Options.among(locals(), ranks=self._place.ranks)
        self._problem, self._accumulate = problem_of(sizes, options), options.accumulate
        self._recent_targets = RecentTargets(options)
        self._loaded: Epoch | None = None
        self._moves_on = True  # to the next epoch with each loop, as `set_epoch` has never been called
        self._unagreed: Epoch | None = None  # one that it moved on to, after a loop that other ranks may not have run
        self._after_whole_loop = False  # that loop was a loader's, and ran to its end
        self._repeats = False  # a loop that is no peek has run since `set_epoch`
        self._requested_epoch: int | None = None  # by `set_epoch`, since a batch was last drawn
        self._follow(self._planned(epoch))
        self._loops: Loops[Epoch] = Loops(self._accumulate)
        self._length = self.remaining

    @property
    def epoch(self) -> int:
        """The epoch that is being served. A new loop changes it, unless `set_epoch` has ever been called."""
        return self._loops.route(self._epoch).number

    @property
    def rank(self) -> int:
        """This process's data-parallel rank, from 0."""
        return self._place.rank

    @property
    def ranks(self) -> int:
        """The number of data-parallel ranks."""
        return self._place.ranks

    @property
    def plan(self) -> Plan:
        """The plan that is followed. After a resume under other options, it holds only the rest of the epoch."""
        return self._epoch.plan

    @property
    def sampler(self) -> Self:
        """This sampler. Lightning calls `set_epoch` on `batch_sampler.sampler`."""
        return self

    @property
    def remaining(self) -> int:
        """How many batches a pass yields: fewer than `len(self)` only in a resumed epoch."""
        return (len(self.plan) - self._epoch.start) * self._accumulate

    def __len__(self) -> int:
        """This rank's batches in a whole epoch. It is the same in every epoch, and after a resume."""
        return self._length

    def __iter__(self) -> Iterator[list[int]]:
        self._place.check_still_true()
        self._place.check_not_sharded_by(sys._getframe(1).f_locals.get("self"), len(self))
        if (epoch := resumed_epoch(self)) is not None:  # Lightning makes its iterator before it calls set_epoch
            self.set_epoch(epoch)
        return Indices(self)

    def set_epoch(self, epoch: int) -> None:
        """Plan another epoch. For the current one, a loaded position is kept. From now on, only this changes it."""
        resumed_epoch(self)  # for its refusals, as Lightning may make its iterator before it reads the checkpoint
        self._go_to(whole("epoch", epoch, least=0))
        self._requested_epoch, self._moves_on, self._repeats = int(epoch), False, False

    def steps(self, loader: Iterable[Batch]) -> Iterator[Step[Batch]]:
        """Group the batches of a loader over this sampler into steps. Every rank must call it.

        A step counts as served once it is handed out, so take `state_dict()` after its update.
        """
        self._loops.stepping = None
        batches = in_order(loader)
        self._move_on()
        epoch, ranks, loops = self._epoch, self.ranks, self._loops
        self._check_ranks_agree()
        if self._place.connected:
            self._unagreed = None
        for step, taken in enumerate(loops.steps(batches, epoch, self.remaining), epoch.start):
            if step == epoch.start + 1 and loops.stepping:
                self._check_may_go_on(loops.stepping)
            bounds = epoch.plan.offsets[step * epoch.plan.slots :][: epoch.plan.slots + 1]
            real = (bounds[self.rank + 1 :: ranks] > bounds[self.rank : -1 : ranks]).tolist()
            yield Step(taken, real, StepWeight(self._place, partial(loops.add_targets, self._recent_targets)))

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Which samples the finished steps have served, on all ranks. It is plain JSON, and the same on every rank.

        Args:
            consumed: The batches that this rank has used since the pass began, rounded down to a whole step. By
                default, what `steps()` has handed out, or else what the loop has taken from its loader.
        """
        return self._state(*self._loops.position(self._epoch, self.remaining, consumed))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to the state's epoch and serve the rest of it, under these options, whichever ones it was saved under."""
        if isinstance(state, Mapping) and "kind" in state:
            raise ValueError(f"state is a {state['kind']}'s, not an epoch's. Resume with the sources that it had.")
        saved = read_state(state, len(self._problem.sizes), self._fingerprint)
        counts = self._recent_targets.counts_in(state)
        self._follow(resumed(self._problem, saved, self._epoch))
        self._recent_targets.load(counts)
        self._loaded, self._loops = self._epoch, Loops(self._accumulate)
        self._unagreed, self._repeats = None, False

    def _load_for_loader(self, state: Mapping[str, Any]) -> None:
        """The loader holds a state back until it is iterated, so a later epoch may have been asked for meanwhile."""
        self.load_state_dict(state)
        self._go_to(max(self.epoch, self._requested_epoch or 0))

    def _go_to(self, number: int) -> None:
        if self._loaded and number < self._loaded.number:
            raise ValueError(
                f"epoch is {number}, but the loaded state is from epoch {self._loaded.number}, so samples would be "
                "served again. Loop over range(sampler.epoch, epochs)."
            )
        trained = self._loops.route(self._epoch)
        known = [epoch for epoch in (trained, self._epoch, self._loaded) if epoch and epoch.number == number]
        self._follow(known[0] if known else self._planned(number))
        self._unagreed = None
        if self._epoch is not trained:
            self._loops = Loops(self._accumulate)

    def _planned(self, number: int) -> Epoch:
        return Epoch(number, plan_epoch(self._problem, number))

    def _begin_loop(self) -> Loop[Epoch]:
        self._move_on()
        return self._loops.begin(self._epoch, self.remaining)

    def _move_on(self) -> None:
        """Take the next epoch if a loop has used this one, and nobody else will."""
        last = self._loops.last
        if not self._moves_on or self._loops.stepping or last is None or last.route is not self._epoch:
            return
        if self._differs_in_next_epoch:
            self._follow(self._planned(self._epoch.number + 1))
            self._unagreed = self._epoch if self.ranks > 1 and not last.by_steps else None
            self._after_whole_loop = last.draws.ended and last.draws.through_loader

    @property
    def _differs_in_next_epoch(self) -> bool:
        return self._problem.options.shuffle or self.remaining != len(self)

    def _check_may_go_on(self, loop: Loop[Epoch]) -> None:
        """Called once a loop turns out to be no peek."""
        if loop.route is self._unagreed:
            if not self._after_whole_loop or threading.current_thread() is not threading.main_thread():
                raise RuntimeError(
                    "This is a new loop, which needs a new shuffle, but the other ranks may not have run the last one. "
                    "Call sampler.set_epoch(epoch) before each epoch."
                )
            self._check_ranks_agree()
        if self._repeats and not self._moves_on and self._differs_in_next_epoch:
            warnings.warn(
                f"This is another loop over epoch {loop.route.number}, which set_epoch last asked for, so it has the "
                "same batches. Call sampler.set_epoch(epoch) before each epoch.",
                stacklevel=3,
            )
        self._repeats = True

    def _indices(self, epoch: Epoch, turn: int) -> list[int]:
        self._requested_epoch = None
        plan, batch = epoch.plan, self._batch_at(epoch, turn)
        return plan.indices[plan.offsets[batch] : plan.offsets[batch + 1]].tolist() or [self._filler]

    @property
    def _sample_count(self) -> int:
        return len(self._problem.sizes)

    def _check_ranks_agree(self) -> None:
        epoch = self._epoch
        self._place.check_all_hold({"epoch": epoch.number, "plan": epoch.digest, "position": epoch.start})

    def _batch_at(self, epoch: Epoch, turn: int) -> int:
        """The plan's number for this rank's batch at a turn of a pass."""
        return epoch.start * epoch.plan.slots + turn * self.ranks + self.rank

    def _follow(self, epoch: Epoch) -> None:
        plan = epoch.plan
        empty = len(plan) * plan.slots - len(plan.indices)
        if empty > 0 and not self._fills:
            what = "The plan" if epoch.before is None else f"The rest of epoch {epoch.number}"
            raise ValueError(
                f"{what} has {len(plan.indices):,} samples for {len(plan) * plan.slots:,} slots, which leaves "
                f'{empty:,} empty. Pass empty="filler" and weigh the fillers zero, or use fewer ranks, a smaller '
                "accumulate or a larger budget."
            )
        self._epoch = epoch

    def _state(self, epoch: Epoch, steps: int) -> dict[str, Any]:
        if epoch.ledger is None:
            epoch.ledger = Ledger(epoch.plan, epoch.number, len(self._problem.sizes), self._fingerprint, epoch.before)
        return epoch.ledger.state(epoch.start + steps) | {"recent_targets": self._recent_targets.state()}

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint_of(self._problem.sizes)

    @cached_property
    def _filler(self) -> int:
        """The smallest sample that fits, with each dimension measured against its mean."""
        sizes, over = self._problem.sizes, self._problem.over
        relative = (sizes / np.maximum(sizes.mean(axis=0, dtype=np.float64), 1e-200)).sum(axis=1)
        if over is not None and not over.all():
            relative[over] = np.inf
        return int(relative.argmin())


def check_ranks_agree(sampler: BatchSampler | MixtureSampler) -> None:
    """Raise on every rank unless all are at the same place in the same plan."""
    sampler._check_ranks_agree()


def samples_in(sampler: BatchSampler | MixtureSampler, turn: int) -> int:
    """The count in one of this pass's batches. A filler has none."""
    if isinstance(sampler, MixtureSampler):
        return len(sampler._indices(sampler._run, turn))
    batch = sampler._batch_at(sampler._epoch, turn)
    return int(sampler.plan.offsets[batch + 1] - sampler.plan.offsets[batch])


def sample_count(sampler: BatchSampler | MixtureSampler) -> int:
    """How many sizes the sampler was given, dropped ones included."""
    return sampler._sample_count


def sizes_hash(sizes: ArrayLike) -> str:
    """The hash that an epoch's state holds."""
    return fingerprint_of(checked_sizes(array_of(sizes)))
