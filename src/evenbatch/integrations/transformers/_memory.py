"""Find a trainer's budget from the memory, with its model wrapped and sharded as it will be in training.

The trainer counts its steps before it prepares the model, and the count needs the budget. So its loop is entered twice:
once as far as the start of training, and then for the run itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np

from evenbatch._support.types import Ints
from evenbatch.integrations._loader_checks import is_iterable
from evenbatch.integrations.transformers._isolation import keeping_trainer, setting
from evenbatch.integrations.transformers._loss import TrainingStep, as_whole_step
from evenbatch.integrations.transformers._training_set import TrainingSet
from evenbatch.training import find_budget

_STREAMED = 2048  # first samples of a stream, which stand for it


class _Prepared(Exception):
    """Leaves the trainer's loop."""


def prepare_model(trainer: Any, enter_loop: Callable[[], Any]) -> None:
    """Have the trainer wrap its model and make its optimiser. No callback is called."""

    def leave(*_: Any, **__: Any) -> NoReturn:
        raise _Prepared

    with suppress(_Prepared), setting(trainer.callback_handler, "on_train_begin", leave):
        enter_loop()
    if trainer.is_fsdp_enabled:  # or every rank would keep whole gradients between a step's batches
        trainer.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True


@contextmanager
def staying_prepared(trainer: Any) -> Iterator[None]:
    """For the second entry into the loop. Accelerate would forget the model, and then wrap it once more."""
    accelerator, prepared = trainer.accelerator, {id(trainer.model), id(trainer.optimizer)}
    plain_prepare = accelerator.prepare

    def prepare(*objects: Any, **options: Any) -> Any:
        if not prepared.issuperset(map(id, objects)):
            return plain_prepare(*objects, **options)
        return objects if len(objects) > 1 else objects[0]

    with setting(accelerator, "prepare", prepare), setting(accelerator, "free_memory", lambda *objects: objects):
        yield


def budget_of(
    trainer: Any, training_step: TrainingStep, data: TrainingSet, collate: Callable[[list[Any]], Any], **options: Any
) -> float:
    """Every process must call it, after `prepare_model`. `options` are `find_budget`'s."""
    if is_iterable(data.dataset):
        samples = data.first_samples(_STREAMED)
        sizes = np.array(list(map(data.sizes, samples)))
    else:
        samples, sizes = data.dataset, data.flat_sizes()
    subsets = [np.arange(len(sizes))]
    if (
        data.tower_sizes is not None and not data.tower_sizes.all()
    ):  # a token of an image may take more than one of text
        subsets.append(np.flatnonzero(data.tower_sizes))

    def step(subset: Ints, places: list[int]) -> None:
        batch = collate([_unshared(samples[index]) for index in subset[places].tolist()])
        with as_whole_step(trainer, batch) as items:
            training_step(trainer.model_wrapped, batch, items)

    options |= {"optimizer": trainer.optimizer, "device": trainer.args.device}
    with keeping_trainer(trainer):
        return min(find_budget(partial(step, subset), sizes[subset], **options) for subset in subsets)


def _unshared(sample: Any) -> Any:
    return dict(sample) if type(sample) is dict else sample  # a collator may pop keys
