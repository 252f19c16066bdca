"""Group a loader's batches into steps, and count those that are finished."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

from evenbatch._support.checks import whole

Batch = TypeVar("Batch")


@dataclass(frozen=True)
class Step(Generic[Batch]):
    """This rank's part of one optimiser update.

    Attributes:
        batches: The `accumulate` batches to run before the update.
        real: False for each batch that is a filler, whose loss must be multiplied by zero.
    """

    batches: list[Batch]
    real: list[bool]


def in_order(loader: Iterable[Batch]) -> Iterator[Batch]:
    """Call it before reading the sampler's position, because a `StatefulDataLoader` loads its state here."""
    if not getattr(loader, "in_order", True):
        raise ValueError("The loader has in_order=False, which mixes up the steps. Build it with in_order=True.")
    return iter(loader)


class Tally:
    """How far the latest pass over a sampler has come: by `steps` if it runs the pass, as loader workers draw ahead."""

    def __init__(self) -> None:
        self.drawn = 0  # batches
        self._stepped: int | None = None  # what `steps` has handed out, if the latest pass is its own
        self._stepping = False

    def begin_pass(self) -> None:
        self.drawn = 0
        if not self._stepping:
            self._stepped = None

    def steps(self, batches: Iterator[Batch], remaining: int, accumulate: int) -> Iterator[list[Batch]]:
        """Group the `remaining` batches of a pass. A step is finished once it is handed out."""
        self._stepped, self._stepping = 0, True
        try:
            for step in range(remaining // accumulate):
                if len(taken := list(islice(batches, accumulate))) < accumulate:
                    raise _other_loader("fewer", remaining)
                self._stepped = step + 1
                yield taken
            for _ in batches:
                raise _other_loader("more", remaining)
        finally:
            self._stepping = False

    def finished(self, consumed: int | None, remaining: int, accumulate: int) -> int:
        """The whole steps of this pass, by the caller's count of `consumed` batches if there is one."""
        if consumed is None:
            return self.drawn // accumulate if self._stepped is None else self._stepped
        if whole("consumed", consumed, least=0) > remaining:
            raise ValueError(
                f"consumed is {consumed}, but this pass has only {remaining} batches. Count this rank's batches since "
                "the pass began, not since the epoch or the run did."
            )
        return int(consumed) // accumulate


def _other_loader(how_many: str, remaining: int) -> RuntimeError:
    return RuntimeError(
        f"The loader gave {how_many} than the sampler's {remaining:,} batches. Build it with batch_sampler=sampler, "
        "and do not shard it again, as accelerator.prepare does."
    )
