"""Refuse a trainer whose setup cannot follow a plan."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from transformers import Trainer

from evenbatch.integrations._loader_checks import check_dataset, check_sampler, is_iterable
from evenbatch.integrations.transformers._pairs import check_order_is_free, on_pairs


def check_trainer(trainer: Any, packed: bool, options: Mapping[str, Any]) -> None:
    args = trainer.args
    check_order_is_free(trainer)
    if packed and getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError('Virtual tokens would join only the first sample of a row. Pass layout="padded".')
    if packed and on_pairs(trainer) and np.any(np.ravel(options.get("multiple_of", 1)) != 1):
        raise ValueError('A row of pairs is not rounded up. Leave multiple_of out, or pass layout="padded".')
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
    if is_iterable(trainer.train_dataset):
        if on_pairs(trainer):
            raise TypeError("A trainer of pairs needs a train_dataset that can be indexed. Load it without streaming.")
        return
    check_dataset(trainer.train_dataset)
    if getattr(trainer._get_train_sampler, "__func__", None) is not Trainer._get_train_sampler:
        check_sampler(trainer._get_train_sampler(), trainer.train_dataset)
