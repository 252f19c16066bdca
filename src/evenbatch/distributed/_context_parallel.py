"""Let blocks of ranks share the samples that are too long, or too costly, for one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import nn

from evenbatch._support.extras import require
from evenbatch._support.wrappers import unwrapped
from evenbatch.distributed._collectives import gathered, rank_and_ranks
from evenbatch.planning._internal import blocks_of
from evenbatch.sampler import BatchSampler
from evenbatch.sampler._internal import group_of
from evenbatch.tensors import padding_free

_Model = TypeVar("_Model", bound=nn.Module)
_groups: WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = WeakKeyDictionary()  # by the world, and by their ranks


def context_parallel(model: _Model, sampler: BatchSampler) -> _Model:
    """Make a causal language model compute its batches in the pieces that `sampler` planned, and return it.

    A call with labels still gives the `loss` of this rank's own samples, and `tensors.log_probs` works as ever. But
    every rank of a block must now make each such call, and run its backward pass. It holds no logits. A call without
    labels, such as `generate`, is unchanged.

    Every process must call this. A model that cannot split a sample, such as a hybrid, raises a `ValueError`.

    Args:
        model: A transformers causal model, before or after it is wrapped in PEFT, DDP or FSDP2. It is changed in place.
        sampler: One with `context_parallel=`. Where that comes to one rank, the model is only made `padding_free`.
    """
    prepare_to_split(model, sampler)
    _set_splitting(model, True)
    return model


def prepare_to_split(model: nn.Module, sampler: BatchSampler) -> None:
    """`context_parallel`, but the model splits samples only inside `splitting`, and its other calls stay local."""
    require("train", "transformers")
    from evenbatch.distributed.split._internal import Block, check_can_split, install

    if not isinstance(sampler, BatchSampler):
        raise TypeError(
            f"sampler is a {type(sampler).__name__}. Pass an evenbatch.BatchSampler with context_parallel=."
        )
    if (blocks := blocks_of(sampler.plan)) is None:
        if _is_prepared(padding_free(model)):  # for an earlier sampler
            _set_splitting(model, False)
            unwrapped(model)._evenbatch_block = None
        return
    check_can_split(model, blocks.longest)
    ranks, budget = blocks.splitting.ranks, blocks.splitting.budget
    install(model, Block(_block_group(sampler, ranks), blocks.splitting, may_overflow=blocks.longest > ranks * budget))


@contextmanager
def splitting(model: nn.Module, is_on: bool = True) -> Iterator[None]:
    """Whether a model that is prepared to split samples does so. Any other is left as it is."""
    was_on = _set_splitting(model, is_on)
    try:
        yield
    finally:
        _set_splitting(model, was_on)


def splits_samples(model: nn.Module) -> bool:
    """Whether its calls with labels are now collective."""
    return _is_prepared(model) and unwrapped(model)._evenbatch.splits_samples


def _is_prepared(model: nn.Module) -> bool:
    return vars(unwrapped(model)).get("_evenbatch_block") is not None


def _set_splitting(model: nn.Module, is_on: bool) -> bool:
    was_on = splits_samples(model)
    if _is_prepared(model):
        unwrapped(model)._evenbatch.splits_samples = is_on
    return was_on


def _block_group(sampler: BatchSampler, block: int) -> Any:
    """Every process makes every block's group, in one order, as `new_group` requires."""
    group = group_of(sampler)
    if rank_and_ranks(group)[1] != sampler.ranks:
        raise ValueError(
            f"The sampler plans for {sampler.ranks} ranks, and has no process group of them to share samples in. Call "
            "init_process_group first, and give the sampler group= if that is not the data-parallel one."
        )
    group = dist.group.WORLD if group is None else group
    if block == sampler.ranks:
        return group
    labels = gathered((dist.get_process_group_ranks(group)[0], sampler.rank // block))
    known = _groups.setdefault(dist.group.WORLD, {})
    members = {
        label: tuple(rank for rank, other in enumerate(labels) if other == label) for label in sorted(set(labels))
    }
    for ranks in members.values():
        if ranks not in known:
            known[ranks] = dist.new_group(list(ranks))
    return known[members[labels[dist.get_rank()]]]
