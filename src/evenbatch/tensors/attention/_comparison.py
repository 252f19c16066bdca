"""Compare a kernel, on a few random spans, with the plain path in float32 on the CPU."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from evenbatch.tensors.attention._kernels import AttentionKind, Kernel
from evenbatch.tensors.attention._spans import AttentionSpec, attend_span

_QUERIES = [1, 70, 133, 40]
_KEYS_WITH_PREFIXES = [1, 70, 200, 150]


def fault_of(kernel: Kernel, kind: AttentionKind) -> str | None:
    """How it fails or differs, if it does. The random generators are left as they were."""
    forked = torch.random.fork_rng([kind.device.index or 0], device_type=kind.device.type)
    try:
        with forked, torch.autograd.set_multithreading_enabled(False):  # the caller may be autograd's own thread
            return _difference(kernel, kind)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a kernel may fail in any way
        first_line = str(error).partition("\n")[0]
        return f"it raised {type(error).__name__} ({first_line})"


def _difference(kernel: Kernel, kind: AttentionKind) -> str | None:
    keys = _KEYS_WITH_PREFIXES if kind.causal else _QUERIES
    spec = AttentionSpec(kind.causal, 0.8 * kind.width**-0.5, window=7 * kind.window)
    generator, key_heads = torch.Generator().manual_seed(0), 2 if kind.grouped else 4
    shapes = [
        (4, sum(_QUERIES), kind.width),
        *((key_heads, sum(keys), width) for width in (kind.width, kind.value_width)),
    ]
    on_cpu = [torch.randn(1, *shape, generator=generator).to(kind.dtype).float().requires_grad_() for shape in shapes]
    query, key, value = (states.detach().to(kind.device, kind.dtype).requires_grad_() for states in on_cpu)
    attend = partial(kernel, query, key, value, _QUERIES, keys)

    spans = zip(on_cpu[0].split(_QUERIES, 2), on_cpu[1].split(keys, 2), on_cpu[2].split(keys, 2), strict=True)
    expected = torch.cat([attend_span(*span, spec, None) for span in spans], dim=2).transpose(1, 2)
    output = attend(spec)
    grad_output = torch.randn(expected.shape, generator=generator).to(kind.dtype)
    results = [output, *torch.autograd.grad(output, (query, key, value), grad_output.to(output))]
    references = [expected, *torch.autograd.grad(expected, on_cpu, grad_output.to(expected))]
    for name, result, reference in zip(("output", *["gradient"] * 3), results, references, strict=True):
        error = float((result.detach().float().cpu() - reference.detach()).abs().max() / reference.detach().abs().max())
        if not error <= (3e-3 if kind.dtype == torch.float32 else 3e-2):
            return f"its {name} is {error:.1%} off the plain path's"
    if kind.dropout and not _drops_soundly(attend, spec, value, output):
        return "its dropout is biased, or differs in the backward pass"
    return None


def _drops_soundly(
    attend: Callable[[AttentionSpec], Tensor], spec: AttentionSpec, value: Tensor, whole: Tensor
) -> bool:
    """`whole` is the output with no dropout."""
    dropped = attend(spec._replace(dropout=0.5))
    (grad_value,) = torch.autograd.grad(dropped, value, dropped.detach())
    # The output is linear in the values, so these two are equal if the backward pass drops what the forward pass did.
    repeats_its_draws = abs(_dot(grad_value, value) / _dot(dropped, dropped) - 1) < 0.03
    is_unbiased = abs(_dot(dropped, whole) / _dot(whole, whole) - 1) < 0.2
    adds_noise = _dot(dropped, dropped) > 1.2 * _dot(whole, whole)
    return repeats_its_draws and is_unbiased and adds_noise


def _dot(first: Tensor, second: Tensor) -> float:
    return float((first.detach().float() * second.detach().float()).sum())
