"""Find a trainer's budget from the memory, with its model wrapped and sharded as it will be in training.

The trainer counts its steps before it prepares the model, and the count needs the budget. So its loop is entered twice:
once as far as the start of training, and then for the run itself.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NoReturn

import numpy as np

from evenbatch.distributed._internal import gathered, raise_on_all_ranks
from evenbatch.integrations._loader_checks import is_iterable
from evenbatch.integrations.transformers._isolation import keeping_trainer, setting
from evenbatch.integrations.transformers._loss import TrainingStep, as_whole_step
from evenbatch.integrations.transformers._training_set import TrainingSet
from evenbatch.training import find_budget

_STREAMED = 2048  # first samples of a stream, which stand for it
_REREAD = 32  # of those, to see that reading them used none up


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
    samples, sizes = _first_of_stream(data) if is_iterable(data.dataset) else (data.dataset, data.flat_sizes())

    def step(indices: list[int]) -> None:
        batch = collate([_unshared(samples[index]) for index in indices])
        with as_whole_step(trainer, batch) as items:
            training_step(trainer.model_wrapped, batch, items)

    with keeping_trainer(trainer):
        return find_budget(step, sizes, optimizer=trainer.optimizer, device=trainer.args.device, **options)


def _first_of_stream(data: TrainingSet) -> tuple[list[Any], Any]:
    """The first rank's, since all must run the same batches."""
    sources = list(data.dataset.values()) if isinstance(data.dataset, Mapping) else [data.dataset]

    def first_samples(source: Any) -> list[Any]:
        source = copy.deepcopy(source) if hasattr(source, "state_dict") else source  # reading would move its state
        samples = list(islice(source, _STREAMED // len(sources) + 1))
        again = islice(source, min(_REREAD, len(samples)))
        if not np.array_equal(list(map(data.sizes, again)), list(map(data.sizes, samples[:_REREAD]))):
            raise ValueError(
                'budget="auto" reads the first samples of the stream, and it does not begin with them again. Seed its '
                "shuffle, or pass a number as the budget."
            )
        return samples

    samples = gathered(raise_on_all_ranks(lambda: [sample for source in sources for sample in first_samples(source)]))[
        0
    ]
    return samples, list(map(data.sizes, samples))


def _unshared(sample: Any) -> Any:
    return dict(sample) if type(sample) is dict else sample  # a collator may pop keys
