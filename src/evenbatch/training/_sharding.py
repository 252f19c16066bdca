"""A part of the model on each rank, under PyTorch's FSDP2."""

import mmap
import operator
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from evenbatch._support.files import unwritable
from evenbatch._support.private_torch import give_unused_weights_zero_gradients
from evenbatch.distributed._internal import raise_on_all_ranks, rank_and_ranks

_ENTRY = "evenbatch_call"
_blocks: WeakKeyDictionary[nn.Module, list[nn.Module]] = WeakKeyDictionary()  # of the models that were sharded here


def shard(model: nn.Module, blocks: list[nn.Module], device: torch.device, bf16: bool) -> None:
    """One block at a time is widened to float32, goes to the device, and is cut up. One process keeps it all.

    With `bf16`, weights are gathered in that type, and frozen ones may stay in it.
    """
    ranks, all_uses = rank_and_ranks()[1], _uses(model)
    mesh = init_device_mesh(device.type, (ranks,)) if ranks > 1 else None
    untied_blocks = [block for block in blocks if block is not model and _uses(block).items() <= all_uses.items()]
    del all_uses  # it would keep every whole weight alive
    for module in (*untied_blocks, model):
        for weight in module.parameters():
            widened = (torch.float16,) if bf16 and not weight.requires_grad else (torch.float16, torch.bfloat16)
            if not isinstance(weight, DTensor):
                weight.data = (weight.data.float() if weight.dtype in widened else weight.data).contiguous()
        if mesh is not None:
            fully_shard(module, mesh=mesh, mp_policy=_policy_for(module, bf16))
    _blocks[model] = untied_blocks


def _policy_for(module: nn.Module, bf16: bool) -> MixedPrecisionPolicy:
    """Left to cast the gathered weights, autocast would keep a whole copy of each until the backward pass.

    The shards and the sums of gradients stay in float32. Inputs keep their types, since they may be coordinates or
    times. Batch norm needs its weights in the type of its running statistics.
    """
    if not bf16 or any(hasattr(part, "running_mean") for part in module.modules()):
        return MixedPrecisionPolicy()
    return MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))


def is_sharded(model: nn.Module) -> bool:
    """It also refuses a model whose ranks do not all train on batches of their own."""
    reshard(model)
    sharded = [weight for weight in model.parameters() if isinstance(weight, DTensor)]
    if not (sharded or isinstance(model, FSDPModule)):
        return False
    if not isinstance(model, FSDPModule) or any(
        weight.requires_grad and not isinstance(weight, DTensor) for weight in model.parameters()
    ):
        raise ValueError("Only parts of the model are sharded. Call fully_shard on the whole model too, last of all.")
    for weight in sharded:
        *outer, inner = weight.placements
        if (
            weight.device_mesh.size() != rank_and_ranks()[1]
            or not all(placement.is_replicate() for placement in outer)
            or not inner.is_shard()
        ):
            raise ValueError("The model has tensor or pipeline parallelism. Use fully_shard alone, over all the ranks.")
    return True


def average_every_gradient(model: nn.Module, device: torch.device) -> None:
    """FSDP sends only the gradients that a rank has, so ranks that used different weights would add up unlike ones."""
    for module in (part for part in model.modules() if isinstance(part, FSDPModule)):
        if device.type == "cpu":  # asked for a mean, PyTorch 2.8's Gloo gives the sum
            module.set_force_sum_reduction_for_comms(True)
        if hasattr(module, "set_reduce_scatter_unused_params"):
            module.set_reduce_scatter_unused_params(True, recurse=False)
        else:
            give_unused_weights_zero_gradients(module)


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, FSDP leaves some weights whole."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def copies_of(tensor: Tensor) -> int:
    """How many ranks hold each of its values."""
    return rank_and_ranks()[1] // (tensor.device_mesh.shape[-1] if isinstance(tensor, DTensor) else 1)


def call_sharded(model: Any, function: Callable[[Any], Any], batch: Any) -> Any:
    """Call `function` as if it were the model's forward pass, so that a task may use any part of its model.

    The ranks meet at each block to gather its weights. One that took another path would be given another block's.
    """
    expected = iter(_blocks.get(model, ()))

    def check(block: nn.Module | None, _inputs: object = None) -> None:
        if next(expected, None) is not block:
            raise ValueError(
                "Under shard, each batch must run each of the task's blocks once, in order. Give the task a blocks() "
                "that returns only such modules, or none."
            )

    with ExitStack() as stack:
        for block in _blocks.get(model, ()):
            stack.enter_context(block.register_forward_pre_hook(check, prepend=True))
        setattr(model, _ENTRY, operator.call)  # before PyTorch 2.13, FSDP on a GPU needs an argument
        stack.callback(delattr, model, _ENTRY)
        register_fsdp_forward_method(model, _ENTRY)
        result = getattr(model, _ENTRY)(partial(function, batch))
    check(None)
    return result


@contextmanager
def whole_on_first_rank(model: nn.Module, weights: list[nn.Parameter], folder: Path) -> Iterator[None]:
    """Inside the block, the first rank's model has `weights` whole, mapped from a file, so they need not fit memory."""
    sharded: list[Any] = [weight for weight in weights if isinstance(weight, DTensor)]
    offsets: dict[Tensor, int] = {}
    failures: list[ValueError] = []
    with ExitStack() as stack:
        writes = rank_and_ranks()[0] == 0 and sharded
        open_file = partial(tempfile.TemporaryFile, dir=folder, buffering=0)
        file = raise_on_all_ranks(lambda: stack.enter_context(open_file()) if writes else None)
        end = 0
        for weight in sharded:
            whole = weight.detach().full_tensor()
            offsets[weight], end = end, end + -(-whole.nbytes // 64) * 64
            if file and not failures:
                try:
                    with open(file.fileno(), "wb", closefd=False) as out:
                        out.seek(offsets[weight])
                        out.write(whole.cpu().flatten().view(torch.uint8).numpy().data)
                except OSError as error:  # the other ranks still need this one for the other weights
                    failures.append(unwritable(folder, error))
            del whole
        raise_on_all_ranks(lambda: _raise_first(failures))
        if file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            wholes = {weight: _mapped(mapped, offset, weight) for weight, offset in offsets.items()}
            for module in model.modules():
                for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                    if weight in wholes:
                        stack.callback(setattr, module, name, weight)
                        setattr(module, name, wholes[weight])
        yield


def _mapped(buffer: mmap.mmap, offset: int, like: Tensor) -> nn.Parameter:
    values = torch.frombuffer(buffer, dtype=like.dtype, count=like.numel(), offset=offset)
    return nn.Parameter(values.view(like.shape), like.requires_grad)


def _raise_first(failures: list[ValueError]) -> None:
    if failures:
        raise failures[0]
