"""A whole model on every rank, under DDP.

DDP waits for a gradient of every parameter, and can search each batch's graph for those that will get none. That costs
a search and an all-reduce a step. Here, a parameter that the backward pass did not reach is given zeros afterwards.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from evenbatch.distributed._internal import gathered, rank_and_ranks

Loss = Callable[[Any], tuple[Tensor, float | Tensor]]


def share_starting_weights(model: nn.Module, device: torch.device) -> None:
    """Give every rank the first one's weights, as DDP does. Only those of which a sample differs are sent."""
    if rank_and_ranks()[1] == 1:
        return
    tensors = [tensor.detach() for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_meta]
    for tensor, samples in zip(tensors, zip(*gathered(list(map(_sample_of, tensors))), strict=True), strict=True):
        if len(set(samples)) > 1:
            on_device = tensor.to(device).contiguous()
            torch.distributed.broadcast(on_device, 0)
            tensor.copy_(on_device)


def _sample_of(tensor: Tensor) -> str:
    """The last values are where a vocabulary grows."""
    values = tensor.flatten()
    return repr([values[:16].tolist(), values[-16:].tolist()])


class _Loss(nn.Module):
    """What DDP wraps, so that a task may call any part of its model."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self.forward = model, loss


class Replica(ExitStack):
    """`used` says which trained parameters had a gradient of this rank's own in the last step."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self._ddp = DistributedDataParallel(_Loss(model, loss), gradient_as_bucket_view=True)
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._nodes = [get_gradient_edge(parameter).node for parameter in self._parameters]  # those that DDP hooks
        self._reached: set[int] = set()
        self._given: set[int] = set()  # a parameter can be reached and get no gradient
        self.used: list[bool] = []
        for number, node in enumerate(self._nodes):
            self.enter_context(node.register_hook(partial(self._note, number)))

    def backward(self, batch: Any, real: bool, is_last: bool) -> tuple[Tensor, float | Tensor]:
        """Add the batch's gradient. With the step's last batch, the gradients are averaged over the ranks."""
        self._reached.clear()
        with nullcontext() if is_last else self._ddp.no_sync():
            loss, targets = self._ddp(batch)
            (loss * real).backward()
        if is_last:
            self.used = [number in self._given for number in range(len(self._parameters))]
            missed = [parameter for number, parameter in enumerate(self._parameters) if number not in self._reached]
            if missed:
                torch.autograd.backward(missed, [torch.zeros_like(parameter) for parameter in missed])
            self._given.clear()
        return loss, targets

    def _note(self, number: int, _: object, gradients: tuple[Tensor | None, ...]) -> None:
        self._reached.add(number)
        if gradients[0] is not None:
            self._given.add(number)
