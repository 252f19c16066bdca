"""The methods that `attach` sets on a `Trainer`. A callback cannot change batches, losses or where the loop starts.

- `get_train_dataloader` serves the plan, and `get_resumed_dataloader` skips none of it a second time.
- `set_initial_training_values` counts the steps that are left, which other ranks or another budget change.
- `get_batch_samples` counts a step's targets, and `training_step` weighs each batch's loss by its share of them.
- `save_state` writes the position of now. The trainer asks its callbacks only at a checkpoint.
- `_save_checkpoint`, private, gathers the ranks' streams, as only the first rank's callbacks are asked.
- `_inner_training_loop`, private, learns the checkpoint before the loader is made. A subclass's `train` may choose it.
- `_init_training_state`, private, returns the epoch and batch to start at, which the trainer derives from its step.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers.trainer
from accelerate import skip_first_batches
from torch import Tensor
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState, TrainerCallback, TrainerState

from evenbatch._support.wrappers import unwrapped
from evenbatch.distributed import loss_scale
from evenbatch.integrations._examples import targets_in
from evenbatch.integrations._loader import Planned
from evenbatch.integrations._pairs import on_pairs, uneven_gather
from evenbatch.integrations._streamed import Streamed

_log = logging.getLogger("evenbatch")
_KEY = "evenbatch"  # among the `stateful_callbacks` of trainer_state.json
_METHODS = (
    *("get_train_dataloader", "get_resumed_dataloader", "set_initial_training_values"),
    *("get_batch_samples", "training_step", "save_state", "_inner_training_loop", "_init_training_state"),
    "_save_checkpoint",
)


class TrainerLoader(Planned):
    def __init__(self, trainer: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._trainer, self.accumulate = trainer, int(trainer.args.gradient_accumulation_steps)
        self._first_step = 0  # the trainer's, when this pass began

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)
        self._first_step = self._trainer.state.global_step

    def position(self) -> dict[str, Any]:
        steps = self._trainer.state.global_step - self._first_step
        return self.sampler.state_dict(min(steps * self.accumulate, self.taken))


class TrainerStream:
    """It runs through the stream's epochs until `max_steps`, which the trainer takes for one epoch."""

    def __init__(self, trainer: Any, streamed: Streamed) -> None:
        self._trainer, self.streamed, self.dataset = trainer, streamed, streamed.dataset
        self._gathered: dict[int, dict[str, Any]] = {}

    @property
    def samples(self) -> int:
        return self.streamed.samples

    def __iter__(self) -> Iterator[Any]:
        empty = 0  # epochs in a row. The rest of a resumed one may be.
        while (empty := empty + 1) <= 2:
            for batch in self.streamed:
                empty = 0
                yield batch
        raise ValueError("The train_dataset has no samples that fit the budget. Give it some.")

    def gather(self) -> None:
        self._gathered = {self._trainer.state.global_step: self.streamed.state_dict()}

    def position(self) -> dict[str, Any]:
        if self.streamed.stream.ranks == 1:
            self.gather()
        return self._gathered.get(self._trainer.state.global_step, {})


Loader = TrainerLoader | TrainerStream


class _Position(TrainerCallback, ExportableState):  # type: ignore[misc]
    """The trainer stores `state()` under the class's name, and may rebuild a callback from its class alone."""

    @classmethod
    def saving(cls, state: Callable[[], dict[str, Any]]) -> Any:
        return type(_KEY, (cls,), {"state": staticmethod(state)})()


class Overrides:
    """Sets its methods on the trainer, in place of an earlier one's. `planned` is given a maker of plain loaders."""

    def __init__(self, trainer: Any, planned: Callable[[Callable[[], Any]], Loader]) -> None:
        earlier = getattr(trainer.training_step, "__self__", None)
        source = earlier.plain if isinstance(earlier, Overrides) else trainer
        self.plain: Any = SimpleNamespace(**{name: getattr(source, name, None) for name in _METHODS})
        self._trainer, self._planned = trainer, planned
        self._resumed: Any = None  # the TrainerState of the checkpoint
        self._shares: list[tuple[int, float]] = []  # of the step's batches still to run: targets, and the weight
        self._idle = False  # no rank has a target in this step
        self._loader = self.get_train_dataloader()  # now, so that a mistake shows at the line that made it
        for name in _METHODS:
            setattr(trainer, name, getattr(self, name))

    def _inner_training_loop(self, **options: Any) -> Any:
        folder = options.get("resume_from_checkpoint")
        self._resumed = None if folder is None else TrainerState.load_from_json(Path(folder, TRAINER_STATE_NAME))
        self._trainer.remove_callback(_Position)
        self._trainer.add_callback(_Position.saving(lambda: self._loader.position()))
        skip = transformers.trainer.skip_first_batches if self.plain.get_resumed_dataloader else self._skip
        try:
            with _setting(transformers.trainer, "skip_first_batches", skip):
                return self.plain._inner_training_loop(**options)
        finally:
            self._resumed = None

    def get_train_dataloader(self) -> Loader:
        loader = self._planned(self.plain.get_train_dataloader)
        if self._resumed is not None:
            self._resume(loader)
        return loader

    def set_initial_training_values(self, args: Any, dataloader: Loader) -> tuple[Any, ...]:
        epochs, an_epoch, *others, steps = self.plain.set_initial_training_values(args, dataloader)
        self._loader = dataloader
        if isinstance(dataloader, TrainerStream):
            return epochs, an_epoch, *others, steps
        planned = dataloader.sampler.epoch * an_epoch + dataloader.start // dataloader.accumulate
        extra = self._resumed.global_step - planned if self._resumed else 0
        if args.max_steps > 0:
            return math.ceil((steps - extra) / an_epoch), an_epoch, *others, steps
        return epochs, an_epoch, *others, steps + extra

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        self.plain._init_training_state(*arguments, **options)
        self._trainer.state.stateful_callbacks[_KEY] = {}  # no position until a save, which needs the key
        return (0, 0) if isinstance(self._loader, TrainerStream) else (self._loader.sampler.epoch, self._loader.start)

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if isinstance(self._loader, TrainerStream):
            self._loader.gather()
        self.plain._save_checkpoint(*arguments, **options)

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        return dataloader  # it is at its place already

    @staticmethod
    def _skip(dataloader: Any, num_batches: int) -> Any:
        """An older trainer has no `get_resumed_dataloader`, and calls Accelerate's function itself."""
        return dataloader if isinstance(dataloader, Loader) else skip_first_batches(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        counts, model = [], unwrapped(self._trainer.model)

        def counted() -> Iterator[Any]:
            for batch in epoch_iterator:
                counts.append(self._loader.samples and targets_in(batch, self._loader.samples, model))
                yield batch

        batches, items = self.plain.get_batch_samples(counted(), num_batches, device)
        scale = loss_scale(sum(counts))
        self._shares, self._idle = [(count, count * scale) for count in counts], not scale
        return batches, items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Tensor | None = None) -> Tensor:
        """Have the trainer take this batch's own mean, as if it were a whole step, and weigh that on its way backward.

        Passing the step's count instead would not do: many models accept `num_items_in_batch`, and ignore it.
        """
        if not self._shares:  # a caller's own batch
            return self.plain.training_step(model, inputs, num_items_in_batch)
        trainer, (targets, weight), backward = self._trainer, self._shares.pop(0), self._trainer.accelerator.backward
        own = None if num_items_in_batch is None else num_items_in_batch.new_full((), max(targets, 1))

        gather = trainer.accelerator.gather
        if on_pairs(trainer) and trainer.args.world_size > 1:
            gather = uneven_gather(gather, real=targets > 0)

        def weighed(loss: Tensor) -> Tensor:
            return loss * weight if weight else loss.nan_to_num() * 0  # the mean of no targets is not a number

        with (
            _setting(trainer, "current_gradient_accumulation_steps", 1),
            _setting(trainer.args, "average_tokens_across_devices", False),
            _setting(trainer.accelerator, "gather", gather),
            _setting(trainer.accelerator, "backward", lambda loss, **options: backward(weighed(loss), **options)),
        ):
            loss = self.plain.training_step(model, inputs, own)
        if self._idle and not self._shares and trainer.accelerator.scaler is None:
            model.zero_grad()  # with no gradient the optimiser makes no update. fp16's scaler insists on one
        return weighed(loss)

    def save_state(self) -> None:
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, _Position):
                self._trainer.state.stateful_callbacks[_KEY] = callback.state()
        self.plain.save_state()

    def _resume(self, loader: Loader) -> None:
        saved = self._resumed.stateful_callbacks.get(_KEY)
        if self._trainer.args.ignore_data_skip:
            if isinstance(loader, TrainerLoader):
                loader.sampler.set_epoch(int(self._resumed.epoch or 0))
            epoch = loader.sampler.epoch if isinstance(loader, TrainerLoader) else 0
            _log.warning("ignore_data_skip is set, so epoch %d starts again from its first batch.", epoch)
        elif not saved:
            raise ValueError(
                "The checkpoint was not trained on a plan, so it does not say which samples it has seen. Set "
                "ignore_data_skip=True to start its epoch again."
            )
        elif isinstance(loader, TrainerStream):
            loader.streamed.load_state_dict(saved)
        else:
            sampler = loader.sampler
            sampler.load_state_dict(saved)
            if not sampler.remaining:
                sampler.set_epoch(sampler.epoch + 1)


@contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
