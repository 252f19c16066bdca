"""Weigh every target of a step alike."""

from typing import Any

from torch import Tensor

from evenbatch.distributed._collectives import rank_and_ranks, summed


def loss_scale(targets: float | Tensor, group: Any = None) -> float:
    """What to multiply this rank's summed loss by, so that after DDP the gradient is that of the mean over all targets.

    It is ranks ÷ the step's targets on all ranks, since DDP averages. It is 0 where there are none: skip that update.
    Every rank of `group` must call it, once a step.

    Args:
        targets: This rank's count of targets, over all its batches in the step. A filler has none.
        group: The data-parallel process group, when that is not the whole world.
    """
    (total,) = summed([float(targets)], group)
    if not total >= 0:
        raise ValueError(f"targets add up to {total}. Pass this rank's count of targets in the step.")
    return rank_and_ranks(group)[1] / total if total else 0.0
