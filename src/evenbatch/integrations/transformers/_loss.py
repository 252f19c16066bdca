"""Have a trainer take one batch's loss as if that were the whole step, and weigh it by its targets."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from evenbatch._support.wrappers import unwrapped
from evenbatch.distributed._internal import splitting
from evenbatch.integrations._loader import Batch
from evenbatch.integrations._targets import IGNORED, TargetCounter
from evenbatch.integrations.transformers._isolation import setting
from evenbatch.integrations.transformers._logs import StepLog
from evenbatch.integrations.transformers._options import AttachOptions
from evenbatch.integrations.transformers._pairs import on_pairs, uneven_gather
from evenbatch.integrations.transformers._positions import check_positions, most_positions
from evenbatch.integrations.transformers._private import num_items_in, prepared_inputs
from evenbatch.integrations.transformers._ranks import DataParallel
from evenbatch.integrations.transformers._trainer_loader import TrainerLoader
from evenbatch.integrations.transformers._trial import find_targets
from evenbatch.integrations.transformers._trial_batches import shortened
from evenbatch.tensors._internal import is_causal
from evenbatch.training._internal import explaining_out_of_memory

_log = logging.getLogger("evenbatch")
TrainingStep = Callable[[Any, Any, Any], Tensor]  # of a model, a batch and its `num_items_in_batch`


class _Turn(NamedTuple):
    """A batch that is still to run, and what its loss is multiplied by."""

    batch: Batch
    gradient_weight: float
    logged_weight: float  # its share of its own step's plain mean


class WeighedSteps:
    """Runs the steps of one call of `train`."""

    def __init__(self, trainer: Any, served: TrainerLoader, options: AttachOptions) -> None:
        self._trainer, self._served, self._options = trainer, served, options
        self._parallel = DataParallel.of(trainer)
        self.log = StepLog(served.options, served.some_sizes(), self._parallel)
        self._turns: deque[_Turn] = deque()
        self._step_targets = 0.0  # on all ranks

    @property
    def in_step(self) -> bool:
        return bool(self._turns)

    def begin(self, step: list[Batch]) -> None:
        """Every process must call it."""
        self._parallel.check_peers_agree([batch.data for batch in step])
        limit = most_positions(unwrapped(self._trainer.model))
        for batch in step:
            check_positions(batch.data, limit)
        counts = [self._counter.count(batch.data, batch.samples) for batch in step]
        self._step_targets = self.log.add(step, sum(counts))
        mean_targets = self._served.loader.recent_targets.mean_with(self._step_targets)
        weight = partial(self._counter.weight, ranks=self._parallel.ranks)
        self._turns = deque(
            _Turn(batch, weight(count, mean_targets), weight(count, self._step_targets))
            for batch, count in zip(step, counts, strict=True)
        )

    def train(self, training_step: TrainingStep, model: Any, inputs: Any) -> Tensor:
        """The step's next batch, which the trainer passes as `inputs`. Return the loss to log."""
        trainer, turn, accelerator = self._trainer, self._turns.popleft(), self._trainer.accelerator
        backward, gather = accelerator.backward, accelerator.gather
        if on_pairs(trainer) and trainer.args.world_size > 1:
            gather = uneven_gather(gather, real=turn.batch.samples > 0)

        def weighed_backward(loss: Tensor, **options: Any) -> None:
            backward(_weighed(loss, turn.gradient_weight), **options)

        with (
            explaining_out_of_memory(lambda: turn.batch.sizes, self._served.options["budget"]),
            as_whole_step(trainer, inputs) as items,
            splitting(trainer.model, self._options.splits),
            setting(accelerator, "gather", gather),
            setting(accelerator, "backward", weighed_backward),
        ):
            loss = training_step(model, inputs, items)
        if not self._turns:
            self._finish(model)
        return _weighed(loss, turn.logged_weight)

    def _finish(self, model: Any) -> None:
        if not self._step_targets and self._trainer.accelerator.scaler is None:
            model.zero_grad()  # with no gradient the optimiser makes no update. fp16's scaler insists on one
        self._served.loader.recent_targets.add(self._step_targets)
        self._served.loader.finish_step()

    @cached_property
    def _counter(self) -> TargetCounter:
        if self._options.targets is not None:
            return TargetCounter(self._options.targets, is_causal(self._trainer.model))
        counter = find_targets(self._trainer, self._tried_samples, self._served.collate, self._loss_of)
        _log.info("The trainer's loss is weighed with targets=%r.", counter.targets)
        return counter

    def _tried_samples(self) -> list[Any]:
        """The trial splits no sample, so a pair of them must fit one rank."""
        if not self._options.splits:
            return self._served.some_samples()
        longest = int(np.ravel(self._options.budget)[0]) // 2
        return shortened(self._served.some_samples(), longest)

    def _loss_of(self, batch: Any) -> Tensor:
        """As `training_step` computes it."""
        trainer = self._trainer
        with as_whole_step(trainer, batch) as items, trainer.compute_loss_context_manager():
            inputs = prepared_inputs(trainer, batch)
            return trainer.compute_loss(trainer.model_wrapped, inputs, num_items_in_batch=items)


@contextmanager
def as_whole_step(trainer: Any, batch: Any) -> Iterator[Any]:
    """It yields the batch's `num_items_in_batch`.

    Passing the step's count instead would not do: many models accept `num_items_in_batch`, and ignore it.
    """
    with (
        setting(trainer.args, "average_tokens_across_devices", False),
        setting(trainer, "current_gradient_accumulation_steps", 1),
    ):
        items = num_items_in(trainer, batch)
        if isinstance(items, Tensor) and trainer.get_tp_size() > 1:  # the trainer gives each peer a share of the count
            items = items / num_items_in(trainer, {"labels": torch.tensor([[IGNORED, 0]])})
        yield items.clamp(min=1) if isinstance(items, Tensor) else items


def _weighed(loss: Tensor, weight: float) -> Tensor:
    return loss * weight if weight else loss.nan_to_num() * 0  # the mean of no targets is not a number
