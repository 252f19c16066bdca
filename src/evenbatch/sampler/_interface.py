"""What an epoch's sampler, a mixture and a stream all offer, so that a caller need not know which it has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from evenbatch.planning._internal import Options
from evenbatch.sampler._ranks import RankGroup
from evenbatch.sampler._recent_targets import RecentTargets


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


class Sampler(ABC):
    """Serves one rank's batches in steps, and saves its position.

    Attributes:
        has_epochs: False for a mixture, whose epoch 0 lasts the whole run.
    """

    has_epochs: ClassVar[bool] = True

    def __init__(self, options: Options, group: RankGroup) -> None:
        self._options, self._group = options, group
        self._recent_targets = RecentTargets(options)

    @property
    def rank(self) -> int:
        """This process's data-parallel rank, from 0."""
        return self._group.rank

    @property
    def ranks(self) -> int:
        """The number of data-parallel ranks."""
        return self._group.ranks

    @property
    def accumulate(self) -> int:
        """The batches that this rank runs in each step."""
        return self._options.accumulate

    @property
    @abstractmethod
    def epoch(self) -> int:
        """The epoch that is being served."""

    @abstractmethod
    def set_epoch(self, epoch: int) -> None:
        """Begin another epoch. The current one keeps its position."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The position after the finished steps."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, whichever options it was saved under."""


def recent_targets(sampler: Sampler) -> RecentTargets:
    """The mean that a sampler saves in its state, for a loop that does not go through `steps`."""
    return sampler._recent_targets


def check_not_before(loaded_epoch: int, epoch: int, name: str) -> None:
    """For `set_epoch`. `name` is what users call the sampler."""
    if epoch < loaded_epoch:
        raise ValueError(
            f"epoch is {epoch}, but the loaded state is from epoch {loaded_epoch}, so samples would be served again. "
            f"Loop over range({name}.epoch, epochs)."
        )
