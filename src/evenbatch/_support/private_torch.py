"""PyTorch's private names that evenbatch uses. tests/test_private_names.py fails when one of them goes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

AnyDropout = nn.modules.dropout._DropoutNd
AnyBatchNorm = nn.modules.batchnorm._BatchNorm
REPLICATE = "_replicate_for_data_parallel"  # the method with which `DataParallel` copies a module
# What a wrapper must share with a module to have its parameters under the same names.
MODULE_STATE = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")


def children_by_name(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's own dict, which follows later changes."""
    return module._modules


def forward_hooks(module: nn.Module) -> Iterable[Callable[..., Any]]:
    return module._forward_hooks.values()


def saved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """The module's own buffers that a checkpoint holds."""
    buffers = module.named_buffers(recurse=False)
    return {name: buffer for name, buffer in buffers if name not in module._non_persistent_buffers_set}


def multiply_all(tensors: list[Tensor], factor: float) -> None:
    """In place, with one kernel for many tensors."""
    torch._foreach_mul_(tensors, factor)


def flash_attention(*arguments: Any, **options: Any) -> Tensor:
    return torch.ops.aten._flash_attention_forward(*arguments, **options)[0]


def efficient_attention(*arguments: Any, **options: Any) -> Tensor:
    return torch.ops.aten._efficient_attention_forward(*arguments, **options)[0]


@contextmanager
def autograd_inside_an_operator() -> Iterator[None]:
    """A custom operator runs with autograd switched off, in a way that `enable_grad` alone does not undo."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        yield


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() >= 0


def saved_tensors_are_hooked() -> bool:
    """As they are inside `checkpoint`, which drops them."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def compiler_settings(**settings: bool) -> Any:
    """A context in which the compiler has these settings."""
    return torch._dynamo.config.patch(settings)


def reducing_ddp() -> Any:
    """The `DistributedDataParallel` whose forward pass this is, if it will reduce this pass's gradients. Else None."""
    ddp = nn.parallel.DistributedDataParallel._active_ddp_module
    return ddp if ddp is not None and ddp.require_backward_grad_sync and torch.is_grad_enabled() else None


def has_sorted_its_buckets(ddp: Any) -> bool:
    return bool(ddp._has_rebuilt_buckets)


def parameters_of_first_bucket(ddp: Any) -> list[Tensor]:
    return list(ddp.reducer._get_zeros_like_grad_buckets()[0].parameters())


def is_flattened_by_fsdp(module: nn.Module) -> bool:
    """The first FSDP leaves a module's weights in one flat shard."""
    return hasattr(module, "_flat_param")


def give_unused_weights_zero_gradients(fsdp_module: Any) -> None:
    """For releases that lack `set_reduce_scatter_unused_params`."""
    if group := fsdp_module._get_fsdp_state()._fsdp_param_group:
        vars(group)["post_backward"] = partial(_post_backward_with_zeros, group)


def _post_backward_with_zeros(group: Any, *arguments: Any) -> None:
    for sharded in group.fsdp_params:
        weight = getattr(sharded, "_unsharded_param", None)
        if weight is not None and weight.requires_grad and weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    type(group).post_backward(group, *arguments)
