"""Private names of `Trainer` and TRL that `attach` uses. tests/integrations/test_private.py fails when one goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers.trainer
from transformers import Trainer

from evenbatch.integrations.transformers._isolation import setting

# The private methods that `attach` replaces, by the names that it gives them.
METHODS = {
    "training_loop": "_inner_training_loop",
    "init_training_state": "_init_training_state",
    "save_checkpoint": "_save_checkpoint",
    "prepare_inputs": "_prepare_inputs",
    "load_best_model": "_load_best_model",
}
# Classes by name, so that TRL is not imported.
PAIR_TRAINERS = ("trl.trainer.dpo_trainer.DPOTrainer", "trl.trainer.reward_trainer.RewardTrainer")
SFT_TRAINER = "trl.trainer.sft_trainer.SFTTrainer"


def prepared_inputs(trainer: Any, batch: Any) -> Any:
    return trainer._prepare_inputs(batch)


def num_items_in(trainer: Any, batch: Any) -> Any:
    """The `num_items_in_batch` of a step of this one batch, or None if the loss takes none."""
    return trainer._get_num_items_in_batch([batch], trainer.args.device)


def custom_sampler(trainer: Any) -> Any:
    """What a subclass puts in place of the trainer's sampler, or None."""
    is_plain = getattr(trainer._get_train_sampler, "__func__", None) is Trainer._get_train_sampler
    return None if is_plain else trainer._get_train_sampler()


@contextmanager
def skipping_no_batches_of(kind: type) -> Iterator[None]:
    """An older trainer has no `get_resumed_dataloader`, and calls Accelerate's function itself."""
    plain = transformers.trainer.skip_first_batches

    def skip(loader: Any, count: int) -> Any:
        return loader if isinstance(loader, kind) else plain(loader, count)

    with setting(transformers.trainer, "skip_first_batches", skip):
        yield
