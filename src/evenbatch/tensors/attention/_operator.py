"""Show the compiler a function of tensors as one operator, so that no graph depends on the samples' lengths."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from evenbatch._support.private_torch import autograd_inside_an_operator
from evenbatch.tensors.attention._spans import AttentionSpec

# From the query, key, value and perhaps sinks, the row's bounds, and the spec, to (1, tokens, heads, width).
Attend = Callable[[list[Tensor], list[Tensor], AttentionSpec], Tensor]


def as_operator(attend: Attend) -> Attend:
    """The backward pass runs `attend` again, with the same draws for dropout."""

    @torch.library.custom_op("evenbatch::attend", mutates_args=())
    def forward(inputs: list[Tensor], bounds: list[Tensor], seed: Tensor, spec: list[float]) -> Tensor:
        with _repeatable(seed, inputs[0].device):
            return attend(inputs, bounds, _spec_from(spec)).contiguous()

    @torch.library.custom_op("evenbatch::attend_backward", mutates_args=())
    def backward(
        grad_output: Tensor, inputs: list[Tensor], bounds: list[Tensor], seed: Tensor, spec: list[float]
    ) -> list[Tensor]:
        with autograd_inside_an_operator(), _repeatable(seed, grad_output.device):
            inputs = [tensor.detach().requires_grad_() for tensor in inputs]
            gradients = torch.autograd.grad(attend(inputs, bounds, _spec_from(spec)), inputs, grad_output)
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in gradients]

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.count, ctx.spec = len(inputs[0]), inputs[3]
        ctx.save_for_backward(*inputs[0], *inputs[1], inputs[2])

    def differentiate(ctx: Any, grad_output: Tensor) -> Any:
        *tensors, seed = ctx.saved_tensors
        inputs, bounds = tensors[: ctx.count], tensors[ctx.count :]
        return backward(grad_output, inputs, bounds, seed, ctx.spec), [None] * len(bounds), None, None

    forward.register_autograd(differentiate, setup_context=remember)
    forward.register_fake(
        lambda inputs, *_: inputs[2].new_empty(1, inputs[0].shape[2], inputs[0].shape[1], inputs[2].shape[3]),
    )
    backward.register_fake(lambda _grad_output, inputs, *_: [tensor.new_empty(tensor.shape) for tensor in inputs])

    def operator(inputs: list[Tensor], bounds: list[Tensor], spec: AttentionSpec) -> Tensor:
        seed = torch.randint(1 << 62, (1 if spec.dropout else 0,), device="cpu")
        return forward(inputs, bounds, seed, [float(value) for value in spec])

    return operator


def _spec_from(numbers: list[float]) -> AttentionSpec:
    causal, scale, dropout, window, chunk, softcap = numbers
    return AttentionSpec(bool(causal), scale, dropout, int(window), int(chunk), softcap)


@contextmanager
def _repeatable(seed: Tensor, device: torch.device) -> Iterator[None]:
    """The inputs have their types already, so autocast is off in both passes."""
    others = [] if device.type == "cpu" else [device]
    forked = torch.random.fork_rng(others, enabled=bool(len(seed)), device_type=device.type)
    with forked, torch.autocast(device.type, enabled=False):
        if len(seed) and others:
            torch.get_device_module(device).manual_seed(int(seed))
        elif len(seed):
            torch.default_generator.manual_seed(int(seed))
        yield
