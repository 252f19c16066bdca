"""The batches of the loss trial: a few unlike samples, each alone and in pairs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evenbatch._support.private_datasets import is_arrow, stored_rows
from evenbatch.integrations._size_check import extents_of
from evenbatch.integrations._targets import TargetCounter, labels_in

Group = tuple[int, ...]  # the numbers of the chosen samples in one batch
PADDED: Group = (-1,)  # the shortest sample alone, but with the padding that it has in a pair
_MOST_CLASSES = 3


def trial_batches(samples: Sequence[Any], collate: Callable[[list[Any]], Any], shifted: bool) -> dict[Group, Any]:
    """Empty if no sample has a target. The shortest sample is paired with itself, and with each of the others."""
    counter = TargetCounter(shifted=shifted)

    def collated(group: Sequence[Any]) -> Any:
        return collate([copy.copy(sample) for sample in group])  # a collator may change its samples

    chosen = [samples[number] for number in _unlike([collated([sample]) for sample in samples], counter)]
    if not chosen:
        return {}
    together = collated(chosen)
    is_random = not all(_equal(together, collated(chosen)) for _ in range(2))

    def batch_of(group: Group) -> Any:
        """A collator that draws at random, as masked language modelling does, must draw only once."""
        return _rows(together, len(chosen), group) if is_random else collated([chosen[number] for number in group])

    alone = {(number,): batch_of((number,)) for number in range(len(chosen))}
    numbers = [number for (number,), batch in alone.items() if counter.count(batch, 1)]
    if not numbers:
        return {}
    pairs = {(numbers[0], number): batch_of((numbers[0], number)) for number in numbers}
    padded = _padded_alone(alone[(numbers[0],)], max(pairs.values(), key=_cells))
    return {(number,): alone[(number,)] for number in numbers} | pairs | padded


def shortened(samples: Sequence[Any], longest: int) -> list[Any]:
    """Texts of at most `longest` tokens. Longer ones keep their ends, where a chat's answer is, in unlike lengths."""
    return [_end_of(sample, longest, max(longest // (1 + number % 4), 2)) for number, sample in enumerate(samples)]


def _end_of(sample: Any, longest: int, kept: int) -> Any:
    size = len(sample.get("input_ids", ())) if isinstance(sample, Mapping) else 0
    if size <= longest:
        return sample
    return {name: value[-kept:] if _has_length(value, size) else value for name, value in sample.items()}


def _has_length(value: Any, length: int) -> bool:
    return bool(isinstance(value, list | tuple) or getattr(value, "ndim", 0)) and len(value) == length


def _padded_alone(alone: Any, pair: Any) -> dict[Group, Any]:
    """The pair's first row, if that is plainly the same sample with more padding."""
    try:
        row = _rows(pair, 2, (0,))
    except (AttributeError, ValueError):
        return {}
    same_rows = row.keys() == alone.keys() and all(len(row[name]) == len(alone[name]) for name in _with_rows(row))
    same_length = [extent.real for extent in extents_of(row)] == [extent.real for extent in extents_of(alone)]
    return {PADDED: row} if same_rows and same_length and _cells(row) > _cells(alone) else {}


def _cells(batch: Any) -> int:
    return next((extent.cells for extent in extents_of(batch)), 0)


def rarest_class(dataset: Any) -> list[int]:
    """A sample of it, where the classes can be listed cheaply. Only that would show a loss that weighs it more."""
    first: Any = dataset[0] if is_arrow(dataset) or isinstance(dataset, list) else None
    name = next((name for name in ("labels", "label") if name in first), None) if isinstance(first, Mapping) else None
    if name is None or (not isinstance(first[name], int) and getattr(first[name], "ndim", None) != 0):
        return []
    if isinstance(dataset, list):
        classes = np.array([sample[name] for sample in dataset])
    else:
        classes = dataset.data.column(name).to_numpy()[stored_rows(dataset)]
    _, firsts, counts = np.unique(classes, return_index=True, return_counts=True)
    return [int(firsts[counts.argmin()])]


def _unlike(batches: list[Any], counter: TargetCounter) -> list[int]:
    """Short samples that differ in their length, their count of targets and their class. The shortest is first."""
    counts = [counter.count(batch, 1) for batch in batches]
    sizes = list(map(_cells, batches))
    by_size = [number for number in np.argsort(sizes, kind="stable").tolist() if counts[number]]
    if not by_size:
        return []
    shorter = by_size[: len(by_size) - len(by_size) // 4]
    shortest_of_class: dict[Any, int] = {}
    for number in by_size:
        labels = labels_in(batches[number])
        if labels is not None and labels.numel() == 1:
            shortest_of_class.setdefault(labels.item(), number)
    extremes = [shorter[0], shorter[-1], min(shorter, key=counts.__getitem__), max(shorter, key=counts.__getitem__)]
    return list(
        dict.fromkeys([*extremes, *list(shortest_of_class.values())[:_MOST_CLASSES], shorter[len(shorter) // 2]])
    )


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return first.shape == second.shape and torch.equal(first.nan_to_num(), second.nan_to_num())
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(_equal(first[name], second[name]) for name in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    return True


def _rows(batch: Mapping[str, Any], count: int, group: Group) -> dict[str, Any]:
    rows = dict(batch)
    for name, value in _with_rows(batch).items():
        if len(value) != count:
            raise ValueError(f"the collator draws at random, and its {name} has no row for each sample")
        rows[name] = value[list(group)] if isinstance(value, Tensor) else [value[number] for number in group]
    return rows


def _with_rows(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in batch.items()
        if isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim)
    }
