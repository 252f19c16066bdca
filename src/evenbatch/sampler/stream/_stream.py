"""Serve even batches from iterables whose sizes are not known beforehand, and keep the position."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from evenbatch._support.checks import flag, one_of, whole
from evenbatch._support.types import Budget, Layout, Oversize
from evenbatch.planning import Cost
from evenbatch.planning._internal import Options, with_turns
from evenbatch.sampler._codec import sealed
from evenbatch.sampler._foreign_options import NOT_FOR_STREAMS
from evenbatch.sampler._interface import Sampler, check_not_before
from evenbatch.sampler._lightning import check_stream_resumed
from evenbatch.sampler._measure import size_of
from evenbatch.sampler._ranks import find_ranks
from evenbatch.sampler._steps import Step, StepWeight
from evenbatch.sampler._weights import Weights, check_names, stages_of
from evenbatch.sampler.stream._iterable_reader import IterableReader
from evenbatch.sampler.stream._other_ranks import state_of_rank
from evenbatch.sampler.stream._planner import StreamPlanner, StreamWindow
from evenbatch.sampler.stream._reader import MOST_WINDOW, SourceReader, check_arguments, check_iterable
from evenbatch.sampler.stream._shard_reader import ShardReader, shards_in

_log = logging.getLogger("evenbatch")
_LEAST_PADDED_BLEND = 64  # batches in a window. Fewer would pad one source's samples to the size of another's.


@NOT_FOR_STREAMS.refused_by
class Stream(Sampler):
    """Yield this rank's batches of any iterable, or of several that are drawn by weight.

    >>> stream = Stream(["to", "be", "or", "not"], budget=6)
    >>> sorted(word for batch in stream for word in batch)
    ['be', 'not', 'or', 'to']

    Like a file, it goes on from where the last loop over it stopped. After its end, a new loop begins the next epoch.
    It takes the options of `evenbatch.BatchSampler`, and these:

    Args:
        samples: This rank's own share of the samples, or `Shards` with all of them, or a dict of either.
        size: Gives a sample's size. By default it is the length of a text, of ids or of frames.
        collate: Turns a list of samples into a batch.
        weights: For a dict, as in `evenbatch.MixtureSampler`. By default they are equal. A source that ends drops out.
        by: Whether weights are shares of the summed "size", in the first dimension, or of the "samples".
        window: The batches' worth of samples that are read ahead, and planned together. A padded blend takes at
            least 64.
        check_samples: Whether to refuse ranks or workers that begin with the same samples, and a resume that reads
            other samples of the same sizes.
    """

    def __init__(
        self,
        samples: Iterable[Any] | Mapping[str, Iterable[Any]],
        budget: Budget = None,
        *,
        size: Callable[[Any], Any] = size_of,
        collate: Callable[[list[Any]], Any] = list,
        weights: Weights = None,
        by: Literal["size", "samples"] = "size",
        window: int = 256,
        check_samples: bool = True,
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
        shuffle: bool = True,
        fair: bool | None = None,
        jitter: float = 0.02,
        multiple_of: int | Sequence[int] = 1,
        oversize: Oversize = "error",
        empty: Literal["error", "filler"] = "error",
    ) -> None:
        self._fills = one_of("empty", empty, ("error", "filler")) == "filler"
        self._collate = collate
        one_of("by", by, ("size", "samples"))
        rank_group = find_ranks(rank, ranks, group)
        options = with_turns(Options.among(locals(), ranks=rank_group.ranks), None)
        super().__init__(options, rank_group)
        check_arguments(options, size=size, collate=collate)
        window = whole("window", window, least=1, most=MOST_WINDOW)
        if not isinstance(samples, Mapping) and weights is not None:
            raise ValueError("weights was given for a single iterable. Pass samples as a dict of iterables.")
        sources = samples if isinstance(samples, Mapping) else {"": samples}
        check_names("samples", sources)
        if len(sources) > 1 and "padded" in np.ravel(layout):
            window = max(window, _LEAST_PADDED_BLEND)
        steps = max(window // options.accumulate, 1)
        self._readers: dict[str, SourceReader] = {}
        for name, source in sources.items():
            check_iterable(label := f"samples[{name!r}]" if sources is samples else "samples", source)
            arguments = label, source, size, options, steps * options.accumulate
            reader = (
                ShardReader(*arguments, name=name, rank=self.rank) if shards_in(source) else IterableReader(*arguments)
            )
            reader.check_samples = flag("check_samples", check_samples)
            self._readers[name] = reader
        stages = stages_of(dict.fromkeys(sources, 1) if weights is None else weights, list(sources))
        self._planner = StreamPlanner(self._readers, stages, by, steps, options, self._group)
        self._window: StreamWindow | None = None
        self._loaded: dict[str, Any] | None = None  # a state from which the sources have yet to be read
        self._lengths: dict[str, Any] = {}  # of shared shards in an epoch that has ended, for a resume on other ranks
        self._real, self._loaded_epoch = True, 0
        self._begin(whole("epoch", epoch, least=0), 0)

    @property
    def epoch(self) -> int:
        """The epoch that is being served. A loop after the stream's end begins the next."""
        return self._planner.epoch

    @property
    def real(self) -> bool:
        """False if the last batch was a filler, whose loss must be multiplied by zero."""
        return self._real

    def __iter__(self) -> Iterator[Any]:
        for window in self._windows(self._fills):
            while window is self._window and window.served < len(window.batches):
                samples = window.batches[window.served]
                batch = self._collate(list(samples or self._planner.filler))
                window.served, self._real = window.served + 1, bool(samples)
                yield batch

    def steps(self) -> Iterator[Step[Any]]:
        """Yield this rank's part of each step. Every rank must call it, and all get as many.

        A step counts as served once it is handed out, so take `state_dict()` after its update.
        """
        accumulate = self.accumulate
        for window in self._windows(fills=True):
            while window is self._window and window.served < len(window.batches):
                if window.served % accumulate:
                    raise RuntimeError("A loop over the batches stopped inside a step. Finish it before steps().")
                taken = window.batches[window.served : window.served + accumulate]
                batches = [self._collate(list(samples or self._planner.filler)) for samples in taken]
                step = Step(batches, list(map(bool, taken)), StepWeight(self._group, self._recent_targets.add))
                window.served, self._real = window.served + accumulate, step.real[-1]
                yield step

    def set_epoch(self, epoch: int) -> None:
        """Begin another epoch, and tell the sources, also behind a loader. The current one keeps its position."""
        epoch = whole("epoch", epoch, least=0)
        self._is_finished_epoch = self._after_end and epoch == self.epoch - 1
        if self._is_finished_epoch:
            return
        check_not_before(self._loaded_epoch, epoch, "stream")
        self._planner.sets_epochs = True
        if epoch != self.epoch:
            self._begin(epoch, self._step)
        elif not (self._window or self._loaded):
            self._planner.tell_epoch()

    def state_dict(self) -> dict[str, Any]:
        """This rank's position after the whole steps that it has handed out. It holds no sample."""
        return position_of(self)()

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from a saved position. The sources are read again when the next batch is asked for.

        Args:
            state: This rank's, or a list with every rank's. `Shards` need the list to resume on other ranks.
        """
        state = state_of_rank(state, self._readers, self.rank, self.ranks)
        if state["sources"] and state["sources"].keys().isdisjoint(self._readers):
            raise ValueError(
                f"state is of the sources {list(state['sources'])}, and these are {list(self._readers)}. Keep each "
                "source's name."
            )
        for name in state["sources"].keys() & self._readers.keys():
            self._readers[name].check_entry(state["sources"][name])
        if gone := sorted(state["sources"].keys() - self._readers.keys()):
            _log.warning("The sources %s are gone, and their positions are forgotten. A weight of 0 keeps them.", gone)
        self._recent_targets.load(state)
        self._planner.sets_epochs, self._loaded_epoch = state["sets_epochs"], state["epoch"]
        self._begin(state["epoch"], state["step"] + state["done"])
        self._loaded = sealed("stream", state) if state["sources"] else None
        self._after_end, self._lengths = state.get("after_end", False), state.get("lengths", {})

    @property
    def _step(self) -> int:
        window = self._window
        return window.step + window.served // self.accumulate if window else self._first_step

    def _begin(self, epoch: int, step: int) -> None:
        self._first_step, self._ended = step, False
        self._after_end = False  # the state that was loaded was saved after the end of the epoch before this
        self._lengths = {}
        self._is_finished_epoch = False  # `set_epoch` then named that one, of which nothing is left
        self._window = self._loaded = None
        self._planner.begin(epoch)

    def _windows(self, fills: bool) -> Iterator[StreamWindow]:
        self._group.check_still_true()
        check_stream_resumed(self)
        loading = sys.modules.get("torch.utils.data")
        if loading and loading.get_worker_info() and self._group.connected:
            raise RuntimeError("A Stream cannot run in a loader's worker. Give it the DataLoader as its samples.")
        if self._is_finished_epoch:
            self._is_finished_epoch = False
            return
        if self._ended:
            self._begin(self.epoch + 1, self._step)
        while True:
            window = self._window
            if window is None or window.served == len(window.batches):
                if window and window.last:
                    self._ended = True
                    self._lengths = {name: reader.shared_lengths() for name, reader in self._readers.items()}
                    return
                self._advance()
                continue
            if window.needs_fillers and not fills:
                raise ValueError(
                    f"A rank has too few samples left for the steps from {self._step:,} on. Loop over stream.steps(), "
                    'or pass empty="filler", and weigh the fillers zero.'
                )
            yield window

    def _advance(self) -> None:
        """Plan the next window. After a failure, the sources are read again from the position before it."""
        position = position_of(self)
        try:
            if self._loaded:
                self._window, self._loaded = self._planner.resumed(self._loaded), None
            else:
                self._window, self._after_end = self._planner.following(self._window, self._step), False
        except BaseException:
            self.load_state_dict(position())
            raise


def position_of(stream: Stream) -> Callable[[], dict[str, Any]]:
    """A function that gives the position of now, whenever it is called. It costs next to nothing until then.

    Its recent targets are those at the call, since a loader that draws ahead asks before the steps are trained.
    """
    position = _position(stream)
    return lambda: position() | {"recent_targets": stream._recent_targets.state()}


def _position(stream: Stream) -> Callable[[], dict[str, Any]]:
    if (loaded := stream._loaded) is not None:
        return partial(dict, loaded)
    if (window := stream._window) is not None and not stream._ended:
        return partial(window.record.state, stream._step - window.record.fields["step"])
    unread: dict[str, Any] = {
        "done": 0,
        "sources": {},
        "source_states": {},
        "after_end": stream._ended or stream._after_end,
    }
    if any(stream._lengths.values()):
        unread["lengths"] = stream._lengths
    fields = stream._planner.fields(stream._step) | {"epoch": stream.epoch + stream._ended}
    return partial(sealed, "stream", fields | unread)
