"""Group a loader's batches into steps."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

Batch = TypeVar("Batch")


@dataclass(frozen=True)
class Step(Generic[Batch]):
    """This rank's part of one optimiser update. `real[i]` is false where `batches[i]` is a filler, to weigh zero."""

    batches: list[Batch]
    real: list[bool]


def in_order(loader: Iterable[Batch]) -> Iterator[Batch]:
    """Call it before reading the sampler's position, because a `StatefulDataLoader` loads its state here."""
    if not getattr(loader, "in_order", True):
        raise ValueError("The loader has in_order=False, which mixes up the steps. Build it with in_order=True.")
    return iter(loader)


def grouped(batches: Iterator[Batch], remaining: int, accumulate: int) -> Iterator[list[Batch]]:
    for _ in range(remaining // accumulate):
        taken = list(islice(batches, accumulate))
        if len(taken) < accumulate:
            raise _other_loader("fewer", remaining)
        yield taken
    for _ in batches:
        raise _other_loader("more", remaining)


def _other_loader(how_many: str, remaining: int) -> RuntimeError:
    return RuntimeError(
        f"The loader gave {how_many} than the sampler's {remaining:,} batches. Build it with batch_sampler=sampler, "
        "and do not shard it again, as accelerator.prepare does."
    )
