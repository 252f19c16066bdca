"""Weigh the loss that a user's own code computes, so that every target of the run counts the same.

A batch's mean loss is multiplied by its count of targets, and divided by the mean count of the recent steps. Without
`targets=`, each way of counting that the batch allows is compared with what the first losses were really divided by.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import getitem
from typing import Any

from torch import Tensor, nn

from evenbatch.distributed._internal import loss_scale_calls
from evenbatch.integrations._loader import Batch, Loader
from evenbatch.integrations._reduction import Reduction, reduction_of
from evenbatch.integrations._targets import TargetCounter, Targets
from evenbatch.sampler._internal import recent_targets
from evenbatch.tensors._internal import IGNORED, is_causal

_COMPARED_LOSSES = 32  # reading a divisor waits for the device
_FEWEST_CONTRASTED = 4  # samples. In fewer, a classifier's labels may count up by chance


@dataclass(frozen=True, eq=False)
class _FieldCounter(TargetCounter):
    """Counts the entries of one tensor of a batch that are not `ignored`."""

    path: tuple[Any, ...] = ()
    ignored: int = 0
    class_weights: Tensor | None = None

    def count(self, batch: Any, samples: int) -> float:
        if not samples:
            return 0
        labels = reduce(getitem, self.path, batch)
        labels = labels[:, 1:] if self.shifted else labels
        counted = labels != self.ignored
        if self.class_weights is None:
            return int(counted.sum())
        classes = labels[counted].long().clamp(0, len(self.class_weights) - 1)
        return float(self.class_weights.to(classes.device)[classes].double().sum())


class LossWeights:
    """`summed` adds a number up over the data-parallel ranks. `models` gives the modules that may compute the loss."""

    def __init__(
        self,
        loader: Loader,
        targets: Targets,
        summed: Callable[[float], float],
        models: Callable[[], Iterable[nn.Module]],
    ) -> None:
        self._loader, self._summed, self._models = loader, summed, models
        self._given = TargetCounter(targets)
        self._losses_to_compare = _COMPARED_LOSSES if targets is None else 0
        self._step: list[Batch] | None = None  # the one that the next two numbers are of
        self._step_targets = self._mean_targets = 0.0
        self._loss_scale_calls = loss_scale_calls()

    @cached_property
    def _counter(self) -> TargetCounter:
        """Made at the first loss, since the model may be prepared after the loader."""
        return replace(self._given, shifted=_has_causal_model(self._models()))

    def begin_batch(self) -> None:
        """Call it before the user's code gets a batch."""
        self._loss_scale_calls = loss_scale_calls()

    def weight(self, step: list[Batch], batch: Batch, grad_fn: Any) -> float:
        """For the loss of one batch of `step`. The first call in a step is a collective."""
        if loss_scale_calls() != self._loss_scale_calls:
            raise RuntimeError(
                "prepare weighs the loss by its targets, so loss_scale would weigh it twice. Remove loss_scale and the "
                "count of targets, and give each batch's plain mean loss to the backward pass."
            )
        if self._losses_to_compare:
            self._compare(step, batch, reduction_of(grad_fn))
        counter = self._counter
        if step is not self._step:
            self._step = step
            self._step_targets = self._summed(_targets_in(step, counter))
            self._mean_targets = recent_targets(self._loader.sampler).mean_with(self._step_targets)
        if not self._mean_targets:
            return 0.0
        return counter.weight(counter.count(batch.data, batch.samples), self._mean_targets, self._loader.ranks)

    def finish_step(self, step: list[Batch]) -> None:
        """Finish the loader's step. It joins the mean if it was trained on."""
        if step is self._step:
            recent_targets(self._loader.sampler).add(self._step_targets)
        self._loader.finish_step()

    def _compare(self, step: list[Batch], batch: Batch, reduction: Reduction) -> None:
        """Take another way of counting, if the present one does not give the loss's divisor."""
        self._losses_to_compare -= 1
        if reduction.summed:
            self._counter, self._losses_to_compare = TargetCounter("sum"), 0
        if (divisor := reduction.divisor) is None:
            return
        samples = len(batch.sizes)  # a filler's loss tells as much as any
        _check_not_contrastive(reduction, batch.data, samples)
        # A mean over `hidden[mask]` is also one over its rows, since each is equally wide.
        for count in (divisor, reduction.rows):
            if count is not None and (counter := self._counter_giving(count, step, batch, reduction)):
                self._counter = counter
                return
        if reduction.ignored is not None and divisor > 1:  # a divisor may be kept from falling below 1
            raise ValueError(
                f"The loss was divided by {divisor:,.15g}, which is neither the batch's {samples:,} samples nor its "
                "count of labels. Give the batch's plain mean loss to the backward pass. If it is that already, pass "
                'targets= to prepare: "tokens", "samples", "sum", or a function of a batch that gives the count.'
            )

    def _counter_giving(
        self, count: float, step: list[Batch], batch: Batch, reduction: Reduction
    ) -> TargetCounter | None:
        def fits(counter: TargetCounter) -> bool:
            return math.isclose(counter.count(batch.data, len(batch.sizes)), count, rel_tol=reduction.precision)

        if fits(self._counter):
            return self._counter
        for counters in _counters_for(batch.data, reduction):
            if fitting := list(filter(fits, counters)):
                if reduction.of_all_entries and (reduction.rows is None or reduction.rows == len(batch.sizes)):
                    return fitting[0]
                # A batch with no padding fits several. One that leaves out the other batches' padding counts least.
                return min(fitting, key=lambda counter: _targets_in(step, counter))
        return None


def _check_not_contrastive(reduction: Reduction, batch: Any, samples: int) -> None:
    """Such a loss has a class for each sample, and labels that count up and are not the batch's."""
    if samples < _FEWEST_CONTRASTED or reduction.divisor != samples or not reduction.classes:
        return
    has_classes = any(
        tensor.shape == (samples,) and not tensor.is_floating_point() and (tensor.diff() == 1).all()
        for _, tensor in _tensors(batch)
    )
    if reduction.classes % samples == 0 and not has_classes:
        raise ValueError(
            "The loss takes the batch's other samples for its classes, as a contrastive loss does, and a plan would "
            "change which samples those are. Keep your own loader, and call evenbatch.tensors.unpad(model) on a text "
            'model. To plan it all the same, pass targets="samples".'
        )


def _targets_in(step: list[Batch], counter: TargetCounter) -> float:
    return sum(counter.count(batch.data, batch.samples) for batch in step)


def _counters_for(batch: Any, reduction: Reduction) -> Iterator[list[TargetCounter]]:
    """In groups, with the likeliest first. Labels usually follow the inputs, and a mask counts what is not 0."""
    tensors = dict(list(_tensors(batch))[::-1])
    paths = sorted(tensors, key=lambda path: "label" not in str(path))
    sequences = [path for path in paths if tensors[path].ndim > 1]
    if (ignored := reduction.ignored) is not None:
        for shifted, candidates in ((False, paths), (True, sequences)):
            labels = [path for path in candidates if not tensors[path].is_floating_point()]
            yield [_FieldCounter(None, shifted, path, ignored, reduction.class_weights) for path in labels]
    yield [TargetCounter("samples")]
    for shifted in (False, True):
        yield [_FieldCounter(None, shifted, path, padding) for path in sequences for padding in (IGNORED, 0)]


def _tensors(batch: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    if isinstance(batch, Tensor):
        yield path, batch
    elif isinstance(batch, Mapping | tuple | list):
        for key, value in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from _tensors(value, (*path, key))


def _has_causal_model(models: Iterable[nn.Module]) -> bool:
    """By the outermost transformers model in each, for a loss whose divisor cannot be read, as a compiled one's."""
    for model in models:
        outermost = next((module for module in model.modules() if hasattr(module, "can_generate")), None)
        if outermost is not None and is_causal(outermost):
            return True
    return False
