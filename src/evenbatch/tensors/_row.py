"""Where the samples lie in a flat row, and how to lay out samples that begin alike."""

import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evenbatch._support.types import Ints
from evenbatch.tensors._transfers import fetched, sent


class Row:
    """A flat row's spans. A span's tokens attend to its keys, which are the prefix that it shares and then itself.

    It is a plain class so that wrappers, which move a call's tensors to the device, leave these on the host.

    Args:
        bounds: Where each span begins, and the last ends.
        keys: The places in the row of each span's keys, end to end. None if no span has a prefix.
        key_bounds: Where each span begins in `keys`.
        used: Where the filling of `concat(length=)` begins.
    """

    def __init__(
        self, bounds: Tensor, keys: Tensor | None = None, key_bounds: Tensor | None = None, used: Tensor | None = None
    ) -> None:
        here = fetched({"bounds": bounds, "used": bounds[-1].clone() if used is None else used})
        self.bounds, self.used, self.keys = here["bounds"], here["used"], keys
        self.key_bounds = self.bounds if key_bounds is None else key_bounds

    @classmethod
    def of(cls, lengths: Sequence[int]) -> "Row":
        return cls(torch.tensor([0, *accumulate(lengths)]))

    def spans(self, tokens: int) -> Tensor:
        """The span of each token."""
        return torch.searchsorted(self.bounds, torch.arange(tokens, device="cpu"), right=True) - 1

    def depths(self, tokens: int) -> Tensor:
        """How many tokens of its own sample come before each token."""
        ends = self.spans(tokens) + 1
        return (
            self.key_bounds[ends] - self.key_bounds[ends - 1] - self.bounds[ends] + torch.arange(tokens, device="cpu")
        )


class _Call(threading.local):
    """The call that this thread is in. Masks and rotary embeddings are made with no sight of its keywords."""

    def __init__(self) -> None:
        self.row: Row | None = None
        self.stays_padded = False
        self.on_host: list[tuple[Tensor, Tensor]] = []  # a padded call's tensors, each with its copy


call = _Call()


def lay_out(samples: Sequence[Ints], share: bool, device: torch.device) -> tuple[Row, list[Ints], Ints]:
    """Return the row, the place in it of each sample's tokens, and for each place the token of the samples it holds.

    A sample is an array of shape (tokens, fields), and two tokens are alike if all their fields are. In sorted order, a
    sample's longest prefix in common with any before it is that with its neighbour. So it adds one span, the rest of
    itself, and the row holds each branch of the tree of prefixes once.
    """
    order = sorted(range(len(samples)), key=lambda number: samples[number].tobytes()) if share else range(len(samples))
    starts = [0, *accumulate(map(len, samples))]
    places: list[Any] = [None] * len(samples)
    bounds, keys, sources, before = [0], [], [np.zeros(0, np.int64)], None
    for number in order:
        common = common_prefix(samples[number], samples[before]) if share and before is not None else 0
        own = np.arange(len(samples[number]) - common)
        places[number] = (
            np.concatenate([places[before or 0][:common], bounds[-1] + own]) if common else bounds[-1] + own
        )
        before = number
        if len(own):
            bounds.append(bounds[-1] + len(own))
            keys.append(places[number])
            sources.append(starts[number] + common + own)
    key_bounds = [0, *accumulate(map(len, keys))]
    gathered = sent(np.concatenate(keys), device) if key_bounds != bounds else None
    return Row(torch.tensor(bounds), gathered, torch.tensor(key_bounds)), places, np.concatenate(sources)


def common_prefix(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = np.nonzero(first[:length] != second[:length])[0]
    return int(differences[0]) if len(differences) else length
