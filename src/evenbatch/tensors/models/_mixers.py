"""Keep samples apart in the layers that mix tokens outside our attention: convolutions, delta nets, Mamba.

Where a layer's kernels take the samples' boundaries, and prove it, the layer runs once. Otherwise it runs once for
each group of like-sized samples, and the rest of the model stays on the flat row. A shared prefix is computed again
for each of its samples, in these layers only.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from evenbatch._support.modes import evaluating
from evenbatch._support.private_transformers import CHECKPOINT, is_sharded_by_zero3
from evenbatch.tensors._row import ROW_KEYWORDS, FlatRow, in_progress, in_row
from evenbatch.tensors.attention._internal import MaskPattern
from evenbatch.tensors.models._capabilities import Preparation
from evenbatch.tensors.models._groups import Grouping, boundaries_for_kernels, grouping_of
from evenbatch.tensors.models._quirks import compression_mask

_Forward = Callable[..., Any]
_TRIED_LENGTHS = [70, 3, 130]  # the kernels work in chunks of 64
_takes_boundaries: dict[tuple[type, torch.device, torch.dtype], bool] = {}


def install_mixers(language_model: nn.Module, preparation: Preparation, undo: ExitStack) -> None:
    """Wrap each layer that holds a mixer. Checkpointing runs a layer again, outside the call that knew the row."""
    for layer in _layers_of(language_model):
        mixers = [part for part in layer.modules() if isinstance(part, preparation.capabilities.mixers)]
        if mixers and layer not in preparation.mixers_by_layer:
            undo.callback(preparation.mixers_by_layer.pop, layer)
            preparation.mixers_by_layer[layer] = mixers
            for mixer in mixers:
                wrap_forward(mixer, partial(_run_mixer, mixer, preparation), undo)
            wrap_forward(layer, _run_layer, undo)


def keep_mixers_wrapped(preparation: Preparation) -> None:
    """Before each call, since checkpointing may have been switched on, or a kernel may have replaced a `forward`."""
    for layer, mixers in preparation.mixers_by_layer.items():
        checkpoint = getattr(layer, CHECKPOINT, None)
        if checkpoint is not None and getattr(checkpoint, "func", None) is not _checkpoint_in_row:
            setattr(layer, CHECKPOINT, partial(_checkpoint_in_row, checkpoint))
        for mixer in mixers:
            if getattr(mixer.forward, "func", None) not in (_run_mixer, _run_layer):
                wrap_forward(mixer, partial(_run_mixer, mixer, preparation), ExitStack())


def _checkpoint_in_row(checkpoint: _Forward, function: _Forward, /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(in_row(in_progress.row)(function), *args, **kwargs)


def wrap_forward(module: nn.Module, wrapper: _Forward, undo: ExitStack) -> None:
    """`wrapper` takes the module's `forward`, and then the call's arguments."""
    patched = vars(module).get("forward")
    undo.callback(*(delattr, module, "forward") if patched is None else (setattr, module, "forward", patched))
    module.forward = update_wrapper(partial(wrapper, module.forward), module.forward, updated=())


def _layers_of(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _layers_of(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


def _row_among(kwargs: dict[str, Any]) -> FlatRow | None:
    """Mamba's layers get no keyword but the mask, so the row rides on that too."""
    return kwargs.get("flat_row") or getattr(kwargs.get("attention_mask"), "flat_row", None)


def _run_layer(forward: _Forward, /, *args: Any, **kwargs: Any) -> Any:
    row = _row_among(kwargs)
    if row is None and in_progress.row is not None:
        raise ValueError("the samples' boundaries do not reach its layers")
    with in_row(row):
        return forward(*args, **kwargs)


def _run_mixer(mixer: nn.Module, preparation: Preparation, forward: _Forward, /, *args: Any, **kwargs: Any) -> Any:
    row = _row_among(kwargs) or in_progress.row
    if row is None:
        return forward(*args, **kwargs)
    return run_apart(mixer, forward, row, preparation.capabilities.attends_causally, args, kwargs)


def hidden_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_apart(
    mixer: nn.Module, forward: _Forward, row: FlatRow, is_causal: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The mixer's output on the row, with each sample's part as it would be alone."""
    hidden = hidden_among(args, kwargs)
    if hidden is None or hidden.shape[:2] != (1, row.tokens) or row.attend_across_ranks is not None:
        raise ValueError("it mixes tokens outside attention, in a layer that cannot take the samples one by one")
    masks = {name: value for name, value in kwargs.items() if "mask" in name and _is_more_than_padding(value, hidden)}
    kwargs = {name: None if "mask" in name else value for name, value in kwargs.items() if name not in ROW_KEYWORDS}
    if masks and row.gather_keys is not None:
        raise ValueError("its attention is not plainly causal, so samples cannot share a prefix")

    with in_row(None):
        grouping = grouping_of(row, _rule_for(mixer, forward, is_causal, bool(masks), args, kwargs), hidden.device)
        calls = _split((args, kwargs), grouping)
        outputs = []
        for group, (group_args, group_kwargs) in zip(grouping.groups, calls, strict=True):
            for name, mask in masks.items():
                group_kwargs[name] = _mask_alone(mixer, mask, group.start, hidden_among(group_args, group_kwargs))
            outputs.append(forward(*group_args, **group_kwargs, **grouping.keywords))
    if isinstance(outputs[0], Tensor):
        return grouping.join(outputs)
    return tuple(None if parts[0] is None else grouping.join(parts) for parts in zip(*outputs, strict=True))


def _rule_for(
    mixer: nn.Module, forward: _Forward, is_causal: bool, has_mask: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> str:
    """How to group the samples. Padding on the right changes nothing in a causal model."""
    if _gathers_weights_in_each_call(mixer):
        if has_mask or not is_causal:
            raise ValueError(
                f"The weights inside a {type(mixer).__name__} are sharded one by one, so it cannot run once for each "
                "sample. Shard whole layers, as FSDP2 does, or use the padded layout."
            )
        return "all"
    if has_mask:
        return "alone"
    if _boundaries_work(mixer, forward, args, kwargs):
        return "flat"
    return "alike" if is_causal else "equal"


def _gathers_weights_in_each_call(mixer: nn.Module) -> bool:
    """Then all ranks must call it equally often."""
    inner = [type(part).__name__ for part in mixer.modules() if part is not mixer]
    return any("FSDP" in name or "FullySharded" in name for name in inner) or is_sharded_by_zero3(mixer)


def _is_more_than_padding(mask: Any, hidden: Tensor) -> bool:
    return mask is not None and not (isinstance(mask, Tensor) and mask.shape == hidden.shape[:2])


def _mask_alone(mixer: nn.Module, mask: Any, start: int, hidden: Any) -> Tensor:
    if isinstance(mask, MaskPattern):
        return mask.of_span(start, hidden.shape[1])
    return compression_mask(mixer, mask, hidden)


def _split(value: Any, grouping: Grouping) -> list[Any]:
    """The value for each group. What has no entry for each token is the same for all."""
    if isinstance(value, Tensor) and value.shape[:2] == (1, grouping.tokens):
        return grouping.split(value)
    if type(value) in (tuple, list) and value:
        return [type(value)(parts) for parts in zip(*(_split(part, grouping) for part in value), strict=True)]
    if type(value) is dict:
        parts = {name: _split(part, grouping) for name, part in value.items()}
        return [{name: parts[name][number] for name in value} for number in range(len(grouping.groups))]
    return [value] * len(grouping.groups)


def _boundaries_work(mixer: nn.Module, forward: _Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Tried once for each kind of layer. A new thread is outside the caller's `no_grad` and checkpointing."""
    hidden, *others = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor | tuple)]
    if any(not isinstance(value, Tensor) or value.ndim > 2 for value in others):  # such as rotary positions
        return False
    device = hidden.device  # type: ignore[union-attr]
    autocast_dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    kind = (type(mixer), device, autocast_dtype or hidden.dtype)  # type: ignore[union-attr]
    if kind not in _takes_boundaries:
        with ThreadPoolExecutor(1) as pool, evaluating(mixer):
            _takes_boundaries[kind] = pool.submit(_keeps_samples_apart, forward, hidden, autocast_dtype).result()
    return _takes_boundaries[kind]


def _keeps_samples_apart(forward: _Forward, like: Any, autocast_dtype: torch.dtype | None) -> bool:
    """Whether, given the boundaries, each sample gets its own output and gradient, and nothing from the others."""
    values = torch.randn(1, sum(_TRIED_LENGTHS), *like.shape[2:], generator=torch.Generator().manual_seed(0))
    hidden = values.to(like.device, like.dtype).requires_grad_()
    last = slice(-_TRIED_LENGTHS[-1], None)
    try:
        with ExitStack() as modes:
            modes.enter_context(torch.autocast(like.device.type, autocast_dtype, autocast_dtype is not None, False))
            modes.enter_context(torch.autograd.set_multithreading_enabled(False))
            if like.is_cuda:
                modes.enter_context(torch.cuda.device(like.device))
            flat = _first(forward(hidden, **boundaries_for_kernels(_TRIED_LENGTHS, like.device)))[:, last]
            (gradient,) = torch.autograd.grad(flat, hidden, flat.detach())
            if gradient[:, : last.start].any():
                return False
            alone = _first(forward(hidden[:, last]))
            (expected,) = torch.autograd.grad(alone, hidden, flat.detach())
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the fallbacks in plain PyTorch raise when they are given boundaries
        return False
    pairs = (flat.detach(), alone.detach()), (gradient, expected)
    return all((result - reference).float().norm() <= 3e-2 * reference.float().norm() for result, reference in pairs)


def _first(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
