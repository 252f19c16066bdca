"""Find, from a batch and the divisor of its loss, a way to count the targets of batches that have no loss yet."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from operator import getitem
from typing import Any

from torch import Tensor, strided

from evenbatch.integrations._reduction import Reduction
from evenbatch.integrations._source import Batch
from evenbatch.integrations._targets import IGNORED

_Path = tuple[Any, ...]  # the keys that lead from a batch to one of its tensors
_Count = Callable[[Batch], float]
_PADDINGS = (IGNORED, -1, math.nan)


@dataclass(frozen=True)
class Counter:
    """A batch has `width` targets for each thing that `count` finds in it, as a frame has its features."""

    count: _Count
    width: int = 1

    def __call__(self, batch: Batch) -> float:
        return self.width * self.count(batch)

    def of_step(self, step: list[Batch]) -> float:
        return sum(self(batch) for batch in step if batch.samples)

    def fits(self, batch: Batch, reduction: Reduction) -> bool:
        divisor = reduction.divisor
        return divisor is not None and math.isclose(self(batch), divisor, rel_tol=reduction.precision)


def counter_for(reduction: Reduction, batch: Batch, step: list[Batch]) -> Counter | None:
    """The likeliest that gives the loss's divisor for `batch`, if there is one."""
    for counters in _counters(reduction, batch):
        if fitting := [counter for counter in counters if counter.fits(batch, reduction)]:
            if reduction.rows == samples_in(batch):
                return fitting[0]  # the loss has a padded shape, so it counts the padding
            # A batch with no padding fits several. One that leaves out the other batches' padding counts least.
            return min(fitting, key=lambda counter: counter.of_step(step))
    return None


def samples_in(batch: Batch) -> int:
    """A filler has one here, since its loss tells as much as any."""
    return len(batch.sizes)


def tensors_in(data: Any, path: _Path = ()) -> Iterator[tuple[_Path, Tensor]]:
    if isinstance(data, Tensor):
        yield path, data
    elif isinstance(data, Mapping | tuple | list):
        for key, value in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from tensors_in(value, (*path, key))


def _counters(reduction: Reduction, batch: Batch) -> Iterator[list[Counter]]:
    """In groups, with the likeliest first."""
    groups = list(_counts(reduction, batch))
    for width in sorted({1, reduction.width}):
        for counts in groups:
            yield [Counter(count, width) for count in counts]
    if reduction.ignored is None and reduction.divisor:
        by_width: dict[int, list[Counter]] = {}
        for count in (count for counts in groups for count in counts):
            if 1 <= (found := count(batch)) <= reduction.divisor:
                width = round(reduction.divisor / found)
                by_width.setdefault(width, []).append(Counter(count, width))
        yield from (by_width[width] for width in sorted(by_width))


def _counts(reduction: Reduction, batch: Batch) -> Iterator[list[_Count]]:
    """Labels usually follow the inputs. A 0 may be a value, so it is the last to be taken for padding."""
    tensors = dict(list(tensors_in(batch.data))[::-1])
    tensors = {path: tensor for path, tensor in tensors.items() if tensor.layout == strided and not tensor.is_complex()}
    paths = sorted(tensors, key=lambda path: "label" not in str(path))
    sequences = [path for path in paths if tensors[path].ndim > 1]
    if (ignored := reduction.ignored) is not None:
        for shifted, candidates in ((False, paths), (True, sequences)):
            labels = [path for path in candidates if not tensors[path].is_floating_point()]
            yield [partial(_entries, path, shifted, ignored, reduction.class_weights) for path in labels]
    yield [samples_in]
    for shifted in (False, True):
        entries = [partial(_entries, path, shifted, padding, None) for path in sequences for padding in _PADDINGS]
        sizes = [partial(_sizes, dimension, shifted) for dimension in range(batch.sizes.shape[1])]
        yield [*entries, *sizes, *(partial(_total, path) for path in paths if not shifted)]
        yield [partial(_entries, path, shifted, 0, None) for path in sequences]


def _entries(path: _Path, shifted: bool, padding: float, class_weights: Tensor | None, batch: Batch) -> float:
    labels = reduce(getitem, path, batch.data)
    labels = labels[:, 1:] if shifted else labels
    counted = ~labels.isnan() if math.isnan(padding) else labels != padding
    if class_weights is None:
        return int(counted.sum())
    classes = labels[counted].long().clamp(0, len(class_weights) - 1)
    return float(class_weights.to(classes.device)[classes].double().sum())


def _sizes(dimension: int, shifted: bool, batch: Batch) -> float:
    return float((batch.sizes[:, dimension] - shifted).clip(0).sum())


def _total(path: _Path, batch: Batch) -> float:
    """Of a mask, or of lengths or weights."""
    return float(reduce(getitem, path, batch.data).double().nansum().clamp(min=0))
