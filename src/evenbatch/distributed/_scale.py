"""Weigh every target of a step alike."""

from typing import Any

from torch import Tensor

from evenbatch._support.launch import process_group
from evenbatch.distributed._collectives import rank_and_ranks, summed

_calls = 0


def loss_scale_calls() -> int:
    """How often `loss_scale` has run. A loader that weighs the loss itself refuses a loop that does so too."""
    return _calls


def loss_scale(targets: float | Tensor, group: Any = None) -> float:
    """What to multiply this rank's summed loss by, so that after DDP the gradient is that of the mean over all targets.

    It is ranks ÷ the step's targets on all ranks, since DDP averages. It is 0 where there are none: skip that update.
    Every rank of `group` must call it, once a step. It is the mean over this step alone, as `plan_step` needs. With a
    sampler, use `step.loss_scale`, which also weighs the steps alike.

    Args:
        targets: This rank's count of targets, over all its batches in the step. A filler has none.
        group: The data-parallel process group or `DeviceMesh`, when that is not the whole world.
    """
    global _calls
    _calls += 1
    group = process_group(group)
    (total,) = summed([float(targets)], group)
    if not total >= 0:
        raise ValueError(f"targets add up to {total}. Pass this rank's count of targets in the step.")
    return rank_and_ranks(group)[1] / total if total else 0.0
