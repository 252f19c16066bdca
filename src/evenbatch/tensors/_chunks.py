"""The log-probabilities of targets under a linear output layer, from a few tokens' logits at a time.

Each chunk's logits are overwritten by the next. A score for each token needs them again in the backward pass. A sum
does not, as its gradients are known but for one factor, so it takes no more multiplications than whole logits do.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evenbatch.tensors._collate import IGNORED


@dataclass(frozen=True)
class Squash:
    """What a model does to its output layer's result: multiply by `scale`, then cap softly, unless `cap` is 0."""

    scale: float = 1.0
    cap: float = 0.0

    def __call__(self, logits: Tensor) -> Tensor:
        return (logits * (self.scale / self.cap)).tanh() * self.cap if self.cap else logits * self.scale


def chunk_size(vocabulary: int, device: torch.device) -> int:
    """In tokens. A CPU gains from logits that stay in its cache, and a GPU from few calls."""
    return max(256, (1 << 20 if device.type == "cpu" else 1 << 26) // vocabulary)


def linear_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, squash: Squash, summed: bool
) -> Tensor:
    """Take (tokens, width) and (tokens,). A target of −100 scores 0."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    bias = weight.new_empty(0) if bias is None else bias.to(dtype)
    wanted = [held.requires_grad and torch.is_grad_enabled() for held in (hidden, weight, bias)]
    function: Any = _Sum if summed else _Each
    return function.apply(hidden, weight, bias, targets, squash.scale, squash.cap, wanted)


class _Each(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, *settings: Any) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.settings = settings
        return _sweep(hidden, weight, bias, targets, None, settings[0], settings[1], [False] * 3)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        gradients = _sweep(*ctx.saved_tensors, upstream, *ctx.settings)[1:]
        return *(held if wanted else None for held, wanted in zip(gradients, ctx.settings[2], strict=True)), *[None] * 4


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, *settings: Any) -> Tensor:
        scores, *gradients = _sweep(hidden, weight, bias, targets, None, *settings)
        ctx.save_for_backward(*gradients)
        ctx.wanted = settings[2]
        return scores.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.wanted, strict=True)
        return *(held * upstream if wanted else None for held, wanted in pairs), *[None] * 4


@torch.library.custom_op("evenbatch::sweep", mutates_args=())
def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Tensor,
    upstream: Tensor | None,
    scale: float,
    cap: float,
    wanted: list[bool],
) -> list[Tensor]:
    """The scores, then the wanted gradients of their sum, weighed by `upstream`. The compiler sees one operator."""
    scores, of_hidden, of_weight, of_bias = results = _zeros(hidden, weight, bias, targets, upstream, 0, 0, wanted)
    size = chunk_size(len(weight), hidden.device)
    buffer = hidden.new_empty(min(size, len(targets)), len(weight))
    with torch.autocast(hidden.device.type, enabled=False):
        for chunk in (slice(start, start + size) for start in range(0, len(targets), size)):
            rows, counted = hidden[chunk], targets[chunk, None] != IGNORED
            picks = targets[chunk, None] * counted
            logits = torch.mm(rows, weight.T, out=buffer[: len(rows)])
            logits = (logits.add_(bias) if len(bias) else logits).to(scores.dtype)
            if cap:
                logits.mul_(scale / cap).tanh_()
                slope = 1 - logits.square() if any(wanted) else None
            if cap or scale != 1:
                logits.mul_(cap or scale)
            picked = logits.sub_(logits.amax(1, keepdim=True)).gather(1, picks)
            total = logits.exp_().sum(1, keepdim=True)
            scores[chunk] = (picked - total.log()).where(counted, 0)[:, 0]
            if not any(wanted):
                continue
            factor = counted.to(total.dtype) * (scale if upstream is None else scale * upstream[chunk, None])
            pull = logits.scatter_add_(1, picks, -total).mul_(-factor / total)  # one-hot minus softmax
            pull = (pull.mul_(slope) if cap and slope is not None else pull).to(hidden.dtype)
            if wanted[0]:
                of_hidden[chunk] = (pull @ weight).to(of_hidden.dtype)
            if wanted[1] and of_weight.dtype == pull.dtype:
                of_weight.addmm_(pull.T, rows)
            elif wanted[1]:
                of_weight += pull.T @ rows
            if wanted[2]:
                of_bias += pull.sum(0, dtype=of_bias.dtype)
    return results


def _zeros(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, *settings: Any) -> list[Tensor]:
    shapes = [held.shape if wanted else (0,) for held, wanted in zip((hidden, weight, bias), settings[-1], strict=True)]
    dtype = torch.promote_types(hidden.dtype, torch.float32)
    return [hidden.new_zeros(shape, dtype=dtype) for shape in (targets.shape, *shapes)]


_sweep.register_fake(_zeros)
