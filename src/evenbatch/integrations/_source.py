"""What the loader asks of the place that its batches come from: an epoch's plan, a mixture or a stream."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from evenbatch._support.types import Floats
from evenbatch.sampler import Served

Position = Callable[[], dict[str, Any]]  # gives this rank's state at some step, and costs little until it is called


@dataclass(frozen=True, eq=False)
class Batch:
    """One batch of a step.

    Attributes:
        data: What the collator made.
        samples: Their count, which is 0 for a filler.
        sizes: Their planned sizes, of shape (samples, dimensions). A filler's is its one sample's.
    """

    data: Any
    samples: int
    sizes: Floats

    def copy_of_data(self) -> Any:
        """For a user's code, which may pop the labels that are still to be counted."""
        return copy.copy(self.data) if isinstance(self.data, Mapping | list) else self.data


class Source(Protocol):
    sampler: Any

    @property
    def length(self) -> int | None:
        """This rank's batches in a whole epoch, if that is known."""

    def served(self, consumed: int) -> dict[str, Served]: ...

    def steps(self) -> Iterator[tuple[list[Batch], Position]]:
        """The rest of the epoch: each step's batches, and the position after it."""

    def position(self) -> Position:
        """Where `steps` would begin. It is asked before any is drawn."""

    def to_checkpoint(self, state: dict[str, Any]) -> dict[str, Any]:
        """What the first rank writes for all of them."""

    def load(self, saved: Mapping[str, Any]) -> None:
        """Go to the position of a checkpoint. This may replace `sampler`."""
