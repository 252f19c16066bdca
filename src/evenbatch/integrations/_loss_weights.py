"""Weigh the loss that a user's own code computes, so that every target of the run counts the same.

A batch's mean loss is multiplied by its count of targets, and divided by the mean count of the recent steps. Without
`targets=`, each way of counting that the batch allows is compared with what the first losses were really divided by.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import nn

from evenbatch.distributed._internal import loss_scale_calls
from evenbatch.integrations._counts import Counter, counter_for, samples_in, tensors_in
from evenbatch.integrations._loader import Batch, Loader
from evenbatch.integrations._reduction import Reduction, reduction_of
from evenbatch.integrations._targets import TargetCounter, Targets
from evenbatch.sampler._internal import recent_targets
from evenbatch.tensors._internal import is_causal

_COMPARED_LOSSES = 32  # in a row that one counter fits. Reading a divisor waits for the device
_FEWEST_CONTRASTED = 4  # samples. In fewer, a classifier's labels may count up by chance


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
        self._found: Counter | None = None
        self._may_average_samples = True  # every loss so far was the mean of as many terms as it had samples
        self._step: list[Batch] | None = None  # the one that the next two numbers are of
        self._step_targets = self._mean_targets = 0.0
        self._loss_scale_calls = loss_scale_calls()

    @cached_property
    def _stated(self) -> TargetCounter:
        """It counts until a way is found. Made at the first loss, since the model may be prepared after the loader."""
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
        counter = self._found or Counter(lambda batch: self._stated.count(batch.data, batch.samples))
        if step is not self._step:
            self._step = step
            self._step_targets = self._summed(counter.of_step(step))
            self._mean_targets = recent_targets(self._loader.sampler).mean_with(self._step_targets)
        if not self._mean_targets:
            return 0.0
        return self._stated.weight(counter.of_step([batch]), self._mean_targets, self._loader.ranks)

    def finish_step(self, step: list[Batch]) -> None:
        """Finish the loader's step. It joins the mean if it was trained on."""
        if step is self._step:
            recent_targets(self._loader.sampler).add(self._step_targets)
        self._loader.finish_step()

    def _compare(self, step: list[Batch], batch: Batch, reduction: Reduction) -> None:
        """Take another way of counting, if the present one does not give the loss's divisor."""
        self._losses_to_compare -= 1
        samples = samples_in(batch)
        self._may_average_samples &= reduction.averaged == samples
        if self._may_average_samples and self._found is None and samples > 1:
            self._may_average_samples = not _is_over_the_batch(reduction, batch, step)
        if reduction.summed:
            self._stated, self._found, self._losses_to_compare = TargetCounter("sum"), None, 0
        elif self._may_average_samples:
            self._found = Counter(samples_in)
        elif (divisor := reduction.divisor) is not None:
            _check_not_contrastive(reduction, batch.data, samples)
            if self._found and (self._found.fits(batch, reduction) or (divisor <= 1 and not self._found(batch))):
                return
            if counter := counter_for(reduction, batch, step):
                self._found, self._losses_to_compare = counter, _COMPARED_LOSSES
            elif divisor > 1:  # a divisor may be kept from falling below 1
                raise ValueError(
                    f"The loss was divided by {divisor:,.15g}, which is neither the batch's {samples:,} samples nor a "
                    "count of its labels. Give the batch's plain mean loss to the backward pass. If it is that "
                    'already, pass targets= to prepare: "tokens", "samples", "sum", or a function of a batch that '
                    "gives the count."
                )


def _is_over_the_batch(reduction: Reduction, batch: Batch, step: list[Batch]) -> bool:
    """A head's loss is, and a sample's is not. That tells them apart in a batch with as many samples as heads."""
    counter = counter_for(reduction, batch, step) if (reduction.divisor or 0) > 1 else None
    return counter is not None and counter.width == 1


def _check_not_contrastive(reduction: Reduction, batch: Any, samples: int) -> None:
    """Such a loss has a class for each sample, and labels that count up and are not the batch's."""
    if samples < _FEWEST_CONTRASTED or reduction.divisor != samples or not reduction.classes:
        return
    has_classes = any(
        tensor.shape == (samples,) and not tensor.is_floating_point() and (tensor.diff() == 1).all()
        for _, tensor in tensors_in(batch)
    )
    if reduction.classes % samples == 0 and not has_classes:
        raise ValueError(
            "The loss takes the batch's other samples for its classes, as a contrastive loss does, and a plan would "
            "change which samples those are. Keep your own loader, and call evenbatch.tensors.unpad(model) on a text "
            'model. To plan it all the same, pass targets="samples".'
        )


def _has_causal_model(models: Iterable[nn.Module]) -> bool:
    """By the outermost transformers model in each, for a loss whose divisor cannot be read, as a compiled one's."""
    for model in models:
        outermost = next((module for module in model.modules() if hasattr(module, "can_generate")), None)
        if outermost is not None and is_causal(outermost):
            return True
    return False
