"""The methods that `attach` sets on a `Trainer`. A callback cannot change batches, losses or where the loop starts.

- `get_train_dataloader` serves the plan, and `get_resumed_dataloader` skips none of it a second time.
- `set_initial_training_values` counts the steps that are left, which other ranks or another budget change.
- `get_batch_samples` counts a step's targets, and `training_step` weighs each batch's loss by them.
- `log` adds what the steps held, and corrects the samples a second.
- `save_state` writes the position of now. The trainer asks its callbacks only at a checkpoint.
- `_save_checkpoint`, private, gathers the ranks' streams, as only the first rank's callbacks are asked.
- `_inner_training_loop`, private, learns the checkpoint before the loader is made. A subclass's `train` may choose it.
- `_init_training_state`, private, returns the epoch and batch to start at, which the trainer derives from its step.
- `_prepare_inputs`, private, gives a classifier its own padding token, in evaluation too.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers.trainer
from accelerate import skip_first_batches
from torch import Tensor
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState, TrainerCallback, TrainerState

from evenbatch._support.wrappers import unwrapped
from evenbatch.integrations._loader import Batch
from evenbatch.integrations._targets import TargetCounter, Targets
from evenbatch.integrations.transformers._flatten import shifts_labels
from evenbatch.integrations.transformers._isolation import setting
from evenbatch.integrations.transformers._logs import StepLog
from evenbatch.integrations.transformers._pairs import on_pairs, uneven_gather
from evenbatch.integrations.transformers._planner import Planner
from evenbatch.integrations.transformers._positions import check_positions, most_positions
from evenbatch.integrations.transformers._trainer_loader import TrainerLoader
from evenbatch.integrations.transformers._trial import find_targets
from evenbatch.sampler._internal import recent_targets
from evenbatch.tensors._internal import with_classifier_padding

_log = logging.getLogger("evenbatch")
_KEY = "evenbatch"  # among the `stateful_callbacks` of trainer_state.json
_METHODS = (
    *("get_train_dataloader", "get_resumed_dataloader", "set_initial_training_values"),
    *("get_batch_samples", "training_step", "log", "save_state"),
    *("_inner_training_loop", "_init_training_state", "_save_checkpoint", "_prepare_inputs"),
)


class _Position(TrainerCallback, ExportableState):  # type: ignore[misc]
    """The trainer stores `state()` under the class's name, and may rebuild a callback from its class alone."""

    @classmethod
    def saving(cls, state: Callable[[], dict[str, Any]]) -> Any:
        return type(_KEY, (cls,), {"state": staticmethod(state)})()


@dataclass(frozen=True)
class _Weights:
    """What a batch's loss is multiplied by. In the log, it is a share of its own step's plain mean."""

    gradient: float
    logged: float


class Overrides:
    """Sets its methods on the trainer, in place of an earlier one's."""

    def __init__(self, trainer: Any, planner: Planner, targets: Targets) -> None:
        earlier = getattr(trainer.training_step, "__self__", None)
        source = earlier.plain if isinstance(earlier, Overrides) else trainer
        self.plain: Any = SimpleNamespace(**{name: getattr(source, name, None) for name in _METHODS})
        self._trainer, self._planner, self._targets = trainer, planner, TargetCounter(targets).targets
        self._resumed: Any = None  # the TrainerState of the checkpoint
        self._follow(self.get_train_dataloader())  # now, so that a mistake shows at the line that made it
        for name in _METHODS:
            setattr(trainer, name, getattr(self, name))

    def _follow(self, served: TrainerLoader) -> None:
        self._served, self._step_log = served, StepLog(served.options, served.some_sizes())
        self._counter: TargetCounter | None = None
        self._weights: deque[_Weights] = deque()  # of the step's batches that are still to run
        self._step_targets = 0.0  # on all ranks
        self._stream_states: dict[int, dict[str, Any]] = {}  # by the step at which they were gathered

    def _inner_training_loop(self, **options: Any) -> Any:
        folder = options.get("resume_from_checkpoint")
        self._resumed = None if folder is None else TrainerState.load_from_json(Path(folder, TRAINER_STATE_NAME))
        self._trainer.remove_callback(_Position)
        self._trainer.add_callback(_Position.saving(self._position))
        skip = transformers.trainer.skip_first_batches if self.plain.get_resumed_dataloader else self._skip
        try:
            with setting(transformers.trainer, "skip_first_batches", skip):
                return self.plain._inner_training_loop(**options)
        finally:
            self._resumed = None

    def get_train_dataloader(self) -> TrainerLoader:
        served = self._planner.loader(self.plain.get_train_dataloader)
        return served if self._resumed is None else self._resume(served)

    def set_initial_training_values(self, args: Any, dataloader: TrainerLoader) -> tuple[Any, ...]:
        epochs, an_epoch, *others, steps = self.plain.set_initial_training_values(args, dataloader)
        self._follow(dataloader)
        dataloader.in_training, loader = True, dataloader.loader
        if loader.kind == "stream":
            return epochs, an_epoch, *others, steps
        planned = loader.epoch * an_epoch + loader.start // loader.accumulate
        extra = self._resumed.global_step - planned if self._resumed else 0
        if args.max_steps > 0:
            return math.ceil((steps - extra) / an_epoch), an_epoch, *others, steps
        return epochs, an_epoch, *others, steps + extra

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        self.plain._init_training_state(*arguments, **options)
        self._trainer.state.stateful_callbacks[_KEY] = {}  # no position until a save, which needs the key
        loader = self._served.loader
        return (0, 0) if loader.kind == "stream" else (loader.epoch, loader.start)

    def get_resumed_dataloader(self, dataloader: TrainerLoader, num_batches: int) -> TrainerLoader:
        return dataloader  # it is at its place already

    @staticmethod
    def _skip(dataloader: Any, num_batches: int) -> Any:
        """An older trainer has no `get_resumed_dataloader`, and calls Accelerate's function itself."""
        return dataloader if isinstance(dataloader, TrainerLoader) else skip_first_batches(dataloader, num_batches)

    def _prepare_inputs(self, inputs: Any) -> Any:
        return with_classifier_padding(unwrapped(self._trainer.model), self.plain._prepare_inputs(inputs))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        step: list[Any] = []

        def recorded() -> Iterator[Any]:
            for batch in epoch_iterator:
                step.append(self._served.last)
                yield batch

        batches, items = self.plain.get_batch_samples(recorded(), num_batches, device)
        if step:
            self._weigh(step)
        return batches, items

    def _weigh(self, step: list[Batch]) -> None:
        trainer, ranks = self._trainer, self._trainer.args.world_size
        limit = most_positions(unwrapped(trainer.model))
        for batch in step:
            check_positions(batch.data, limit)
        counter = self._counter = self._counter or self._find_counter()
        counts = [counter.count(batch.data, batch.samples) for batch in step]
        total = self._step_targets = self._step_log.add(step, sum(counts))
        mean = recent_targets(self._served.loader.sampler).mean_with(total)
        self._weights = deque(
            _Weights(counter.weight(count, mean, ranks), counter.weight(count, total, ranks)) for count in counts
        )

    def _find_counter(self) -> TargetCounter:
        if self._targets is not None:
            return TargetCounter(self._targets, shifts_labels(self._trainer.model))
        counter = find_targets(self._trainer, self._served.some_samples, self._served.collate, self._loss_of)
        _log.info("The trainer's loss is weighed with targets=%r.", counter.targets)
        return counter

    def _loss_of(self, batch: Any) -> Tensor:
        """As `training_step` computes it."""
        trainer = self._trainer
        with self._as_whole_step(batch) as items, trainer.compute_loss_context_manager():
            return trainer.compute_loss(trainer.model_wrapped, trainer._prepare_inputs(batch), num_items_in_batch=items)

    @contextmanager
    def _as_whole_step(self, batch: Any) -> Iterator[Any]:
        """Have the trainer take a batch's loss as if that were the whole step. It yields the `num_items_in_batch`.

        Passing the step's count instead would not do: many models accept `num_items_in_batch`, and ignore it.
        """
        trainer = self._trainer
        with (
            setting(trainer.args, "average_tokens_across_devices", False),
            setting(trainer, "current_gradient_accumulation_steps", 1),
        ):
            items = trainer._get_num_items_in_batch([batch], trainer.args.device)
            yield items.clamp(min=1) if isinstance(items, Tensor) else items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Tensor | None = None) -> Tensor:
        if not self._weights:  # a caller's own batch
            return self.plain.training_step(model, inputs, num_items_in_batch)
        trainer, weights, accelerator = self._trainer, self._weights.popleft(), self._trainer.accelerator
        backward, gather = accelerator.backward, accelerator.gather
        if on_pairs(trainer) and trainer.args.world_size > 1:
            gather = uneven_gather(gather, real=weights.gradient > 0)

        def weighed_backward(loss: Tensor, **options: Any) -> None:
            backward(_weighed(loss, weights.gradient), **options)

        with (
            self._as_whole_step(inputs) as items,
            setting(accelerator, "gather", gather),
            setting(accelerator, "backward", weighed_backward),
        ):
            loss = self.plain.training_step(model, inputs, items)
        if not self._weights:
            self._finish_step(model)
        return _weighed(loss, weights.logged)

    def _finish_step(self, model: Any) -> None:
        if not self._step_targets and self._trainer.accelerator.scaler is None:
            model.zero_grad()  # with no gradient the optimiser makes no update. fp16's scaler insists on one
        recent_targets(self._served.loader.sampler).add(self._step_targets)
        self._served.loader.finish_step()

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        loader = self._served.loader
        if "loss" in logs and (figures := self._step_log.since_last_log()):
            logs |= figures
            if loader.kind == "mixture":
                sources = loader.sampler.served(loader.consumed)
                logs |= {f"share/{name}": round(served.share, 4) for name, served in sources.items()}
        if "train_samples_per_second" in logs and logs.get("train_runtime"):
            logs["train_samples_per_second"] = round(self._step_log.samples / logs["train_runtime"], 3)
        self.plain.log(logs, *arguments, **options)

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if self._served.loader.kind == "stream":
            self._stream_states = {self._trainer.state.global_step: self._served.state_dict()}
        self.plain._save_checkpoint(*arguments, **options)

    def save_state(self) -> None:
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, _Position):
                self._trainer.state.stateful_callbacks[_KEY] = callback.state()
        self.plain.save_state()

    def _position(self) -> dict[str, Any]:
        loader = self._served.loader
        if loader.kind == "stream" and loader.ranks > 1:
            return self._stream_states.get(self._trainer.state.global_step, {})
        return self._served.state_dict()

    def _resume(self, served: TrainerLoader) -> TrainerLoader:
        if self._trainer.args.ignore_data_skip:
            served.set_epoch(int(self._resumed.epoch or 0))
            _log.warning("ignore_data_skip is set, so epoch %d starts again from its first batch.", served.loader.epoch)
            return served
        if not (saved := self._resumed.stateful_callbacks.get(_KEY)):
            raise ValueError(
                "The checkpoint was not trained on a plan, so it does not say which samples it has seen. Set "
                "ignore_data_skip=True to start its epoch again."
            )
        served = self._planner.resumed(served, self.plain.get_train_dataloader, saved)
        if served.loader.kind == "epoch" and not served.loader.sampler.remaining:
            served.set_epoch(served.loader.epoch + 1)
        return served


def _weighed(loss: Tensor, weight: float) -> Tensor:
    return loss * weight if weight else loss.nan_to_num() * 0  # the mean of no targets is not a number
