"""A sampler of indices, for a `DataLoader`. An epoch and a mixture differ only in the schedules that they follow."""

import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Generic, Self

from evenbatch._support import private_accelerate
from evenbatch.planning._internal import Options
from evenbatch.sampler._interface import Sampler, Served
from evenbatch.sampler._loops import AnySchedule, Loop, Loops
from evenbatch.sampler._ranks import RankGroup
from evenbatch.sampler._steps import Batch, Step, StepWeight


class IndexSampler(Sampler, Generic[AnySchedule]):
    """Yields a schedule's batches. The position in it is kept by `Loops`, and nowhere else."""

    def __init__(self, options: Options, group: RankGroup, schedule: AnySchedule, samples: int) -> None:
        super().__init__(options, group)
        self._sample_count, self._length = samples, schedule.steps * options.accumulate
        self._schedule = schedule
        self._loops: Loops[AnySchedule] = Loops(options.accumulate)
        self._unagreed: AnySchedule | None = None  # one that follows a loop which other ranks may not have run

    @property
    def epoch(self) -> int:
        """The epoch that is being served. A mixture's is always 0."""
        return self._loops.schedule(self._schedule).epoch

    @property
    def remaining(self) -> int:
        """The batches from where the current loop began: fewer than `len(self)` after a resume."""
        return self._schedule.steps * self.accumulate

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, or a whole mixture. It never changes, even after a resume."""
        return self._length

    def __iter__(self) -> Iterator[list[int]]:
        self._group.check_still_true()
        shards = private_accelerate.shards_taken_by(sys._getframe(1))
        if shards > 1 and (self.ranks > 1 or len(self) % shards):
            raise RuntimeError(
                "accelerator.prepare shards this sampler's batches again, which would lose or repeat samples. Do not "
                "prepare its loader, or use evenbatch.integrations.accelerate.prepare."
            )
        self._follow_lightning()
        return Indices(self)

    def steps(self, loader: Iterable[Batch]) -> Iterator[Step[Batch]]:
        """Group the batches of a loader over this sampler into steps. Every rank must call it.

        A step counts as served once it is handed out, so take `state_dict()` after its update.
        """
        if not getattr(loader, "in_order", True):
            raise ValueError("The loader has in_order=False, which mixes up the steps. Build it with in_order=True.")
        self._loops.stepping = None
        batches = iter(loader)  # first, because a `StatefulDataLoader` loads its state here
        self._move_on()
        check_ranks_agree(self)
        if self._group.connected:
            self._unagreed = None
        self._check_may_begin(self._schedule)
        schedule, loops = self._schedule, self._loops
        for step, step_batches in enumerate(loops.steps(batches, schedule)):
            if step == 1 and loops.stepping:
                self._check_may_go_on(loops.stepping)
            turns = range(step * self.accumulate, (step + 1) * self.accumulate)
            real = [schedule.is_real(self._batch_number(turn)) for turn in turns]
            yield Step(step_batches, real, StepWeight(self._group, partial(loops.add_targets, self._recent_targets)))

    def served(self, consumed: int | None = None) -> dict[str, Served]:
        """What the finished steps have taken from each source of a mixture, over all resumes. One dataset has none.

        Args:
            consumed: As in `state_dict`.
        """
        schedule, steps = self._loops.position(self._schedule, consumed)
        return schedule.served(steps)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Which samples the finished steps have served, on all ranks. It is plain JSON, and the same on every rank.

        Args:
            consumed: The batches that this rank has used since the loop began, rounded down to a whole step. By
                default, what `steps()` has handed out, or else what the loop has taken from its loader.
        """
        return self._state(*self._loops.position(self._schedule, consumed))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to the state's position and serve the rest, under these options, whichever ones it was saved under."""
        schedule = self._resumed(state)
        self._recent_targets.load(state)
        self._begin_at(schedule)

    @abstractmethod
    def _resumed(self, state: Mapping[str, Any]) -> AnySchedule:
        """The schedule from a state's position on."""

    @abstractmethod
    def _follow_loop(self, last: Loop[AnySchedule]) -> None:
        """Take the schedule that comes after a loop over the current one."""

    @abstractmethod
    def _check_may_go_on(self, loop: Loop[AnySchedule]) -> None:
        """Called once a loop turns out to be no peek."""

    @abstractmethod
    def _follow_lightning(self) -> None:
        """If Lightning is resuming a plain loader over this sampler, go to its place or refuse."""

    def _check_may_begin(self, schedule: AnySchedule) -> None:
        """Called by `steps`, before its first."""

    def _begin_at(self, schedule: AnySchedule) -> None:
        self._schedule, self._loops, self._unagreed = schedule, Loops(self.accumulate), None

    def _load_for_loader(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict(state)

    def _move_on(self) -> None:
        last = self._loops.last
        if last is not None and last.schedule is self._schedule and not self._loops.stepping:
            self._follow_loop(last)

    def _batch_number(self, turn: int) -> int:
        """The schedule's number for this rank's batch at a turn of a loop."""
        return turn * self.ranks + self.rank

    def _indices(self, schedule: AnySchedule, turn: int) -> list[int]:
        return schedule.batch(self._batch_number(turn))

    def _state(self, schedule: AnySchedule, steps: int) -> dict[str, Any]:
        return schedule.state(steps) | {"recent_targets": self._recent_targets.state()}


class Indices:
    """A sampler's iterator. It has a state of its own for torchdata's `StatefulDataLoader`, which pairs each batch with
    the state at the moment that it was drawn.
    """

    def __init__(self, sampler: IndexSampler[Any]) -> None:
        self._sampler = sampler
        self._begin()

    def _begin(self) -> None:
        self._sampler._move_on()
        self._loops, self._checked = self._sampler._loops, False
        self._loop = self._loops.begin(self._sampler._schedule)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[int]:
        sampler, loop, draws = self._sampler, self._loop, self._loop.draws
        if not (draws.drawn or draws.exhausted):
            draws.find_loader(sampler, self)
            if draws.dataset_length not in (None, sampler._sample_count):
                raise ValueError(
                    f"There are {sampler._sample_count:,} sizes for the loader's {draws.dataset_length:,} samples. "
                    "Give each sample a size, in the dataset's order. To serve some, use torch.utils.data.Subset."
                )
        draws.exhausted = draws.drawn == loop.length
        self._loops.note(loop)
        if not (self._checked or loop.is_peek or self._loops.stepping):
            self._checked = True
            sampler._check_may_go_on(loop)
        if draws.exhausted:
            raise StopIteration
        draws.drawn += 1
        return sampler._indices(loop.schedule, draws.drawn - 1)

    def state_dict(self) -> dict[str, Any]:
        steps = self._loop.draws.drawn // self._loops.accumulate
        return self._loops.keep_current(steps, self._sampler._state(self._loop.schedule, steps))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sampler._load_for_loader(state)
        self._begin()
        self._loop.draws.exhausted = not self._loop.length  # the loader drops such a loop, and begins the next


def check_ranks_agree(sampler: IndexSampler[Any]) -> None:
    """Raise on every rank unless all are at the same place in the same plan."""
    if sampler._group.connected:
        sampler._group.check_all_hold(sampler._schedule.facts())


def is_real(sampler: IndexSampler[Any], turn: int) -> bool:
    """False if this rank's batch at that turn of the current loop is a filler."""
    return bool(sampler._schedule.is_real(sampler._batch_number(turn)))


def sample_count(sampler: IndexSampler[Any]) -> int:
    """How many sizes the sampler was given, dropped ones included."""
    return sampler._sample_count


def group_of(sampler: IndexSampler[Any]) -> Any:
    """The process group that the sampler was given, or None."""
    return sampler._group.process_group
