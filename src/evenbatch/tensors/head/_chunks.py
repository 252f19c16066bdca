"""The log-probabilities of targets under a linear output layer, from a few tokens' logits at a time.

Each chunk's logits are overwritten by the next. A score for each token needs them again in the backward pass. A sum
does not, as its gradients are known but for one factor, so it takes no more multiplications than whole logits do.

Every chunk reads the whole layer and adds to its gradient, so on a GPU chunks are long. Only a block of a chunk's rows
is widened to float32 at a time.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evenbatch.tensors._collate import IGNORED

_CHUNK_BYTES = 1_450_000_000  # so that they stay under 2 GB with a block's float32 copy


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its output layer's result: multiply by `scale`, then cap softly, unless `cap` is 0."""

    scale: float = 1.0
    cap: float = 0.0

    def __call__(self, logits: Tensor) -> Tensor:
        return (logits * (self.scale / self.cap)).tanh() * self.cap if self.cap else logits * self.scale


def block_size(vocabulary: int, device: torch.device) -> int:
    """The tokens whose logits are in float32 at once. A CPU gains from its cache, and a GPU from few calls."""
    return max(256, (1 << 20 if device.type == "cpu" else 1 << 25) // vocabulary)


def chunk_size(weight: Tensor) -> int:
    """The tokens whose logits are alive at once. On a GPU they take as many bytes as the layer, up to a limit."""
    vocabulary, width = weight.shape
    least = block_size(vocabulary, weight.device)
    return least if weight.is_cpu else max(least, min(width, _CHUNK_BYTES // (vocabulary * weight.itemsize)))


def linear_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform, summed: bool
) -> Tensor:
    """Take (tokens, width) and (tokens,). A target of −100 scores 0."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    bias = weight.new_empty(0) if bias is None else bias.to(dtype)
    wanted = [tensor.requires_grad and torch.is_grad_enabled() for tensor in (hidden, weight, bias)]
    function: Any = _SummedScores if summed else _TokenScores
    return function.apply(hidden, weight, bias, targets, transform.scale, transform.cap, wanted)


class _TokenScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, *settings: Any) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.settings = settings
        return _sweep(hidden, weight, bias, targets, None, settings[0], settings[1], [False] * 3)[0]

    @staticmethod
    def backward(ctx: Any, grad_scores: Tensor) -> Any:
        gradients = _sweep(*ctx.saved_tensors, grad_scores, *ctx.settings)[1:]
        return *(tensor if wanted else None for tensor, wanted in zip(gradients, ctx.settings[2], strict=True)), *[
            None
        ] * 4


class _SummedScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, *settings: Any) -> Tensor:
        scores, *gradients = _sweep(hidden, weight, bias, targets, None, *settings)
        ctx.save_for_backward(*gradients)
        ctx.wanted = settings[2]
        return scores.sum()

    @staticmethod
    def backward(ctx: Any, grad_scores: Tensor) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.wanted, strict=True)
        return *(tensor * grad_scores if wanted else None for tensor, wanted in pairs), *[None] * 4


@torch.library.custom_op("evenbatch::sweep", mutates_args=())
def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Tensor,
    grad_scores: Tensor | None,
    scale: float,
    cap: float,
    wanted: list[bool],
) -> list[Tensor]:
    """The compiler sees one operator."""
    with torch.autocast(hidden.device.type, enabled=False):
        return sweep(hidden, weight, bias, targets, grad_scores, scale, cap, wanted)


def sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Tensor,
    grad_scores: Tensor | None,
    scale: float,
    cap: float,
    wanted: list[bool],
) -> list[Tensor]:
    """The scores, then the wanted gradients of their sum, weighed by `grad_scores`."""
    results = _empty_results(hidden, weight, bias, targets, wanted)
    scores, grad_hidden, grad_weight, grad_bias = results
    if not len(targets):
        return [result.zero_() for result in results]
    counted = targets != IGNORED
    picks = (targets * counted)[:, None]
    factors = (counted.to(scores.dtype) * scale * (1 if grad_scores is None else grad_scores))[:, None]
    size, block = chunk_size(weight), block_size(len(weight), weight.device)
    buffer = hidden.new_empty(min(size, len(targets)), len(weight))
    grad_bias.zero_()
    for start in range(0, len(targets), size):
        chunk = slice(start, start + size)
        rows = hidden[chunk]
        logits = torch.mm(rows, weight.T, out=buffer[: len(rows)])
        if len(bias):
            logits += bias
        blocks = (part.split(block) for part in (logits, picks[chunk], factors[chunk]))
        scores[chunk] = torch.cat(
            [_block_scores(*parts, LogitTransform(scale, cap), any(wanted)) for parts in zip(*blocks, strict=True)]  # type: ignore[call-arg]
        )
        grad_logits = logits  # they were overwritten
        if wanted[0]:
            grad_hidden[chunk] = grad_logits @ weight
        if wanted[1]:
            _add_product(grad_weight, grad_logits.T, rows, first=not start)
        if wanted[2]:
            grad_bias += grad_logits.sum(0, dtype=grad_bias.dtype)
    scores.masked_fill_(~counted, 0)
    return results


def _block_scores(
    logits: Tensor, picks: Tensor, factors: Tensor, transform: LogitTransform, with_gradient: bool
) -> Tensor:
    """The picks' log-probabilities. The logits are overwritten, `with_gradient` by their gradient times `factors`."""
    slope, transformed = None, logits
    if transform.cap:
        transformed = logits.to(factors.dtype).mul_(transform.scale / transform.cap).tanh_()
        slope = transformed.square().neg_().add_(1) if with_gradient else None
        transformed *= transform.cap
    elif transform.scale != 1:
        transformed = logits.to(factors.dtype).mul_(transform.scale)
    largest = transformed.amax(1, keepdim=True).to(factors.dtype)
    # Narrow logits are widened by the subtraction, which saves a pass over them.
    wide = transformed.sub_(largest) if transformed.dtype == largest.dtype else transformed - largest
    picked = wide.gather(1, picks)
    total = wide.exp_().sum(1, keepdim=True)
    if with_gradient:  # one-hot minus softmax
        wide.scatter_add_(1, picks, -total)
        torch.mul(wide if slope is None else wide.mul_(slope), -factors / total, out=logits)
    return (picked - total.log())[:, 0]


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """`total` may be wider than the factors. It holds nothing yet if this is the `first`."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=0 if first else 1)
    elif first:
        total.copy_(left @ right)
    else:
        total += left @ right


def _empty_results(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, *settings: Any) -> list[Tensor]:
    inputs = zip((hidden, weight, bias), settings[-1], strict=True)
    shapes = [tensor.shape if wanted else (0,) for tensor, wanted in inputs]
    dtype = torch.promote_types(hidden.dtype, torch.float32)
    return [hidden.new_empty(shape, dtype=dtype) for shape in (targets.shape, *shapes)]


_sweep.register_fake(_empty_results)
