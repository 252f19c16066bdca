"""Refuse a trainer whose setup cannot follow a plan."""

from typing import Any

import numpy as np

from evenbatch._support.wrappers import unwrapped
from evenbatch.integrations._loader_checks import check_dataset, check_sampler, is_iterable
from evenbatch.integrations.transformers._media import has_media
from evenbatch.integrations.transformers._options import AttachOptions
from evenbatch.integrations.transformers._pairs import check_order_is_free, on_pairs, truncates_to
from evenbatch.integrations.transformers._private import custom_sampler
from evenbatch.integrations.transformers._sizes import Measure
from evenbatch.tensors._internal import is_causal
from evenbatch.training._internal import bytes_in


def check_trainer(trainer: Any, options: AttachOptions) -> None:
    check_order_is_free(trainer)
    if options.packed:
        _check_can_pack(trainer, options)
    _check_arguments(trainer.args)
    if options.finds_budget:
        _check_can_find_budget(trainer, options)
    _check_parallelism(trainer)
    _check_training_set(trainer)
    if options.context is not None:
        _check_can_cut(trainer, options.context)
    if options.splits:
        _check_can_split(trainer, options)


def _check_can_pack(trainer: Any, options: AttachOptions) -> None:
    if getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError('Virtual tokens would join only the first sample of a row. Pass layout="padded".')
    if on_pairs(trainer) and np.any(np.ravel(options.plan.get("multiple_of", 1)) != 1):
        raise ValueError('A row of pairs is not rounded up. Leave multiple_of out, or pass layout="padded".')


def _check_arguments(args: Any) -> None:
    if getattr(args, "packing", False):
        raise ValueError(
            "packing=True has joined or cut the samples already. Set packing=False and max_length=None, so that the "
            f'trainer cuts nothing, and pass layout="packed" and context={args.max_length} to attach.'
        )
    if args.auto_find_batch_size:
        raise ValueError("auto_find_batch_size cannot change a plan. Set it to False, and lower the budget.")


def _check_can_cut(trainer: Any, context: int) -> None:
    model = unwrapped(trainer.model)
    if on_pairs(trainer) or (type(model).__module__.startswith("transformers.") and not is_causal(model)):
        raise ValueError(
            "context cuts documents for a causal language model. Truncate these samples, and leave it out."
        )
    if has_media(trainer):
        raise ValueError("context would cut an image or a recording from its place in the text. Leave it out.")
    if (limit := truncates_to(trainer)) is not None:
        raise ValueError(
            f"The trainer has cut every sample to its max_length of {limit:,} already, so context={context} would "
            "come too late. Build it with max_length=None."
        )


def _check_can_find_budget(trainer: Any, options: AttachOptions) -> None:
    args, fsdp = trainer.args, getattr(trainer.accelerator.state, "fsdp_plugin", None)
    optimizer = str(getattr(args.optim, "value", args.optim))
    refused = {
        "under DeepSpeed, which keeps the gradients of a trial": trainer.is_deepspeed_enabled,
        "under FSDP's first version": trainer.is_fsdp_enabled and getattr(fsdp, "fsdp_version", 1) == 1,
        f"with {optimizer}, which updates in the backward pass": optimizer.endswith(("lomo", "layerwise")),
        "for an encoder-decoder's two sizes": options.sizes is None
        and Measure.of(unwrapped(trainer.model)).with_labels,
    }
    for where, applies in refused.items():
        if applies:
            raise ValueError(f'budget="auto" cannot be found {where}. Pass a number as the budget.')
    if options.memory is not None:
        bytes_in(options.memory)
    elif args.device.type == "cpu":
        raise ValueError('A CPU does not say how much memory training may take. Pass it, as in memory="4GiB".')


def _check_can_split(trainer: Any, options: AttachOptions) -> None:
    args, is_stream = trainer.args, is_iterable(trainer.train_dataset)
    refused = {
        "a mixture or a stream": options.is_mixture or is_stream,
        "pairs of answers": on_pairs(trainer),
        "label_smoothing_factor, which needs the logits": args.label_smoothing_factor,
        "compute_loss_func, which needs the logits": trainer.compute_loss_func is not None,
        "use_liger_kernel": args.use_liger_kernel,
        "tensor parallelism": trainer.get_tp_size() > 1,
        "images or audio": has_media(trainer),
    }
    for other, applies in refused.items():
        if applies:
            raise ValueError(f"context_parallel does not work with {other}. Leave one of the two out.")


def _check_parallelism(trainer: Any) -> None:
    if trainer.args.n_gpu > 1:
        raise ValueError("DataParallel would split each batch again. Start a process for each GPU, with torchrun.")
    distributed = getattr(getattr(unwrapped(trainer.model), "config", None), "distributed_config", None)
    refused = {
        "the trainer's context parallelism": trainer.get_cp_size() > 1,
        "sequence parallelism": trainer.get_sp_size() > 1,
        "pipeline parallelism": (getattr(distributed, "pp_size", None) or 1) > 1,
        "DeepSpeed's tensor parallelism": trainer.is_deepspeed_enabled and trainer.get_tp_size() > 1,
    }
    for kind, is_on in refused.items():
        if is_on:
            raise ValueError(
                f"attach does not support {kind}. Turn it off, or use evenbatch.BatchSampler with group=. To share "
                "long samples among ranks, pass context_parallel= to attach."
            )


def _check_training_set(trainer: Any) -> None:
    if trainer.train_dataset is None:
        raise ValueError("The trainer has no train_dataset. Give it one before attach.")
    if is_iterable(trainer.train_dataset):
        if on_pairs(trainer):
            raise TypeError("A trainer of pairs needs a train_dataset that can be indexed. Load it without streaming.")
        return
    check_dataset(trainer.train_dataset)
    if (sampler := custom_sampler(trainer)) is not None:
        check_sampler(sampler, trainer.train_dataset)
