"""The methods that `attach` sets on a `Trainer`. A callback cannot change batches, losses or where the loop starts.

- `get_train_dataloader` serves the plan, and `get_resumed_dataloader` skips none of it a second time.
- `set_initial_training_values` counts the steps that are left, which other ranks or another budget change.
- `get_batch_samples` counts a step's targets, and `training_step` weighs each batch's loss by them.
- `prediction_step` lets ranks share an evaluated sample, under `context_parallel`.
- `log` adds what the steps held, and corrects the samples a second.
- `save_state` writes the position of now. The trainer asks its callbacks only at a checkpoint.

These five replace private methods:

- `save_checkpoint` gathers the ranks' streams, as only the first rank's callbacks are asked.
- `training_loop` learns the checkpoint before the loader is made. A subclass's `train` may choose it.
- `init_training_state` returns the epoch and batch to start at, which the trainer derives from its step.
- `prepare_inputs` gives a classifier its own padding token, in evaluation too.
- `load_best_model` also loads the weights that were saved under other names, as `training_loop` does on a resume.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState, TrainerCallback, TrainerState

from evenbatch._support.private_accelerate import prepare_again
from evenbatch._support.wrappers import unwrapped
from evenbatch.distributed._internal import splitting
from evenbatch.integrations.transformers import _private
from evenbatch.integrations.transformers._accumulation import set_accumulation, users_accumulation
from evenbatch.integrations.transformers._isolation import setting
from evenbatch.integrations.transformers._loss import WeighedSteps
from evenbatch.integrations.transformers._memory import prepare_model, staying_prepared
from evenbatch.integrations.transformers._options import AttachOptions
from evenbatch.integrations.transformers._planner import Planner
from evenbatch.integrations.transformers._renamed import load_renamed_weights
from evenbatch.integrations.transformers._trainer_loader import RUN, TrainerLoader
from evenbatch.tensors._internal import with_classifier_padding

_log = logging.getLogger("evenbatch")
_KEY = "evenbatch"  # among the `stateful_callbacks` of trainer_state.json
_PUBLIC_METHODS = (
    *("get_train_dataloader", "get_resumed_dataloader", "set_initial_training_values"),
    *("get_batch_samples", "training_step", "prediction_step", "log", "save_state"),
)
_METHODS = {name: name for name in _PUBLIC_METHODS} | _private.METHODS  # ours, and the trainer's that it replaces


class _Position(TrainerCallback, ExportableState):  # type: ignore[misc]
    """The trainer stores `state()` under the class's name, and may rebuild a callback from its class alone."""

    @classmethod
    def saving(cls, state: Callable[[], dict[str, Any]]) -> Any:
        return type(_KEY, (cls,), {"state": staticmethod(state)})()


class Overrides:
    """Sets its methods on the trainer, in place of an earlier one's. `plain` has the trainer's, under our names."""

    def __init__(self, trainer: Any, options: AttachOptions) -> None:
        earlier = getattr(trainer.training_step, "__self__", None)
        methods = {ours: getattr(trainer, theirs, None) for ours, theirs in _METHODS.items()}
        self.plain: Any = earlier.plain if isinstance(earlier, Overrides) else SimpleNamespace(**methods)
        self._trainer, self._options = trainer, options
        self._planner = Planner(trainer, options, self.plain.get_train_dataloader)
        self._resumed: Any = None  # the TrainerState of the checkpoint
        self._follow(self._planner.loader())  # now, so that a mistake shows at the line that made it
        for ours, theirs in _METHODS.items():
            setattr(trainer, theirs, getattr(self, ours))

    def _follow(self, served: TrainerLoader) -> None:
        self._served, self._steps = served, WeighedSteps(self._trainer, served, self._options)
        self._stream_states: dict[int, dict[str, Any]] = {}  # by the step at which they were gathered

    def training_loop(self, **arguments: Any) -> Any:
        folder = arguments.get("resume_from_checkpoint")
        self._resumed = None if folder is None else TrainerState.load_from_json(Path(folder, TRAINER_STATE_NAME))
        if folder is not None:
            load_renamed_weights(self._trainer, folder)
        self._trainer.remove_callback(_Position)
        self._trainer.add_callback(_Position.saving(self._position))
        self._keep_ranks_together()
        with ExitStack() as run:
            run.callback(self._end_run)
            if not self.plain.get_resumed_dataloader:
                run.enter_context(_private.skipping_no_batches_of(TrainerLoader))
            if self._options.finds_budget:
                self._find_budget(arguments)
                run.enter_context(staying_prepared(self._trainer))
            return self.plain.training_loop(**arguments)

    def _keep_ranks_together(self) -> None:
        """After `evaluate`, Accelerate takes the model for prepared and adds no DDP, so each rank would train alone."""
        trainer = self._trainer
        uses_ddp = trainer.accelerator.distributed_type.value.startswith("MULTI_") and trainer.get_tp_size() == 1
        if uses_ddp and not any(isinstance(part, DistributedDataParallel) for part in trainer.model_wrapped.modules()):
            trainer.model_wrapped = trainer.model
            prepare_again(trainer.accelerator, trainer.model)

    def _find_budget(self, arguments: dict[str, Any]) -> None:
        self._planner.forget_budget()
        with setting(self, "_resumed", None), setting(self._trainer, "get_train_dataloader", self._planner.loader):
            prepare_model(
                self._trainer, lambda: self.plain.training_loop(**arguments | {"resume_from_checkpoint": None})
            )
        self._planner.find_budget(self.plain.training_step, self._resumed_run())

    def _end_run(self) -> None:
        """Another trainer may get the arguments next, and must not inherit an accumulation that nobody asked for."""
        self._resumed = None
        if "step_budget" not in self._options.plan:
            set_accumulation(self._trainer, users_accumulation(self._trainer.args))

    def get_train_dataloader(self) -> TrainerLoader:
        if not self._planner.has_budget:
            raise RuntimeError('With budget="auto", the batches are not known until trainer.train() has begun.')
        return self._planner.loader() if self._resumed is None else self._resumed_loader()

    def set_initial_training_values(self, args: Any, dataloader: TrainerLoader) -> tuple[Any, ...]:
        epochs, steps_an_epoch, *others, steps = self.plain.set_initial_training_values(args, dataloader)
        self._follow(dataloader)
        dataloader.in_training, loader = True, dataloader.loader
        if self._resumed is not None and loader.kind != "stream":
            steps_by_this_plan = loader.epoch * steps_an_epoch + loader.start // loader.accumulate
            extra_steps = self._resumed.global_step - steps_by_this_plan
            if args.max_steps > 0:
                epochs = math.ceil((steps - extra_steps) / steps_an_epoch)
            else:
                steps += extra_steps
        return epochs, steps_an_epoch, *others, steps

    def init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        self.plain.init_training_state(*arguments, **options)
        self._trainer.state.stateful_callbacks[_KEY] = {}  # no position until a save, which needs the key
        loader = self._served.loader
        return (0, 0) if loader.kind == "stream" else (loader.epoch, loader.start)

    def get_resumed_dataloader(self, dataloader: TrainerLoader, num_batches: int) -> TrainerLoader:
        return dataloader  # it is at its place already

    def prepare_inputs(self, inputs: Any) -> Any:
        return with_classifier_padding(unwrapped(self._trainer.model), self.plain.prepare_inputs(inputs))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        step: list[Any] = []

        def recorded() -> Iterator[Any]:
            for batch in epoch_iterator:
                step.append(self._served.last)
                yield batch

        batches, items = self.plain.get_batch_samples(recorded(), num_batches, device)
        if step:
            self._steps.begin(step)
        return batches, items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Tensor | None = None) -> Tensor:
        if not self._steps.in_step:  # a caller's own batch
            return self.plain.training_step(model, inputs, num_items_in_batch)
        return self._steps.train(self.plain.training_step, model, inputs)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *arguments: Any, **options: Any
    ) -> Any:
        """A split sample has no logits, so it stays whole where they are wanted."""
        with splitting(self._trainer.model, self._options.splits and prediction_loss_only):
            return self.plain.prediction_step(model, inputs, prediction_loss_only, *arguments, **options)

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        loader = self._served.loader
        if "loss" in logs and (figures := self._steps.log.since_last_log()):
            logs |= figures
            logs |= {f"share/{name}": round(served.share, 4) for name, served in loader.served().items()}
        if "train_samples_per_second" in logs and logs.get("train_runtime"):
            logs["train_samples_per_second"] = round(self._steps.log.samples / logs["train_runtime"], 3)
        self.plain.log(logs, *arguments, **options)

    def save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if self._served.loader.kind == "stream":
            self._stream_states = {self._trainer.state.global_step: self._served.state_dict()}
        self.plain.save_checkpoint(*arguments, **options)

    def load_best_model(self) -> None:
        self.plain.load_best_model()
        load_renamed_weights(self._trainer, self._trainer.state.best_model_checkpoint)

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

    def _resumed_run(self) -> dict[str, Any] | None:
        return None if self._resumed is None else (self._resumed.stateful_callbacks.get(_KEY) or {}).get(RUN, {})

    def _resumed_loader(self) -> TrainerLoader:
        if self._trainer.args.ignore_data_skip:
            served = self._planner.loader(self._resumed_run())
            served.set_epoch(int(self._resumed.epoch or 0))
            _log.warning("ignore_data_skip is set, so epoch %d starts again from its first batch.", served.loader.epoch)
            return served
        if not (saved := self._resumed.stateful_callbacks.get(_KEY)):
            raise ValueError(
                "The checkpoint was not trained on a plan, so it does not say which samples it has seen. Set "
                "ignore_data_skip=True to start its epoch again."
            )
        served = self._planner.resumed(saved)
        if served.loader.kind == "epoch" and not served.loader.sampler.remaining:
            served.set_epoch(served.loader.epoch + 1)
        return served
