"""Serve one rank's batches of several datasets, drawn by weight for a number of steps."""

import hashlib
import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from evenbatch._support.checks import one_of, whole
from evenbatch._support.types import Budget, Ints, Layout, Oversize
from evenbatch.planning import Cost
from evenbatch.planning._internal import Options
from evenbatch.sampler._lightning import check_mixture_resumed
from evenbatch.sampler._loops import Indices, Loop, Loops
from evenbatch.sampler._mixture_state import Cursor, Progress, read_state, state_of
from evenbatch.sampler._mixture_window import Mixer, Window
from evenbatch.sampler._ranks import find_place
from evenbatch.sampler._recent_targets import RecentTargets
from evenbatch.sampler._sources import sources_of
from evenbatch.sampler._steps import Batch, Step, StepWeight, in_order
from evenbatch.sampler._weights import Weights, stages_of


@dataclass(frozen=True)
class Served:
    """What the finished steps have taken from one source, on all ranks.

    Attributes:
        samples: Their count, with a sample counted each time that it was served.
        size: Their summed size, in the first dimension.
        share: Its share of all sources' size, or of their samples with `by="samples"`.
        passes: How many times the source has been gone through, such as 1.5.
    """

    samples: int
    size: float
    share: float
    passes: float


class MixtureSampler:
    """Yield this rank's batches of a mixture, as lists of indices into the sources laid end to end.

    >>> sizes = {"web": [3, 5, 2, 6] * 50, "code": [4] * 50}
    >>> sampler = MixtureSampler(sizes, 16, layout="packed", weights={"web": 3, "code": 1}, steps=100)
    >>> len(list(sampler)), round(sampler.served()["code"].share, 2)
    (100, 0.25)

    It takes the options of `evenbatch.BatchSampler`, but for `epoch` and `shuffle`, and these. No slot is ever empty.

    Args:
        sizes: Each source's name and its sizes, which may be a memory map. They are not copied, so do not change them.
        steps: The length of the run.
        weights: Each source's share, on any scale. By default its own total. For stages, a dict of those, keyed by
            each stage's first step.
        by: Whether weights are shares of the summed "size", in the first dimension, or of the "samples".
        window: The most steps that are planned at a time. By default about 260,000 samples' worth. A window stops
            short of the end of a source's pass.
    """

    def __init__(
        self,
        sizes: Mapping[str, ArrayLike],
        budget: Budget = None,
        *,
        steps: int,
        weights: Weights = None,
        by: Literal["size", "samples"] = "size",
        window: int | None = None,
        layout: Layout | Sequence[Layout] = "padded",
        rank: int | None = None,
        ranks: int | None = None,
        group: Any = None,
        accumulate: int = 1,
        seed: int = 0,
        cost: Cost | Sequence[Cost] | None = None,
        max_samples: int | None = None,
        fair: bool | None = None,
        jitter: float = 0.02,
        multiple_of: int | Sequence[int] = 1,
        oversize: Oversize = "error",
        empty: Literal["error", "filler"] = "error",
    ) -> None:
        one_of("empty", empty, ("error", "filler"))
        one_of("by", by, ("size", "samples"))
        self._place = find_place(rank, ranks, group)
        options = Options.among(locals(), ranks=self._place.ranks)
        self._accumulate, self._recent_targets = options.accumulate, RecentTargets(options)
        self._steps = whole("steps", steps, least=1, most=sys.maxsize // options.accumulate)
        window = None if window is None else whole("window", window, least=1, most=2**31)
        sources = sources_of(sizes, options)
        if weights is None:
            weights = {one.name: float(one.totals[0]) if by == "size" else one.kept for one in sources}
            weights = weights if any(weights.values()) else dict.fromkeys(weights, 1.0)  # for `Mixer` to say why not
        self._mixer = Mixer(sources, options, stages_of(weights, list(sizes)), by, window)
        self._run = _Run(self._mixer, Progress(0, [Cursor()] * len(sources)))
        self._loops: Loops[_Run] = Loops(self._accumulate)
        self._unagreed: _Run | None = None  # one that follows a loop which other ranks may not have run
        self._finished: _Run | None = None  # one that a loop has served to its end, and only a peek may see again

    @property
    def rank(self) -> int:
        """This process's data-parallel rank, from 0."""
        return self._place.rank

    @property
    def ranks(self) -> int:
        """The number of data-parallel ranks."""
        return self._place.ranks

    @property
    def remaining(self) -> int:
        """The batches from where the current loop began: fewer than `len(self)` after a resume or an earlier loop."""
        return max(self._steps - self._run.start, 0) * self._accumulate

    def __len__(self) -> int:
        """This rank's batches in the whole run, even after a resume."""
        return self._steps * self._accumulate

    def __iter__(self) -> Iterator[list[int]]:
        self._place.check_still_true()
        self._place.check_not_sharded_by(sys._getframe(1).f_locals.get("self"), len(self))
        check_mixture_resumed(self)
        return Indices(self)

    def steps(self, loader: Iterable[Batch]) -> Iterator[Step[Batch]]:
        """Group the batches of a loader over this sampler into steps. Every rank must call it.

        A step counts as served once it is handed out, so take `state_dict()` after its update.
        """
        self._loops.stepping = None
        batches = in_order(loader)
        self._move_on()
        self._check_ranks_agree()
        loops = self._loops
        self._check_not_finished(self._run)
        if not self._place.connected:
            self._check_agreed(self._run)
        for taken in loops.steps(batches, self._run, self.remaining):
            weight = StepWeight(self._place, partial(loops.add_targets, self._recent_targets))
            yield Step(taken, [True] * len(taken), weight)

    def served(self, consumed: int | None = None) -> dict[str, Served]:
        """What the finished steps have taken from each source, over all resumes. `consumed` is as in `state_dict`."""
        run, steps = self._loops.position(self._run, self.remaining, consumed)
        cursors = run.progress(run.start + steps)[1].cursors
        amounts = [cursor.size if self._mixer.by == "size" else cursor.samples for cursor in cursors]
        total = sum(amounts) or 1
        return {
            source.name: Served(cursor.samples, cursor.size, amount / total, cursor.passed / len(source.sizes))
            for source, cursor, amount in zip(self._mixer.sources, cursors, amounts, strict=True)
        }

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Which samples the finished steps have served, on all ranks. It is plain JSON, and the same on every rank.

        Args:
            consumed: The batches that this rank has used since the loop began, rounded down to a whole step. By
                default, what `steps()` has handed out, or else what the loop has taken from its loader.
        """
        return self._state(*self._loops.position(self._run, self.remaining, consumed))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the state's step, with these sources, weights and options, whichever it was saved under."""
        mixer = self._mixer
        start, now = read_state(state, mixer.sources, mixer.options.seed, mixer.by)
        self._recent_targets.load(self._recent_targets.counts_in(state))
        self._run, self._loops = _Run(mixer, now), Loops(self._accumulate)
        if now.step > start.step:  # the saved window is followed if these settings make its first steps again
            window, done = mixer.window(start), now.step - start.step
            if done <= window.steps and window.after(done).fields() == now.fields():
                self._run = _Run(mixer, now, window)

    def _load_for_loader(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict(state)

    def _begin_loop(self) -> "Loop[_Run]":
        self._move_on()
        return self._loops.begin(self._run, self.remaining)

    def _move_on(self) -> None:
        """Go on from the finished steps of the last loop."""
        last = self._loops.last
        if self._loops.stepping or last is None or last.route is not self._run or not last.length:
            return
        if last.draws.ended:
            self._finished = self._run
            return
        _, steps = self._loops.position(self._run, self.remaining, None)
        self._run = self._run.after(steps)
        self._unagreed = self._run if self.ranks > 1 and not last.by_steps else None

    def _check_may_go_on(self, loop: "Loop[_Run]") -> None:
        if loop.route is self._finished:
            loop.peek = loop.length  # so that it does not take the position back
        self._check_not_finished(loop.route)
        self._check_agreed(loop.route)

    def _check_not_finished(self, run: "_Run") -> None:
        if run is self._finished:
            raise RuntimeError(
                "The mixture has served all its steps, and has no epochs. Loop over it once, and raise steps for more. "
                "To serve the same batches again, build a new sampler."
            )

    def _check_agreed(self, run: "_Run") -> None:
        if run is self._unagreed:
            raise RuntimeError(
                "This is a new loop, which goes on from the last, but the other ranks may not have run that one. Loop "
                "over sampler.steps(loader) each time, or keep one iter(loader) for the whole run."
            )

    @property
    def _sample_count(self) -> int:
        return sum(len(source.sizes) for source in self._mixer.sources)

    def _indices(self, run: "_Run", turn: int) -> list[int]:
        window = run.window_at(run.start + turn // self._accumulate)
        return window.batch(((run.start - window.start.step) * self._accumulate + turn) * self.ranks + self.rank)

    def _state(self, run: "_Run", steps: int) -> dict[str, Any]:
        return run.state(run.start + steps) | {"recent_targets": self._recent_targets.state()}

    def _check_ranks_agree(self) -> None:
        mixer, window = self._mixer, self._run.window_at(self._run.start)
        digest = hashlib.sha256(window.indices.tobytes() + window.plan.offsets.tobytes()).hexdigest()
        facts = {"steps": self._steps, "weights": mixer.stages, "position": self._run.start, "plan": digest}
        self._place.check_all_hold(facts | {"sizes": [source.fingerprint for source in mixer.sources]})


def first_steps(sampler: MixtureSampler, samples: int) -> tuple[Ints, Ints]:
    """The indices and offsets of all ranks' batches, until the run ends or has served that many samples."""
    indices, counts, step = [], [], 0
    while step < sampler._steps and samples > 0:
        window = sampler._run.window_at(step)
        offsets = window.plan.offsets[: min(window.steps, sampler._steps - step) * window.plan.slots + 1]
        indices.append(window.indices[: offsets[-1]])
        counts.append(np.diff(offsets))
        step, samples = step + window.steps, samples - offsets[-1]
    return np.concatenate(indices), np.append(0, np.cumsum(np.concatenate(counts)))


class _Run:
    """The windows from a position on. It keeps where each began, and the last two plans."""

    def __init__(self, mixer: Mixer, now: Progress, window: Window | None = None) -> None:
        self._mixer, self._now, self.start = mixer, now, now.step
        self._starts, self._recent = ([window.start], [window]) if window else ([now], [])

    def after(self, steps: int) -> "_Run":
        """The same windows, from that many steps later."""
        if not steps:
            return _Run(self._mixer, self._now, self.window_at(self.start))
        return _Run(self._mixer, self.progress(self.start + steps)[1], self.window_at(self.start + steps - 1))

    def window_at(self, step: int) -> Window:
        while True:
            for window in self._recent:
                if 0 <= step - window.start.step < window.steps:
                    return window
            start = self._starts[bisect_right(self._starts, step, key=lambda progress: progress.step) - 1]
            if self._recent and (last := self._recent[-1]).start.step == start.step:
                self._starts.append(last.after(last.steps))
            else:
                self._recent = [*self._recent[-1:], self._mixer.window(start)]

    def progress(self, step: int) -> tuple[Progress, Progress]:
        """At the start of the window that holds the last finished step, and after that step."""
        if step == self.start:
            return self._starts[0], self._now
        window = self.window_at(step - 1)
        return window.start, window.after(step - window.start.step)

    def state(self, step: int) -> dict[str, Any]:
        return state_of(self._mixer.sources, self._mixer.options.seed, self._mixer.by, *self.progress(step))
