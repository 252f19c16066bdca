"""Show the compiler a function of tensors as one operator, so that no graph depends on the samples' lengths."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from evenbatch.tensors._spans import Rule

# From the query, key, value and perhaps sinks, the row's bounds, and the rule, to (1, tokens, heads, width).
Attend = Callable[[list[Tensor], list[Tensor], Rule], Tensor]


def as_operator(attend: Attend) -> Attend:
    """The backward pass runs `attend` again, with the same draws for dropout."""

    @torch.library.custom_op("evenbatch::attend", mutates_args=())
    def forward(inputs: list[Tensor], bounds: list[Tensor], seed: Tensor, rule: list[float]) -> Tensor:
        with _repeatable(seed, inputs[0].device):
            return attend(inputs, bounds, _rule(rule)).contiguous()

    @torch.library.custom_op("evenbatch::attend_backward", mutates_args=())
    def backward(
        upstream: Tensor, inputs: list[Tensor], bounds: list[Tensor], seed: Tensor, rule: list[float]
    ) -> list[Tensor]:
        autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
        with autograd, torch.enable_grad(), _repeatable(seed, upstream.device):  # operators run with autograd off
            inputs = [held.detach().requires_grad_() for held in inputs]
            gradients = torch.autograd.grad(attend(inputs, bounds, _rule(rule)), inputs, upstream)
        return [held.clone(memory_format=torch.contiguous_format) for held in gradients]

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.count, ctx.rule = len(inputs[0]), inputs[3]
        ctx.save_for_backward(*inputs[0], *inputs[1], inputs[2])

    def differentiate(ctx: Any, upstream: Tensor) -> Any:
        *tensors, seed = ctx.saved_tensors
        inputs, bounds = tensors[: ctx.count], tensors[ctx.count :]
        return backward(upstream, inputs, bounds, seed, ctx.rule), [None] * len(bounds), None, None

    forward.register_autograd(differentiate, setup_context=remember)
    forward.register_fake(
        lambda held, *_: held[2].new_empty(1, held[0].shape[2], held[0].shape[1], held[2].shape[3]),
    )
    backward.register_fake(lambda _upstream, inputs, *_: [held.new_empty(held.shape) for held in inputs])

    def operator(inputs: list[Tensor], bounds: list[Tensor], rule: Rule) -> Tensor:
        seed = torch.randint(1 << 62, (1 if rule.dropout else 0,), device="cpu")
        return forward(inputs, bounds, seed, [float(value) for value in rule])

    return operator


def _rule(numbers: list[float]) -> Rule:
    causal, scale, dropout, window, chunk, softcap = numbers
    return Rule(bool(causal), scale, dropout, int(window), int(chunk), softcap)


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
