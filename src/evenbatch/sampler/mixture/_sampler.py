"""Serve one rank's batches of several datasets, drawn by weight for a number of steps."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from evenbatch._support.checks import one_of, whole
from evenbatch._support.types import Budget, Ints, Layout, Oversize
from evenbatch.planning import Cost
from evenbatch.planning._internal import Options, with_turns
from evenbatch.sampler._foreign_options import NOT_FOR_MIXTURES
from evenbatch.sampler._index_sampler import IndexSampler
from evenbatch.sampler._lightning import check_mixture_resumed
from evenbatch.sampler._loops import Loop
from evenbatch.sampler._ranks import find_ranks
from evenbatch.sampler._weights import Weights, stages_of
from evenbatch.sampler.mixture._mixer import Mixer
from evenbatch.sampler.mixture._passes import MaxPasses, ends_of
from evenbatch.sampler.mixture._schedule import MixtureSchedule, resumed
from evenbatch.sampler.mixture._sources import sources_of, typical_sizes
from evenbatch.sampler.mixture._state import Cursor, Progress, read_state


@NOT_FOR_MIXTURES.refused_by
class MixtureSampler(IndexSampler[MixtureSchedule]):
    """Yield this rank's batches of a mixture, as lists of indices into the sources laid end to end.

    >>> sizes = {"web": [3, 5, 2, 6] * 50, "code": [4] * 50}
    >>> sampler = MixtureSampler(sizes, 16, layout="packed", weights={"web": 3, "code": 1}, steps=100)
    >>> len(list(sampler)), round(sampler.served()["code"].share, 2)
    (100, 0.25)

    It takes the options of `evenbatch.BatchSampler`, but for `epoch`, `shuffle` and `buckets`, and these. No slot is
    ever empty.

    Args:
        sizes: Each source's name and its sizes, which may be a memory map. They are not copied, so do not change them.
        steps: The length of the run.
        weights: Each source's share, on any scale. By default its own total. For stages, a dict of those, keyed by
            each stage's first step.
        by: Whether weights are shares of the summed "size", in the first dimension, or of the "samples".
        window: The most steps that are planned at a time. By default about 260,000 samples' worth. A window stops
            short of the end of a source's pass.
        max_passes: A number, or a dict with one for some sources. A source that reaches it drops out, and the others
            keep their ratios.
    """

    has_epochs = False

    def __init__(
        self,
        sizes: Mapping[str, ArrayLike],
        budget: Budget = None,
        *,
        steps: int,
        weights: Weights = None,
        by: Literal["size", "samples"] = "size",
        window: int | None = None,
        max_passes: MaxPasses = None,
        layout: Layout | Sequence[Layout] = "padded",
        rank: int | None = None,
        ranks: int | None = None,
        group: Any = None,
        accumulate: int = 1,
        step_budget: Budget = None,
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
        rank_group = find_ranks(rank, ranks, group)
        options = Options.among(locals(), ranks=rank_group.ranks)
        window = None if window is None else whole("window", window, least=1, most=2**31)
        sources = sources_of(sizes, with_turns(options, None))
        if weights is None:
            weights = {source.name: source.amount(by) for source in sources}
            weights = weights if any(weights.values()) else dict.fromkeys(weights, 1.0)  # for `Mixer` to say why not
        stages = stages_of(weights, list(sizes))
        if step_budget is not None:
            options = with_turns(options, typical_sizes(sources, stages, by))
        self._steps = whole("steps", steps, least=1, most=sys.maxsize // options.accumulate)
        self._mixer = Mixer(sources, options, stages, by, window, ends_of(max_passes, sources))
        if self._steps > (most := self._mixer.most_steps()):
            raise ValueError(
                f"steps is {self._steps:,}, but under max_passes the sources may run out after {most:,}. Train for "
                f"{most:,} steps or fewer, or raise max_passes."
            )
        schedule = MixtureSchedule(self._mixer, self._steps, Progress(0, [Cursor()] * len(sources)))
        super().__init__(options, rank_group, schedule, sum(len(source.sizes) for source in sources))
        self._finished: MixtureSchedule | None = None  # one that a loop has served to its end

    def set_epoch(self, epoch: int) -> None:
        """Do nothing, as a mixture has no epochs. Trainers call it on every sampler."""

    def _follow_lightning(self) -> None:
        check_mixture_resumed(self)

    def _resumed(self, state: Mapping[str, Any]) -> MixtureSchedule:
        mixer = self._mixer
        return resumed(mixer, self._steps, *read_state(state, mixer.sources, mixer.options.seed, mixer.by))

    def _follow_loop(self, last: Loop[MixtureSchedule]) -> None:
        """Go on from its finished steps."""
        if not last.length:
            return
        if last.draws.ended:
            self._finished = self._schedule
            return
        _, steps = self._loops.position(self._schedule, None)
        self._schedule = self._schedule.after(steps)
        self._unagreed = self._schedule if self.ranks > 1 and not last.by_steps else None

    def _check_may_go_on(self, loop: Loop[MixtureSchedule]) -> None:
        if loop.schedule is self._finished:
            loop.peek = loop.length  # so that it does not take the position back
        self._check_may_begin(loop.schedule)

    def _check_may_begin(self, schedule: MixtureSchedule) -> None:
        if schedule is self._finished:
            raise RuntimeError(
                "The mixture has served all its steps, and has no epochs. Loop over it once, and raise steps for more. "
                "To serve the same batches again, build a new sampler."
            )
        if schedule is self._unagreed:
            raise RuntimeError(
                "This is a new loop, which goes on from the last, but the other ranks may not have run that one. Loop "
                "over sampler.steps(loader) each time, or keep one iter(loader) for the whole run."
            )


def first_steps(sampler: MixtureSampler, samples: int) -> tuple[Ints, Ints]:
    """The indices and offsets of all ranks' batches, until the run ends or has served that many samples."""
    indices, counts, step = [], [], 0
    while step < sampler._steps and samples > 0:
        window = sampler._schedule.window_at(step)
        offsets = window.plan.offsets[: min(window.steps, sampler._steps - step) * window.plan.slots + 1]
        indices.append(window.indices[: offsets[-1]])
        counts.append(np.diff(offsets))
        step, samples = step + window.steps, samples - offsets[-1]
    return np.concatenate(indices), np.append(0, np.cumsum(np.concatenate(counts)))
