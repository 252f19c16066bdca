"""PyTorch's kernels that attend over all the spans of a flat row in one call, and which of them to trust.

They are called as PyTorch's own jagged tensors call them. `torch.nn.attention.varlen` wraps the first, but has no
dropout, and older releases lack it.
"""

import logging
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from evenbatch.tensors._spans import Rule, attend_span, repeated
from evenbatch.tensors._transfers import sent

_log = logging.getLogger("evenbatch")
# From the query, key and value as (1, heads, tokens, width), each span's counts, and the rule.
Kernel = Callable[[Tensor, Tensor, Tensor, list[int], list[int], Rule], Tensor]
FLASH, EFFICIENT, EACH = "FlashAttention", "memory-efficient attention", "one call for each sample"


class Case(NamedTuple):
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


class Choice(NamedTuple):
    name: str
    kernel: Kernel | None
    reasons: tuple[str, ...]  # why it is not a faster one
    faults: tuple[str, ...] = ()  # those of the reasons that are a kernel's failure


def choice_for(case: Case) -> Choice:
    if case.device.type == "cpu":
        return Choice(EACH, None, ("PyTorch has no kernel for a flat row on a CPU",))
    return _chosen(case, torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled())


def _flash(query: Tensor, key: Tensor, value: Tensor, queries: list[int], keys: list[int], rule: Rule) -> Tensor:
    """It aligns a causal mask and a window at the lower right, as a span with a prefix needs."""
    sides = {"window_size_left": rule.window - rule.causal, "window_size_right": 0 if rule.causal else rule.window}
    mixed: Tensor = torch.ops.aten._flash_attention_forward(
        *(held[0].transpose(0, 1).contiguous() for held in (query, key, value)),
        *_extents(queries, keys, query.device),
        rule.dropout,
        rule.causal,
        False,
        scale=rule.scale,
        **(sides if rule.window else {}),
    )[0]
    return mixed[None]


def _efficient(query: Tensor, key: Tensor, value: Tensor, queries: list[int], keys: list[int], rule: Rule) -> Tensor:
    inputs = [held.transpose(1, 2).contiguous() for held in (query, *repeated(query, key, value))]
    mixed: Tensor = torch.ops.aten._efficient_attention_forward(
        *inputs,
        None,
        *_extents(queries, keys, query.device),
        0.0,
        2 if rule.causal else 0,  # 2 is causal from the lower right
        any(held.requires_grad for held in inputs),
        scale=rule.scale,
    )[0]
    return mixed


def _extents(queries: list[int], keys: list[int], device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    bounds = sent(torch.tensor([[0, *queries], [0, *keys]], device="cpu").cumsum(1, dtype=torch.int32), device)
    return bounds[0], bounds[1], max(queries), max(keys)


@cache
def _chosen(case: Case, *_switches: bool) -> Choice:
    """A new thread is outside the caller's autocast, `no_grad`, checkpointing and dispatch modes."""

    def choose() -> Choice:
        with torch.get_device_module(case.device).device(case.device):  # PyTorch answers for the current device
            return _first_that_works(case)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(choose).result()


def _first_that_works(case: Case) -> Choice:
    reasons, faults = [], []
    for name, kernel in ((FLASH, _flash), (EFFICIENT, _efficient)):
        if obstacle := _obstacle(name, case):
            reasons.append(f"{name}: {obstacle}")
        elif fault := _fault(kernel, case):
            _log.warning("%s is not used on %s, because %s. Attention will be slower.", name, case.device, fault)
            reasons.append(f"{name}: {fault}")
            faults.append(reasons[-1])
        else:
            return Choice(name, kernel, tuple(reasons), tuple(faults))
    return Choice(EACH, None, tuple(reasons), tuple(faults))


def _obstacle(name: str, case: Case) -> str | None:
    if name == FLASH and case.width % 8:
        return "a head's width is not a multiple of 8"
    if name == EFFICIENT and (case.window or case.dropout):
        # Autograd does not hand its backward pass the window, and in a flat row all heads would share dropout's draws.
        return "it has no windows or dropout for flat rows"
    backends, like = torch.backends.cuda, torch.empty(0, dtype=case.dtype, device=case.device)
    query, value = (like.new_zeros(1, 2, 8, width, requires_grad=True) for width in (case.width, case.value_width))
    call = backends.SDPAParams(query, query, value, None, 0.1 * case.dropout, case.causal, False)
    with warnings.catch_warnings(record=True, action="always") as said:
        if (backends.can_use_flash_attention if name == FLASH else backends.can_use_efficient_attention)(call, True):
            return None
    reasons = [str(one.message).partition(" (Triggered internally")[0].rstrip(". ") for one in said or ()]
    return "; ".join(reasons) or "PyTorch does not offer it here"


def _fault(kernel: Kernel, case: Case) -> str | None:
    """Run it on a few spans, and leave the random generators as they were."""
    forked = torch.random.fork_rng([case.device.index or 0], device_type=case.device.type)
    try:
        with forked, torch.autograd.set_multithreading_enabled(False):  # the caller may be autograd's own thread
            return _difference(kernel, case)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a kernel may fail in any way
        return f"it raised {type(error).__name__} ({str(error).partition(chr(10))[0]})"


def _difference(kernel: Kernel, case: Case) -> str | None:
    """How its outputs or gradients differ from those of the plain path, in float32 on the CPU."""
    queries, keys = [1, 70, 133, 40], [1, 70, 200, 150] if case.causal else [1, 70, 133, 40]
    rule, draws = Rule(case.causal, 0.8 * case.width**-0.5, window=7 * case.window), torch.Generator().manual_seed(0)
    heads = 2 if case.grouped else 4
    shapes = [(4, sum(queries), case.width), (heads, sum(keys), case.width), (heads, sum(keys), case.value_width)]
    plain = [torch.randn(1, *shape, generator=draws).to(case.dtype).float().requires_grad_() for shape in shapes]
    fast = [held.detach().to(case.device, case.dtype).requires_grad_() for held in plain]
    spans = zip(plain[0].split(queries, 2), plain[1].split(keys, 2), plain[2].split(keys, 2), strict=True)
    expected = torch.cat([attend_span(*span, rule, None) for span in spans], dim=2).transpose(1, 2)
    found = kernel(*fast, queries, keys, rule)  # type: ignore[call-arg, arg-type]
    upstream = torch.randn(expected.shape, generator=draws).to(case.dtype)
    results = (
        [mixed, *torch.autograd.grad(mixed, inputs, upstream.to(mixed))]
        for mixed, inputs in ((found, fast), (expected, plain))
    )
    for name, got, wanted in zip(("output", *["gradient"] * 3), *results, strict=True):
        error = float((got.detach().float().cpu() - wanted.detach()).abs().max() / wanted.detach().abs().max())
        if not error <= (3e-3 if case.dtype == torch.float32 else 3e-2):
            return f"its {name} is {error:.1%} off the plain path's"
    if not case.dropout:
        return None
    # The output is linear in the values, so these two are equal if the backward pass drops what the forward pass did.
    dropped = kernel(*fast, queries, keys, rule._replace(dropout=0.5))  # type: ignore[call-arg, arg-type]
    (of_value,) = torch.autograd.grad(dropped, fast[2], dropped.detach())
    square, through_value, with_plain, plain_square = (
        float((one.detach().float() * other.detach().float()).sum())
        for one, other in ((dropped, dropped), (of_value, fast[2]), (dropped, found), (found, found))
    )
    sound = abs(through_value / square - 1) < 0.03 and abs(with_plain / plain_square - 1) < 0.2
    return None if sound and square > 1.2 * plain_square else "its dropout is biased, or differs in the backward pass"
