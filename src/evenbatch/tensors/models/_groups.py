"""Take a flat row's samples out in groups, each a batch that is padded on the right, and put their outputs back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from evenbatch._support.types import Ints
from evenbatch.tensors._row import FlatRow
from evenbatch.tensors._transfers import to_device

_PADDING_SHARE, _PADDING_TOKENS = 0.15, 64  # what a group may waste, to save calls
_groupings: WeakKeyDictionary[FlatRow, dict[tuple[str, torch.device], "Grouping"]] = WeakKeyDictionary()


class Group(NamedTuple):
    rows: int
    length: int
    start: int  # in the flat row, of its first sample


@dataclass(frozen=True)
class Grouping:
    groups: list[Group]
    cells: Tensor  # for each cell of the groups in turn, the token of the row that fills it
    places: Tensor  # for each token of the row, its cell
    keywords: dict[str, Any]  # for the layer's call

    @property
    def tokens(self) -> int:
        return len(self.places)

    def split(self, values: Tensor) -> list[Tensor]:
        """From (1, tokens, ...) to each group's (rows, length, ...)."""
        cells = values[0].index_select(0, self.cells.to(values.device))
        parts = cells.split([group.rows * group.length for group in self.groups])
        return [part.unflatten(0, (group.rows, group.length)) for part, group in zip(parts, self.groups, strict=True)]

    def join(self, outputs: Sequence[Tensor]) -> Tensor:
        if any(output.shape[:2] != group[:2] for output, group in zip(outputs, self.groups, strict=True)):
            raise ValueError("it mixes tokens outside attention, in a layer that gives no output for each token")
        cells = torch.cat([output.flatten(0, 1) for output in outputs])
        return cells.index_select(0, self.places.to(cells.device))[None]


def grouping_of(row: FlatRow, rule: str, device: torch.device) -> Grouping:
    """Made once for all the layers of a call.

    Args:
        rule: Which samples share a group: "all", those of sizes "alike", those of "equal" size, or each "alone". With
            "flat" they stay end to end, and the keywords have their boundaries.
    """
    known = _groupings.setdefault(row, {})
    if (rule, device) not in known:
        known[rule, device] = _grouping(row, rule, device)
    return known[rule, device]


def boundaries_for_kernels(lengths: Sequence[int], device: torch.device) -> dict[str, Any]:
    """Under transformers' names. Convolutions and Mamba read `seq_idx`, and delta nets `cu_seq_lens_q`."""
    bounds = to_device(np.cumsum([0, *lengths], dtype=np.int32), device)
    samples = to_device(np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[None], device)
    longest = {"max_length_q": max(lengths), "max_length_k": max(lengths)}
    return {"seq_idx": samples, "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, **longest}


def _grouping(row: FlatRow, rule: str, device: torch.device) -> Grouping:
    starts, key_starts = row.bounds.queries.numpy(), row.bounds.keys.numpy()
    lengths = np.diff(key_starts)  # of whole samples, with their prefixes
    spans = np.flatnonzero(np.diff(starts))
    keywords = {}
    if rule == "flat":
        groups, cells, first_cells = [Group(1, int(key_starts[-1]), 0)], np.arange(key_starts[-1]), key_starts[:-1]
        keywords = boundaries_for_kernels(lengths[spans].tolist(), device)
    else:
        groups, blocks, first_cells, filled = [], [], np.zeros_like(lengths), 0
        for members in _members(spans, lengths, rule):
            longest = int(lengths[members[0]])
            columns = np.minimum(np.arange(longest), lengths[members, None] - 1)  # the padding repeats the last token
            blocks.append((key_starts[members, None] + columns).ravel())
            first_cells[members] = filled + longest * np.arange(len(members))
            groups.append(Group(len(members), longest, int(starts[members[0]])))
            filled += len(members) * longest
        cells = np.concatenate(blocks)

    places = first_cells[row.span_numbers(row.tokens).numpy()] + row.depths(row.tokens).numpy()
    sources = to_device(cells, device)
    if row.gather_keys is not None:
        sources = row.gather_keys(torch.arange(row.tokens, device=device)[None])[0, sources]
    return Grouping(groups, sources, to_device(places, device), keywords)


def _members(spans: Ints, lengths: Ints, rule: str) -> list[list[int]]:
    """The spans of each group, the longest first."""
    groups: list[list[int]] = []
    real = 0
    for span in spans[np.argsort(-lengths[spans], kind="stable")].tolist():
        real += lengths[span]
        if groups and _may_waste((len(groups[-1]) + 1) * lengths[groups[-1][0]] - real, real, rule):
            groups[-1].append(span)
        else:
            groups.append([span])
            real = lengths[span]
    return groups


def _may_waste(padding: int, real: int, rule: str) -> bool:
    if rule == "alike":
        return padding <= _PADDING_SHARE * real + _PADDING_TOKENS
    return rule == "all" or (rule == "equal" and not padding)
