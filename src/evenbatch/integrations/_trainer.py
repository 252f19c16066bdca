"""Make a transformers `Trainer` follow a plan, by standing in for a few of its methods on that one object."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from numpy.typing import ArrayLike
from torch import Tensor
from transformers import Trainer, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import unwrap_peft_model

from evenbatch._support.types import Budget
from evenbatch.distributed import loss_scale
from evenbatch.integrations._examples import Flattened, lengths_in, targets_in
from evenbatch.integrations._loader import Planned, check_dataset, check_sampler, sampler_for
from evenbatch.tensors import padding_free
from evenbatch.tensors._internal import is_installed
from evenbatch.training._internal import default_cost

_log = logging.getLogger("evenbatch")
_Trainer = TypeVar("_Trainer")
_KEY = "evenbatch"  # among the `stateful_callbacks` of trainer_state.json, which is saved with the step
_METHODS = (
    *("_inner_training_loop", "get_train_dataloader", "set_initial_training_values", "_init_training_state"),
    *("get_resumed_dataloader", "get_batch_samples", "training_step", "_save_checkpoint", "_load_callback_state"),
)


def attach(trainer: _Trainer, budget: Budget = None, *, sizes: ArrayLike | None = None, **options: Any) -> _Trainer:
    """Make a `Trainer`, or any subclass, train on a plan, and return it. Every process must call it.

    The loss is weighed by the step's targets, and checkpoints carry the position. Evaluation is left as it was.

    Args:
        trainer: Its ranks and `gradient_accumulation_steps` hold. The plan replaces its batch size and its order.
        budget: The most that one batch may occupy.
        sizes: By default the lengths of the training set's `input_ids`.
        options: The plan's. With `layout="packed"`, the collator's output is flattened into one row. By default `seed`
            is the trainer's, `cost` comes from the model's config, and `multiple_of` from the collator.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer is a {type(trainer).__name__}. Pass a transformers Trainer.")
    earlier = getattr(vars(trainer).get("training_step"), "__self__", None)
    plain = earlier.plain if isinstance(earlier, _Follower) else None
    follower = _Follower(trainer, plain, sizes, budget, options)
    for name in _METHODS:
        setattr(trainer, name, getattr(follower, name))
    return trainer


class _Follower:
    def __init__(self, trainer: Any, plain: Any, sizes: Any, budget: Budget, options: dict[str, Any]) -> None:
        self.plain: Any = plain or SimpleNamespace(**{name: getattr(trainer, name) for name in _METHODS})
        self._trainer, self._sizes, self._budget, self._options = trainer, sizes, budget, options
        self._measured: tuple[Any, Any] = (None, None)  # a dataset, and its lengths
        self._resumed: Any = None  # the TrainerState of the checkpoint
        self._shares: list[tuple[int, float]] = []  # of the step's batches still to run: targets, and the weight
        self._idle = False  # no rank has a target in this step
        self._loader = self._new_loader()  # now, so that a mistake shows at the line that made it

    def _inner_training_loop(self, **options: Any) -> Any:
        folder = options.get("resume_from_checkpoint")
        self._resumed = None if folder is None else TrainerState.load_from_json(Path(folder, TRAINER_STATE_NAME))
        try:
            return self.plain._inner_training_loop(**options)
        finally:
            self._resumed = None

    def get_train_dataloader(self) -> "_Loader":
        loader = self._new_loader()
        if self._resumed is not None:
            self._resume(loader)
        return loader

    def set_initial_training_values(self, args: Any, dataloader: "_Loader") -> tuple[Any, ...]:
        """After a resume under other ranks or another budget, the steps taken are not those that this plan counts."""
        epochs, an_epoch, *others, steps = self.plain.set_initial_training_values(args, dataloader)
        self._loader = dataloader
        planned = dataloader.sampler.epoch * an_epoch + dataloader.start // dataloader.accumulate
        extra = self._resumed.global_step - planned if self._resumed else 0
        if args.max_steps > 0:
            return math.ceil((steps - extra) / an_epoch), an_epoch, *others, steps
        return epochs, an_epoch, *others, steps + extra

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        self.plain._init_training_state(*arguments, **options)
        self._loader.first_step = self._trainer.state.global_step
        return self._loader.sampler.epoch, self._loader.start

    def get_resumed_dataloader(self, dataloader: "_Loader", num_batches: int) -> "_Loader":
        return dataloader  # it is at its place already

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        counts, model = [], unwrap_peft_model(self._trainer.model)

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

        def weighed(loss: Tensor) -> Tensor:
            return loss * weight if weight else loss.nan_to_num() * 0  # the mean of no targets is not a number

        with (
            _setting(trainer, "current_gradient_accumulation_steps", 1),
            _setting(trainer.args, "average_tokens_across_devices", False),
            _setting(trainer.accelerator, "backward", lambda loss, **options: backward(weighed(loss), **options)),
        ):
            loss = self.plain.training_step(model, inputs, own)
        if self._idle and not self._shares and trainer.accelerator.scaler is None:
            model.zero_grad()  # with no gradient the optimiser makes no update. fp16's scaler insists on one
        return weighed(loss)

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        state, loader = self._trainer.state, self._loader
        used = min((state.global_step - loader.first_step) * loader.accumulate, loader.taken)
        state.stateful_callbacks[_KEY] = loader.sampler.state_dict(used)
        self.plain._save_checkpoint(*arguments, **options)

    def _load_callback_state(self) -> None:
        self._trainer.state.stateful_callbacks.pop(_KEY, None)  # or it would be reported as a lost callback
        self.plain._load_callback_state()

    def _resume(self, loader: "_Loader") -> None:
        sampler, saved = loader.sampler, self._resumed.stateful_callbacks.get(_KEY)
        if self._trainer.args.ignore_data_skip:
            sampler.set_epoch(int(self._resumed.epoch or 0))
            _log.warning("ignore_data_skip is set, so epoch %d starts again from its first batch.", sampler.epoch)
        elif saved is None:
            raise ValueError(
                "The checkpoint was not trained on a plan, so it does not say which samples it has seen. Set "
                "ignore_data_skip=True to start its epoch again."
            )
        else:
            sampler.load_state_dict(saved)
            if not sampler.remaining:
                sampler.set_epoch(sampler.epoch + 1)

    def _new_loader(self) -> "_Loader":
        trainer, args = self._trainer, self._trainer.args
        _check(trainer)
        model, plain = unwrap_peft_model(trainer.model), self.plain.get_train_dataloader()
        if self._sizes is None and self._measured[0] is not trainer.train_dataset:
            self._measured = trainer.train_dataset, lengths_in(trainer.train_dataset)
        sizes, layout = self._measured[1] if self._sizes is None else self._sizes, self._options.get("layout", "padded")
        packed = (layout if isinstance(layout, str) else layout[0]) == "packed"
        options = {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "cost": default_cost(model, sizes),
            "multiple_of": (not packed and getattr(trainer.data_collator, "pad_to_multiple_of", None)) or 1,
            "empty": "filler",
            **self._options,
        }
        place = {"rank": args.process_index, "ranks": args.world_size, "accumulate": args.gradient_accumulation_steps}
        sampler = sampler_for(sizes, self._budget, options, "trainer", epoch=0, **place)
        if packed and getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError('Virtual tokens would join only the first sample of a row. Pass layout="padded".')
        if packed and not is_installed(model):
            padding_free(model)
        return _Loader(trainer, plain, sampler, Flattened(plain.collate_fn, model) if packed else None)


class _Loader(Planned):
    def __init__(self, trainer: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._trainer, self.accumulate = trainer, int(trainer.args.gradient_accumulation_steps)
        self.first_step = 0  # the trainer's, when this pass began

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)
        self.first_step = self._trainer.state.global_step


def _check(trainer: Any) -> None:
    args = trainer.args
    if getattr(args, "packing", False):
        raise ValueError(
            'packing=True has joined or cut the samples already. Set it to False, and pass layout="packed" to attach.'
        )
    if args.auto_find_batch_size:
        raise ValueError("auto_find_batch_size cannot change a plan. Set it to False, and lower the budget.")
    if args.n_gpu > 1:
        raise ValueError("DataParallel would split each batch again. Start a process for each GPU, with torchrun.")
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise ValueError(
            "attach does not support tensor, context or sequence parallelism. Use data parallelism alone, or "
            "evenbatch.BatchSampler with group=."
        )
    if trainer.train_dataset is None:
        raise ValueError("The trainer has no train_dataset. Give it one before attach.")
    check_dataset(trainer.train_dataset)
    if getattr(trainer._get_train_sampler, "__func__", None) is not Trainer._get_train_sampler:
        check_sampler(trainer._get_train_sampler(), trainer.train_dataset)


@contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
