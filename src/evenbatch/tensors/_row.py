"""The flat row: where its samples lie, how it is made, and how it reaches a model's layers.

A row is handed down as the keyword `flat_row`, which transformers passes on to every layer, and which checkpointing
keeps for the second pass. It says nothing of positions, which stay an input of the model with any number of axes.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from evenbatch._support.types import Ints
from evenbatch.tensors._transfers import to_device, to_host

# What tells a model of the row. A tower has boundaries of its own under the same names, so it must get none of these.
ROW_KEYWORDS = ("flat_row", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "used_length")


class Bounds(NamedTuple):
    """On the host. Each of the first two says where every span begins, and where the last ends."""

    queries: Tensor  # in the row
    keys: Tensor  # in the spans' keys, laid end to end
    used: Tensor  # where the filling of `concat(length=)` begins


class FlatRow:
    """A flat row's spans. A span is a sample, or the end of one. It attends to its prefix, and then to itself.

    It is no dataclass or tuple, because wrappers would move the tensors inside those to the device.

    Args:
        bounds: Where the spans lie.
        gather_keys: From a layer's keys or values, of shape (1, tokens, heads, width), to each span's in turn. The
            prefixes lie in this row. None if no span has such a prefix.
        attend_across_ranks: For prefixes that lie on other ranks. It takes the place of `attend_row`, from a layer's
            inputs and its `AttentionSpec`, since a window decides which keys must be fetched.
        positions_run_on: Whether the model works out the positions itself, as for one long sample. Its language model
            must then restart them at each span.
    """

    def __init__(
        self,
        bounds: Bounds,
        gather_keys: Callable[[Tensor], Tensor] | None = None,
        attend_across_ranks: Callable[[list[Tensor], Any], Tensor] | None = None,
        positions_run_on: bool = False,
    ) -> None:
        self._bounds, self._gather_keys = bounds, gather_keys
        self.attend_across_ranks, self.positions_run_on = attend_across_ranks, positions_run_on

    @classmethod
    def of_lengths(cls, lengths: Sequence[int]) -> "FlatRow":
        return cls.of_batch({"cu_seq_lens_q": torch.tensor([0, *accumulate(lengths)])})

    @classmethod
    def of_batch(cls, batch: Mapping[str, Any]) -> "FlatRow":
        """From the boundaries under transformers' names, as `concat` gives them."""
        starts, used = batch["cu_seq_lens_q"], batch.get("used_length")
        starts, used = to_host({"starts": starts, "used": starts[-1].clone() if used is None else used}).values()
        return cls(Bounds(starts, starts, used))

    @property
    def bounds(self) -> Bounds:
        return self._bounds

    @property
    def gather_keys(self) -> Callable[[Tensor], Tensor] | None:
        return self._gather_keys

    @property
    def tokens(self) -> int:
        """With any filling."""
        return int(self.bounds.queries[-1])

    def sample_lengths(self) -> list[int]:
        """Of the spans that are neither empty nor filling."""
        starts = self.bounds.queries
        return [length for length in starts[starts <= self.bounds.used].diff().tolist() if length]

    def span_numbers(self, tokens: int) -> Tensor:
        """The span of each token."""
        return torch.searchsorted(self.bounds.queries, torch.arange(tokens, device="cpu"), right=True) - 1

    def depths(self, tokens: int) -> Tensor:
        """How many tokens of its own sample come before each token."""
        spans = self.span_numbers(tokens)
        to_end = self.bounds.queries[spans + 1] - torch.arange(tokens, device="cpu")
        return self.bounds.keys.diff()[spans] - to_end


class _InProgress(threading.local):
    """The `flat_row` of the call that this thread is in, for the places that the keyword cannot reach.

    Those are masks, rotary embeddings, and a language model beside a tower. All come before the layers, so
    checkpointing never runs them again. A layer sets it anew for a mixer inside it.
    """

    def __init__(self) -> None:
        self.row: FlatRow | None = None


in_progress = _InProgress()


@contextmanager
def in_row(row: FlatRow | None) -> Iterator[None]:
    outer, in_progress.row = in_progress.row, row
    try:
        yield
    finally:
        in_progress.row = outer


class Flattening(NamedTuple):
    row: FlatRow
    inputs: dict[str, Any]  # each field in the shape (1, tokens), on the device, and `flat_row`
    places: list[Ints]  # in the row, of each sample's tokens

    @property
    def tokens(self) -> int:
        return int(self.row.bounds.used)


def flatten(fields: Mapping[str, Ints], lengths: Sequence[int], share: bool, device: torch.device) -> Flattening:
    """Make a row of samples. Each of `fields` has a whole number for every token of theirs, end to end.

    With `share`, samples that begin alike in all fields hold that beginning once. In sorted order, a sample's longest
    prefix in common with any before it is that with its neighbour. So each adds one span, the rest of itself, and the
    row holds each branch of the tree of prefixes once.
    """
    table = np.stack(list(fields.values()), axis=1)
    samples = np.split(table, np.cumsum(lengths)[:-1])
    order = sorted(range(len(samples)), key=lambda number: samples[number].tobytes()) if share else range(len(samples))
    places: list[Any] = [None] * len(samples)
    spans, span_keys, end, previous = [table[:0]], [], 0, None
    for number in order:
        common = common_prefix(samples[number], samples[previous]) if share and previous is not None else 0
        rest = samples[number][common:]
        places[number] = end + np.arange(len(rest))
        if common and previous is not None:
            places[number] = np.concatenate([places[previous][:common], places[number]])
        if len(rest):
            spans.append(rest)
            span_keys.append(places[number])
        end, previous = end + len(rest), number

    starts, key_starts = list(accumulate(map(len, spans))), [0, *accumulate(map(len, span_keys))]
    gather_keys = _Selection(to_device(np.concatenate(span_keys), device)) if key_starts != starts else None
    row = FlatRow(Bounds(torch.tensor(starts), torch.tensor(key_starts), torch.tensor(end)), gather_keys)
    columns = to_device(np.concatenate(spans).T.copy(), device)
    return Flattening(row, {**dict(zip(fields, columns[:, None], strict=True)), "flat_row": row}, places)


class _Selection:
    """Gathers keys that all lie in the row."""

    def __init__(self, places: Tensor) -> None:
        self._places = places

    def __call__(self, states: Tensor) -> Tensor:
        return states.index_select(1, self._places.to(states.device))


def common_prefix(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = np.nonzero(first[:length] != second[:length])[0]
    return int(differences[0]) if len(differences) else length
