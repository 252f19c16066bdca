"""A user's `DataLoader`, made to follow an epoch's plan, a mixture or a stream. Every integration serves through this.

It is not a `DataLoader` itself, so no library shards it again or swaps its sampler. Trainers draw ahead, so its saved
position moves only when its adapter says that a step is finished.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any, Literal

import torch.distributed as dist
from numpy.typing import ArrayLike

from evenbatch._support.launch import check_is_alone
from evenbatch._support.types import Budget
from evenbatch.integrations._indexed import IndexedSource
from evenbatch.integrations._iterable import IterableSource
from evenbatch.integrations._loader_checks import is_iterable
from evenbatch.integrations._size_check import SizeCheck
from evenbatch.integrations._source import Batch as Batch
from evenbatch.integrations._source import Position, Source
from evenbatch.sampler import Served
from evenbatch.sampler._internal import RecentTargets, kind_of_state, recent_targets

Sizes = ArrayLike | Mapping[str, ArrayLike] | Callable[[Any], Any] | None  # a plan's, a mixture's or a stream's
Kind = Literal["epoch", "mixture", "stream"]


class Loader:
    """Serves this rank's steps. `owner` names the library's object that decides `rank`, `ranks` and `accumulate`.

    Attributes:
        accumulate: The batches in a step. A `step_budget` overrules the argument, and the adapter passes this on.
        consumed: The batches of the finished steps, since the epoch began or a state was loaded.
    """

    def __init__(
        self,
        plain: Any,
        sizes: Sizes,
        budget: Budget,
        options: Mapping[str, Any],
        owner: str,
        *,
        rank: int,
        ranks: int,
        accumulate: int,
        dataset: Any = None,
        collate: Callable[[list[Any]], Any] | None = None,
        check_sizes: bool = True,
    ) -> None:
        if ranks == 1 and not dist.is_initialized():
            check_is_alone()
        self.dataset = plain.dataset if dataset is None else dataset
        self.kind, self.ranks = kind_of(self.dataset, sizes), ranks
        options = with_fixed(options, owner, {"rank": rank, "ranks": ranks})
        if options.get("step_budget") is None:
            options = with_fixed(options, owner, {"accumulate": accumulate})
        source = IterableSource if self.kind == "stream" else IndexedSource
        collate = collate or options.pop("collate", plain.collate_fn)
        size_check = SizeCheck(collate, budget, options.get("layout", "padded")) if check_sizes else None
        self._source: Source = source(plain, self.dataset, collate, sizes, budget, options, size_check)
        self.accumulate: int = self.sampler.accumulate
        self._begin()

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("A stream has no length.")
        return self.length

    def __bool__(self) -> bool:
        return True

    @property
    def sampler(self) -> Any:
        """The `BatchSampler`, `MixtureSampler` or `Stream`. Loading a state may replace it."""
        return self._source.sampler

    @property
    def recent_targets(self) -> RecentTargets:
        return recent_targets(self.sampler)

    @property
    def epoch(self) -> int:
        """A mixture is one epoch, which lasts the whole run."""
        return self._epoch

    @property
    def length(self) -> int | None:
        """This rank's batches in a whole epoch. A stream does not know."""
        return self._source.length

    @property
    def start(self) -> int:
        """The batch at which a trainer, which counts to `length`, must begin in order to end with the epoch."""
        if self.length is None:
            return 0
        if self.sampler.remaining > self.length:
            raise ValueError("The rest of the epoch needs more steps than all of it. Resume with the budget it had.")
        return self.length - self.sampler.remaining

    def steps(self) -> Iterator[list[Batch]]:
        """The rest of the epoch, from the last finished step. Steps that were drawn and not finished come again."""
        for number in count(self.consumed // self.accumulate):
            ahead = number - self.consumed // self.accumulate
            if ahead == len(self._unfinished) and not self._draw():
                return
            yield self._unfinished[ahead][0]

    def endless_steps(self) -> Iterator[list[Batch]]:
        """The same, and then those of each later epoch."""
        yield from self.steps()
        while True:
            self.set_epoch(self.epoch + 1)
            if self.exhausted():
                raise ValueError("The dataset has no samples that fit the budget. Give it some.")
            yield from self.steps()

    def served(self) -> dict[str, Served]:
        """What the finished steps have taken from each source of a mixture. Anything else has none."""
        return self._source.served(self.consumed)

    def exhausted(self) -> bool:
        """Whether every step of the epoch is finished. It may draw one to find out."""
        return not self._unfinished and not self._draw()

    def same_samples(self, other: "Loader") -> bool:
        """Whether the state of `other` is a position in this loader's data."""
        if self.kind == other.kind == "epoch":
            return self._position()["sizes"] == other._position()["sizes"]
        return self.dataset is other.dataset

    def finish_step(self) -> None:
        """Move the saved position past the oldest step that was drawn."""
        _, self._position = self._unfinished.popleft()
        self.consumed += self.accumulate

    def set_epoch(self, epoch: int) -> None:
        """Begin another epoch. The current one keeps its position."""
        if self.sampler.has_epochs and epoch != self.epoch:
            self.sampler.set_epoch(epoch)
            self._begin()

    def state_dict(self) -> dict[str, Any]:
        """The position after the finished steps. For a stream, every process must call it."""
        return self._source.to_checkpoint(self._position())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._source.load(state)
        self._begin()

    def _begin(self) -> None:
        self.consumed, self._epoch = 0, self.sampler.epoch
        self._position = self._source.position()
        self._unfinished: deque[tuple[list[Batch], Position]] = deque()
        self._rest = self._source.steps()

    def _draw(self) -> bool:
        """After a failure, the next loop reads again from the last finished step."""
        try:
            drawn = next(self._rest, None)
        except BaseException:
            self.sampler.load_state_dict(self._position())
            self._begin()
            raise
        if drawn:
            self._unfinished.append(drawn)
        return drawn is not None


def kind_of(dataset: Any, sizes: Sizes) -> Kind:
    return "stream" if is_iterable(dataset) else "mixture" if isinstance(sizes, Mapping) else "epoch"


def kind_of_checkpoint(state: Any) -> str | None:
    """None if no loader of ours saved it."""
    return "stream" if isinstance(state, Mapping) and "streams" in state else kind_of_state(state)


def with_fixed(options: Mapping[str, Any], owner: str, fixed: Mapping[str, int]) -> dict[str, Any]:
    for name, value in fixed.items():
        if options.get(name, value) != value:
            raise ValueError(f"{name} is {options[name]!r}, but the {owner}'s is {value}. Set it there, and not here.")
    return {**options, **fixed}
