"""Find a trainer's budget from the memory, with its model wrapped and sharded as it will be in training.

The trainer counts its steps before it prepares the model, and the count needs the budget. So its loop is entered twice:
once as far as the start of training, and then for the run itself.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import numpy as np

from evenbatch._support.types import Ints
from evenbatch._support.wrappers import unwrapped
from evenbatch.integrations._loader_checks import is_iterable
from evenbatch.integrations._size_check import spread
from evenbatch.integrations.transformers._isolation import keeping_trainer, setting
from evenbatch.integrations.transformers._loss import TrainingStep, as_whole_step
from evenbatch.integrations.transformers._measure import media_tokens_in
from evenbatch.integrations.transformers._media import has_towers
from evenbatch.integrations.transformers._training_set import TrainingSet
from evenbatch.training import find_budget

_LOOKED_AT = 2048  # samples that stand for a stream, or for a set whose images were not measured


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
        samples = data.first_samples(_LOOKED_AT)
        sizes = np.array(list(map(data.sizes, samples)))
    else:
        samples, sizes = data.dataset, data.flat_sizes()

    def batch_of(indices: list[int]) -> Any:
        return collate([_unshared(samples[index]) for index in indices])

    def step(indices: list[int]) -> None:
        batch = batch_of(indices)
        with as_whole_step(trainer, batch) as items:
            training_step(trainer.model_wrapped, batch, items)

    options |= {"optimizer": trainer.optimizer, "device": trainer.args.device}
    with keeping_trainer(trainer):
        media_sizes = data.tower_sizes
        if media_sizes is None and has_towers(trainer.model):
            media_sizes = _some_media_sizes(unwrapped(trainer.model).config, batch_of, len(sizes))
        return find_budget(step, sizes, media_sizes=media_sizes, **options)


def _some_media_sizes(config: Any, batch_of: Callable[[list[int]], Any], count: int) -> Ints:
    """Where attach has not measured them. Some samples from all over the set stand for it, and the rest count none."""
    media_sizes = np.zeros(count, np.int64)
    for index in spread(count, _LOOKED_AT):
        batch = batch_of([index])
        if isinstance(batch, Mapping) and "input_ids" in batch:
            media_sizes[index] = media_tokens_in(batch["input_ids"], config)
    return media_sizes


def _unshared(sample: Any) -> Any:
    return dict(sample) if type(sample) is dict else sample  # a collator may pop keys
