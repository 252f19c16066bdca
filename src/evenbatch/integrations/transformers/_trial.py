"""Find out what a trainer's loss is a mean over, by comparing pairs of samples with the same samples alone.

A pair's loss is the mean of its samples' losses weighed by their tokens, or their plain mean, or their sum. If it is
none of those, no weighing makes a step's gradient independent of how the step is divided into batches.

In the packed layout, each pair also runs with a row for each sample. A loss that goes by rows would take the flat row
for one sample, and must be refused.

An untrained model gives every sample nearly the same loss, and then all means agree. So the batches run a second time,
with the output of the model's last layer magnified. Only forward passes are run, about twenty short ones, and they are
the same on all ranks, which is what FSDP and DeepSpeed need.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from evenbatch._support.wrappers import unwrapped
from evenbatch.distributed._internal import gathered, rank_and_ranks
from evenbatch.integrations._targets import TargetCounter, labels_in
from evenbatch.integrations.transformers._flatten import Flattened
from evenbatch.integrations.transformers._isolation import trying_collator, trying_loss
from evenbatch.integrations.transformers._pairs import on_pairs
from evenbatch.integrations.transformers._trial_batches import PADDED, Group, trial_batches
from evenbatch.tensors._internal import is_causal

_Value = TypeVar("_Value")
Losses = dict[Group, float]

_MAGNIFIED = 4.0  # the root mean square that the last layer's output is given
_REMEDY = (
    'If you know what it is a mean over, pass targets="tokens", "samples", "sum", or a function that gives a batch\'s '
    "count. If it depends on which samples share a batch, as a contrastive loss does, leave the trainer's batches as "
    "they are, and call evenbatch.tensors.unpad(trainer.model) in place of attach."
)


class _Tolerance(NamedTuple):
    """The errors that are allowed, as shares of a loss, or of `least_loss` where that is greater."""

    pairs: float  # a small term over the whole batch stays within it
    padding: float
    least_loss: float = 1e-4


class _Round(NamedTuple):
    losses: Losses
    in_rows: Losses  # of a packed layout's pairs, with a row for each sample


def find_targets(
    trainer: Any, samples: Callable[[], Sequence[Any]], collate: Any, loss_of: Callable[[Any], Tensor]
) -> TargetCounter:
    """Every rank must call it. `samples` gives some of the training set's, and `loss_of` a batch's loss."""
    shifted = is_causal(trainer.model)
    with trying_collator(trainer):
        batches, in_rows = _from_first_rank(lambda: _batches(samples(), collate, shifted))
    if not batches:
        return TargetCounter(shifted=shifted)
    try:
        with trying_loss(trainer, trainer.model_wrapped):
            rounds = [_round(batches, in_rows, loss_of)]
            if not on_pairs(trainer):  # a policy that is magnified is no longer like its reference
                with _magnified(trainer.model, lambda: loss_of(copy.deepcopy(next(iter(batches.values()))))):
                    rounds.append(_round(batches, in_rows, loss_of))
    except Exception as error:  # a loss may need gradients, or training mode
        raise _untried(error) from error
    rounds, tolerance = gathered(rounds)[0], _tolerance(trainer)
    for tried in rounds:
        _check_packing_is_ignored(tried, tolerance)
    counter = _best_fit(batches, [tried.losses for tried in rounds], shifted, tolerance)
    for tried in rounds:
        _check_padding_is_ignored(tried.losses, counter, tolerance)
    return counter


def _batches(samples: Sequence[Any], collate: Any, shifted: bool) -> tuple[dict[Group, Any], dict[Group, Any]]:
    """As they would be trained on, and a packed layout's pairs in rows."""
    if not isinstance(collate, Flattened):
        return trial_batches(samples, collate, shifted), {}
    if shifted:  # after padding on the left, a first label looks like a target, and in a flat row it is none
        samples = [sample for sample in samples if TargetCounter(shifted=True).count(collate([copy.copy(sample)]), 1)]
    collated = trial_batches(samples, collate.collate, shifted)
    in_rows = {group: collate.in_rows(batch) for group, batch in collated.items() if len(group) > 1}
    flat = {group: collate.flatten(batch) for group, batch in collated.items()}
    return flat, {group: batch for group, batch in in_rows.items() if batch is not None}


def _round(batches: Mapping[Group, Any], in_rows: Mapping[Group, Any], loss_of: Callable[[Any], Tensor]) -> _Round:
    losses = _losses(batches, loss_of)
    try:
        return _Round(losses, _losses(in_rows, loss_of))
    except KeyError:  # the loss reads the flat row's boundaries, so it was written for one
        return _Round(losses, {})


def _from_first_rank(make: Callable[[], _Value]) -> _Value:
    """Ranks may hold other samples, or draw other augmentations."""
    value, failure, cause = None, None, None
    if rank_and_ranks()[0] == 0:
        try:
            value = make()
        except Exception as error:
            failure, cause = _untried(error), error
    value, failure = gathered((value, failure))[0]
    if failure is not None:
        raise failure from cause
    return value  # type: ignore[return-value]


def _untried(error: Exception) -> ValueError:
    return ValueError(f"attach could not try the loss on a few samples: {str(error).rstrip('.')}. {_REMEDY}")


def _losses(batches: Mapping[Group, Any], loss_of: Callable[[Any], Tensor]) -> Losses:
    return {group: float(loss_of(copy.deepcopy(batch))) for group, batch in batches.items()}


@contextmanager
def _magnified(model: nn.Module, run: Callable[[], Any]) -> Iterator[None]:
    """Scale the output of the last layer that `run` goes through. Each sample's loss still depends on it alone."""
    last: list[Any] = []

    def watch(module: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point() and output.ndim and output.numel():
            last[:] = module, output

    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.parameters(), None) is not None and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(watch))
        run()
    if not last:
        yield
        return
    layer = last[0]
    spread = float(torch.linalg.vector_norm(last[1], dtype=torch.float32)) / last.pop().numel() ** 0.5
    factor = max(_MAGNIFIED / spread, 1.0) if spread > 1e-6 else 1.0
    with layer.register_forward_hook(lambda _module, _inputs, output: output * factor):
        yield


def _tolerance(trainer: Any) -> _Tolerance:
    halves, device = (torch.bfloat16, torch.float16), trainer.args.device.type
    autocast = trainer.accelerator.mixed_precision != "no" or torch.is_autocast_enabled(device)
    if autocast or any(weight.dtype in halves for weight in trainer.model.parameters()):
        error = 0.3 if on_pairs(trainer) else 0.1  # a pair's loss subtracts sums of hundreds of rounded terms
        return _Tolerance(pairs=error, padding=error, least_loss=0.1)
    config = getattr(unwrapped(trainer.model), "config", None)
    if isinstance(config, PreTrainedConfig) and hasattr(config.get_text_config(), "router_aux_loss_coef"):
        return _Tolerance(pairs=0.1, padding=0.1)  # the experts' balancing loss is greater for a sample alone
    return _Tolerance(pairs=0.02, padding=3e-4 if device == "cpu" else 0.02)  # a GPU may multiply in TF32


def _check_packing_is_ignored(tried: _Round, tolerance: _Tolerance) -> None:
    typical = _typical(tried.in_rows, tolerance.least_loss)
    for group, loss in tried.in_rows.items():
        if (error := abs(tried.losses[group] - loss) / max(abs(loss), typical)) > tolerance.pairs:
            raise ValueError(
                f"The loss of two samples changes by {error:.0%} when they share a row, so packing would change what "
                'is learnt. A loss that takes each row for a sample does this. Pass layout="padded".'
            )


def _check_padding_is_ignored(losses: Losses, counter: TargetCounter, tolerance: _Tolerance) -> None:
    if PADDED not in losses:
        return
    alone = next(iter(losses.values()))
    error = abs(losses[PADDED] - alone) / max(abs(alone), _typical(losses, tolerance.least_loss))
    if error > tolerance.padding:
        raise ValueError(
            f"A sample's loss changes by {error:.2%} when it is padded, so a step's gradient would depend on how the "
            f'step is divided. To accept that, as the plain trainer does, pass targets="{counter.targets}". '
            "Or keep the trainer's batches, and call evenbatch.tensors.unpad(trainer.model) on a text model."
        )


def _best_fit(
    batches: Mapping[Group, Any], rounds: list[Losses], shifted: bool, tolerance: _Tolerance
) -> TargetCounter:
    """The likeliest of the counters that fit, unless the last round clearly favours another."""
    errors = {
        counter: [_error(counter, batches, losses, tolerance.least_loss) for losses in rounds]
        for counter in _candidates(next(iter(batches.values())), shifted)
    }
    fitting = {counter: by_round[-1] for counter, by_round in errors.items() if max(by_round) <= tolerance.pairs}
    if not fitting:
        nearest = min(errors, key=lambda counter: max(errors[counter]))
        raise ValueError(
            "The loss of two samples together is not a mean or a sum of their losses alone, so a plan would change "
            f'what is learnt. The nearest is targets="{nearest.targets}", which is off by {max(errors[nearest]):.0%}. '
            f"A loss that counts the padding or weighs the classes does this too. {_REMEDY}"
        )
    return next(counter for counter, error in fitting.items() if error <= 2 * min(fitting.values()) + 1e-5)


def _candidates(batch: Any, shifted: bool) -> list[TargetCounter]:
    """The likeliest first."""
    labels, by_sample = labels_in(batch), [TargetCounter("samples"), TargetCounter("sum")]
    if labels is None:
        return by_sample
    by_token = [TargetCounter("tokens", shifted), TargetCounter("tokens", not shifted)]
    return by_sample + by_token if labels.is_floating_point() else by_token + by_sample


def _typical(losses: Losses, least_loss: float) -> float:
    finite = [abs(loss) for loss in losses.values() if np.isfinite(loss)]
    return max(sum(finite) / max(len(finite), 1), least_loss)


def _error(counter: TargetCounter, batches: Mapping[Group, Any], losses: Losses, least_loss: float) -> float:
    """The largest over the pairs. A pair whose loss is not finite tells nothing, as an impossible transcript's."""
    together = {group: loss for group, loss in losses.items() if len(group) > 1 and np.isfinite(loss)}
    typical, worst = _typical(together, least_loss), 0.0
    for group, loss in together.items():
        counts = [counter.count(batches[(number,)], 1) for number in group]
        total = 1 if counter.targets == "sum" else counter.count(batches[group], len(group))
        weighed = sum(count * losses[(number,)] for count, number in zip(counts, group, strict=True))
        error = abs(weighed / total - loss) / max(abs(loss), typical) if total else np.inf
        worst = max(worst, error if np.isfinite(error) else 1.0)
    return worst
