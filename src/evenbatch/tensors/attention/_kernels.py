"""PyTorch's kernels that attend over all the spans of a flat row in one call, and what each needs."""

import inspect
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from evenbatch._support import private_torch
from evenbatch.tensors._transfers import to_device
from evenbatch.tensors.attention._spans import AttentionSpec, repeat_heads

# From the query, key and value as (1, heads, tokens, width), each span's counts of queries and of keys, and the spec.
Kernel = Callable[[Tensor, Tensor, Tensor, list[int], list[int], AttentionSpec], Tensor]


class AttentionKind(NamedTuple):
    """All that the choice of a kernel depends on. Whether gradients are wanted is no part of it, since a pass that is
    recomputed must draw its dropout with the kernel of the first.
    """

    device: torch.device
    dtype: torch.dtype
    width: int
    value_width: int
    grouped: bool = False
    causal: bool = True
    window: bool = False
    dropout: bool = False


def flash(
    query: Tensor, key: Tensor, value: Tensor, queries: list[int], keys: list[int], spec: AttentionSpec
) -> Tensor:
    """It aligns a causal mask and a window at the lower right, as a span with a prefix needs."""
    inputs = [states[0].transpose(0, 1).contiguous() for states in (query, key, value)]
    extents = _extents(queries, keys, query.device)
    left = spec.window - spec.causal if spec.window else -1
    right = 0 if spec.causal else spec.window or -1
    options = {"scale": spec.scale, "window_size": (left, right)}
    if query.shape[1] != key.shape[1]:
        options["enable_gqa"] = True
    if not spec.dropout and options.keys() <= _options_of_varlen_attn():
        from torch.nn.attention.varlen import varlen_attn

        return varlen_attn(*inputs, *extents, **options)[None]  # type: ignore[arg-type, call-arg, call-overload]
    sides = {"window_size_left": left, "window_size_right": right} if spec.window else {}
    output = private_torch.flash_attention(
        *inputs, *extents, spec.dropout, spec.causal, False, scale=spec.scale, **sides
    )
    return output[None]


def flash_obstacle(kind: AttentionKind) -> str | None:
    if kind.width % 8:
        return "a head's width is not a multiple of 8"
    return _pytorchs_objection(torch.backends.cuda.can_use_flash_attention, kind)


def efficient(
    query: Tensor, key: Tensor, value: Tensor, queries: list[int], keys: list[int], spec: AttentionSpec
) -> Tensor:
    inputs = [states.transpose(1, 2).contiguous() for states in (query, *repeat_heads(query, key, value))]
    mask = 2 if spec.causal else 0  # 2 is causal from the lower right
    for_backward = any(states.requires_grad for states in inputs)
    extents = _extents(queries, keys, query.device)
    return private_torch.efficient_attention(*inputs, None, *extents, 0.0, mask, for_backward, scale=spec.scale)


def efficient_obstacle(kind: AttentionKind) -> str | None:
    if kind.window or kind.dropout:
        # Autograd does not hand its backward pass the window, and in a flat row all heads would share dropout's draws.
        return "it has no windows or dropout for flat rows"
    return _pytorchs_objection(torch.backends.cuda.can_use_efficient_attention, kind)


def _extents(queries: list[int], keys: list[int], device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    bounds = to_device(torch.tensor([[0, *queries], [0, *keys]], device="cpu").cumsum(1, dtype=torch.int32), device)
    return bounds[0], bounds[1], max(queries), max(keys)


@cache
def _options_of_varlen_attn() -> set[str]:
    """PyTorch's public function has no dropout, and older releases lack it or some of its options."""
    if find_spec("torch.nn.attention.varlen") is None:
        return set()
    from torch.nn.attention.varlen import varlen_attn

    return set(inspect.signature(varlen_attn).parameters)


def _pytorchs_objection(can_use: Callable[..., bool], kind: AttentionKind) -> str | None:
    query, value = (
        torch.zeros(1, 2, 8, width, dtype=kind.dtype, device=kind.device, requires_grad=True)
        for width in (kind.width, kind.value_width)
    )
    call = torch.backends.cuda.SDPAParams(query, query, value, None, 0.1 * kind.dropout, kind.causal, False)
    with warnings.catch_warnings(record=True, action="always") as warned:
        if can_use(call, True):
            return None
    reasons = [str(warning.message).partition(" (Triggered internally")[0].rstrip(". ") for warning in warned or ()]
    return "; ".join(reasons) or "PyTorch does not offer it here"
