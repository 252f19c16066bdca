"""Attention over a row of pieces. A piece is a span with a prefix, whose keys and values come from other ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from evenbatch._support.private_torch import is_in_backward_pass, saved_tensors_are_hooked
from evenbatch._support.types import Ints
from evenbatch.distributed.split._routes import Route, Segments, runs, starts_of
from evenbatch.tensors._internal import AttentionSpec, Bounds, FlatRow, attend_row, to_device


def row_of(pieces: Ints, group: Any, device: torch.device) -> FlatRow:
    """This rank's row. `pieces` has a row (sample, rank, start, stop) for each of the block's, in order of rank."""
    _, ranks, starts, stops = pieces.T
    here = ranks == dist.get_rank(group)
    attend = _Attention(pieces, group, device) if starts.any() else None
    return FlatRow(_bounds((stops - starts)[here], stops[here]), attend_across_ranks=attend)


class _Fetch(NamedTuple):
    """For one kind of layer."""

    route: Route
    span_keys: Tensor  # each span's in turn, among this rank's keys and then the fetched ones
    bounds: Bounds

    def keys_and_values(self, joined: Tensor, width: int) -> list[Tensor]:
        """From the two side by side, as (tokens, heads, both widths)."""
        at_hand, places = torch.cat([joined, self.route(joined)]), self.span_keys.to(joined.device)
        return [part.index_select(0, places) for part in (at_hand[..., :width], at_hand[..., width:])]


class _Attention:
    def __init__(self, pieces: Ints, group: Any, device: torch.device) -> None:
        self._pieces, self._group, self._device = pieces, group, device
        self._fetches: dict[tuple[int, int], _Fetch] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, inputs: list[Tensor], spec: AttentionSpec) -> Tensor:
        query, key, value, *sinks = inputs
        if (locality := (spec.window, spec.chunk)) not in self._fetches:
            self._fetches[locality] = _plan_fetch(self._pieces, *locality, self._group, self._device)
        fetch, width = self._fetches[locality], key.shape[-1]
        joined = torch.cat([key, value], dim=-1)[0].transpose(0, 1)
        fetched = fetch.keys_and_values(joined, width)
        by_head = [states.transpose(0, 1)[None] for states in fetched]
        output = attend_row([query, *by_head, *sinks], list(fetch.bounds), spec)
        is_recomputed = saved_tensors_are_hooked() or is_in_backward_pass()  # which keeps no keys either
        if is_recomputed or not output.requires_grad:
            return output
        joined = joined.detach()
        return _FetchAgain.apply(output, fetched, lambda: fetch.keys_and_values(joined, width))  # type: ignore[no-untyped-call]


class _FetchAgain(torch.autograd.Function):
    """Free the keys and values that attention has saved, and fill them again just before its backward pass.

    Kept for every layer, they would make a rank's memory follow the sample's length, and not the budget.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, fetched: list[Tensor], fetch: Callable[[], list[Tensor]]) -> Tensor:
        ctx.freed = [states.data for states in fetched], fetch  # writing to `data` is not seen as a change
        for states in fetched:
            states.untyped_storage().resize_(0)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.freed is not None:
            (emptied, fetch), ctx.freed = ctx.freed, None
            for states, contents in zip(emptied, fetch(), strict=True):
                states.untyped_storage().resize_(states.nbytes)
                states.copy_(contents)
        return gradient, None, None


def _plan_fetch(pieces: Ints, window: int, chunk: int, group: Any, device: torch.device) -> _Fetch:
    samples, ranks, starts, stops = pieces.T
    lengths, rank = stops - starts, dist.get_rank(group)
    here, in_row = np.flatnonzero(ranks == rank), starts_of(lengths, ranks)
    firsts = _first_keys(starts, window, chunk)
    # A rank fetches a key once. What an earlier piece of its own reaches or holds, it has.
    follows = np.append(False, (samples[1:] == samples[:-1]) & (ranks[1:] == ranks[:-1]))
    lacking_from = np.where(follows, np.maximum(firsts, np.roll(stops, 1)), firsts)

    shared = np.flatnonzero(np.isin(samples, np.intersect1d(samples[here], samples[starts > 0])))
    readers, holders = (shared[side] for side in np.nonzero(samples[shared, None] == samples[shared]))
    begins = np.maximum(lacking_from[readers], starts[holders])
    counts = np.minimum(starts[readers], stops[holders]) - begins
    concerns_us = (counts > 0) & ((ranks[readers] == rank) | (ranks[holders] == rank))
    readers, holders, begins, counts = (column[concerns_us] for column in (readers, holders, begins, counts))
    # Both sides order what travels by sample, and then by place in the sample.
    stride = int(stops.max())
    labels = samples[readers] * stride + begins
    segments = Segments(ranks[holders], in_row[holders] + begins - starts[holders], ranks[readers], labels, counts)

    arriving = np.flatnonzero(ranks[readers] == rank)
    arriving = arriving[labels[arriving].argsort()]
    at_hand = np.concatenate(
        [runs(samples[here] * stride + starts[here], lengths[here]), runs(labels[arriving], counts[arriving])]
    )
    order, keys = at_hand.argsort(kind="stable"), (stops - firsts)[here]
    first_keys = np.searchsorted(at_hand[order], samples[here] * stride + firsts[here])
    span_keys = order[runs(first_keys, keys)]
    return _Fetch(Route(segments, group, device), to_device(span_keys, device), _bounds(lengths[here], keys))


def _first_keys(starts: Ints, window: int, chunk: int) -> Ints:
    """The earliest token that each piece attends to. A window counts the token itself."""
    if chunk:
        return starts // chunk * chunk
    return np.maximum(starts - window + 1, 0) if window else np.zeros_like(starts)


def _bounds(queries: Ints, keys: Ints) -> Bounds:
    query_starts, key_starts = (torch.from_numpy(np.append(0, np.cumsum(counts))) for counts in (queries, keys))
    return Bounds(query_starts, key_starts, query_starts[-1].clone())
