"""Read from a loss's autograd graph what it is a mean over.

`prepare` sees no model and cannot make a trial, but PyTorch keeps each divisor for the backward pass. The walk goes
from the loss through the arithmetic on scalars, down to the terms that reduced a batch to one number.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

_MEAN, _SUM = 1, 2  # PyTorch's codes for a loss's reduction
_CROSS_ENTROPY = ("NllLossBackward0", "NllLoss2DBackward0")
_ELEMENTWISE_LOSSES = (
    *("MseLossBackward0", "SmoothL1LossBackward0", "HuberLossBackward0"),
    *("BinaryCrossEntropyBackward0", "BinaryCrossEntropyWithLogitsBackward0"),
)
_SAME_VALUE = ("ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze", "Neg", "NanToNum")


@dataclass(frozen=True)
class Reduction:
    """How one term of a loss reduced a batch.

    Attributes:
        summed: It is a sum, which nothing has divided or scaled.
        divisor: What it was divided by, if that is known.
        rows: The length of the first axis, if it is the mean of a whole tensor with several axes.
        width: The length of the last axis, if the tensor that it reduced has several.
        averaged: The number of losses that it was averaged with, itself included. They may be samples' or heads'.
        ignored: For a cross-entropy, the label that is no target.
        class_weights: For a cross-entropy, what each class counts for.
        classes: For a cross-entropy whose labels count up by one, as a contrastive loss's do, the number of classes.
        precision: The divisor's relative error. A loss in half precision rounds its count.
    """

    summed: bool = False
    divisor: float | None = None
    rows: int | None = None
    width: int = 1
    averaged: float | None = None
    ignored: int | None = None
    class_weights: Tensor | None = None
    classes: int | None = None
    precision: float = 1e-5


def reduction_of(node: Any) -> Reduction:
    """Of the loss whose `grad_fn` is `node`. Among several terms, a cross-entropy is taken for the main one."""
    terms = list(_terms(node))
    main = [term for term in terms if term.ignored is not None] or terms
    if len({term.divisor for term in main}) == 1 and not main[0].summed:
        return main[0]
    averaged = next((term.averaged for term in main if term.averaged), None)
    return Reduction(summed=bool(terms) and all(term.summed for term in terms), averaged=averaged)


def _terms(node: Any, output: int = 0) -> Iterator[Reduction]:
    if node is None:  # a constant
        return
    name, inputs = type(node).__name__, node.next_functions
    if name == "_DDPSinkBackward":
        yield from _terms(*inputs[output])
    elif name.startswith(_SAME_VALUE) or _reduces_a_scalar(node):
        yield from _terms(*inputs[0])
    elif _adds(node):
        for addend in _addends(node):
            yield from _terms(*addend)
    elif name.startswith("MulBackward"):
        for factor in inputs:
            yield from (replace(term, summed=False) for term in _terms(*factor))
    elif name.startswith("DivBackward"):
        yield from _divided(node)
    elif name == "MeanBackward0" and _stacks_scalars(node):
        stacked = inputs[0][0].next_functions
        yield from (_over(term, len(stacked), True) for scalar in stacked for term in _terms(*scalar))
    else:
        yield _term(node)


def _adds(node: Any) -> bool:
    return type(node).__name__.startswith(("AddBackward", "SubBackward"))


def _addends(node: Any) -> Iterator[tuple[Any, int]]:
    """Without recursion, since Python's `sum` over a batch nests once for each sample."""
    waiting = list(node.next_functions)
    while waiting:
        addend, output = waiting.pop()
        if _adds(addend):
            waiting += addend.next_functions
        else:
            yield addend, output


def _divided(node: Any) -> list[Reduction]:
    dividend, *others = node.next_functions
    if any(divisor is not None for divisor, _ in others):  # what the model computes is no count, as in a Dice loss
        return [Reduction()]
    divisor = torch.as_tensor(node._saved_other)
    terms = [_over(term, float(divisor.sum()), _adds(dividend[0])) for term in _terms(*dividend)]
    return [replace(term, precision=max(term.precision, _precision_of(divisor))) for term in terms]


def _over(term: Reduction, divisor: float, is_one_of_several: bool) -> Reduction:
    if term.summed:
        return replace(term, summed=False, divisor=divisor)
    return replace(term, averaged=term.averaged or divisor) if is_one_of_several else term


def _stacks_scalars(mean: Any) -> bool:
    return len(mean._saved_self_sym_sizes) == 1 and type(mean.next_functions[0][0]).__name__ == "StackBackward0"


def _precision_of(count: Tensor) -> float:
    return max(torch.finfo(count.dtype).eps if count.is_floating_point() else 0, Reduction.precision)


def _reduces_a_scalar(node: Any) -> bool:
    return type(node).__name__ in ("MeanBackward0", "SumBackward0") and not node._saved_self_sym_sizes


def _term(node: Any) -> Reduction:
    name, reduction = type(node).__name__, getattr(node, "_saved_reduction", None)
    if name in _CROSS_ENTROPY:
        return _cross_entropy(node)
    if name == "MeanBackward0":
        return _mean_over(node._saved_self_sym_sizes)
    if name in _ELEMENTWISE_LOSSES and reduction == _MEAN:
        return _mean_over(node._saved_self.shape)
    if name == "SumBackward0":
        shape, is_divided = node._saved_self_sym_sizes, type(node.next_functions[0][0]).__name__.startswith("Div")
        return Reduction(summed=max(shape) > 1 and not is_divided, width=_width_of(shape))
    return Reduction(summed=reduction == _SUM)


def _mean_over(shape: Sequence[int]) -> Reduction:
    return Reduction(divisor=float(math.prod(shape)), rows=shape[0] if len(shape) > 1 else None, width=_width_of(shape))


def _width_of(shape: Sequence[int]) -> int:
    return shape[-1] if len(shape) > 1 else 1


def _cross_entropy(node: Any) -> Reduction:
    labels, total_weight = node._saved_target, node._saved_total_weight
    counts_up = labels.ndim == 1 and bool((labels.diff() == 1).all())
    return Reduction(
        summed=node._saved_reduction == _SUM,
        divisor=float(total_weight) if node._saved_reduction == _MEAN else None,
        ignored=(node._saved_ignore_index + 2**63) % 2**64 - 2**63,  # it is given as an unsigned number
        class_weights=node._saved_weight,
        classes=node._saved_self.shape[-1] if counts_up else None,
        precision=_precision_of(total_weight),
    )
