"""Get a model that can be tried out here and now, in seconds: the model itself, or else a narrow copy of it."""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from evenbatch._support.modes import evaluating, without_gradients
from evenbatch._support.private_torch import children_by_name, is_flattened_by_fsdp
from evenbatch._support.private_transformers import (
    has_autocast_inside,
    is_sharded_by_zero3,
    set_attention,
    without_zero3,
)
from evenbatch.tensors.models._find import on_flash

_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "hidden_dim", "_lora_rank")
_OF_MIXERS = {  # the most that each setting of a recurrent layer keeps
    re.compile(r"^linear_num_\w*heads$|^indexer_n_heads$|^(mamba_)?n_groups$"): 2,
    re.compile(r"^mamba_(n|num)_heads$"): 4,
    re.compile(r"^linear_\w*head_dim$|state_size$|^mamba_d_state$|^(mamba_)?chunk_size$"): 16,
}
# The most weights that a CPU tries in a few seconds. Most CPUs have no fast product of 16-bit matrices.
_MOST_IN_FLOAT32, _MOST_IN_16_BITS = 200_000_000, 4_000_000


@contextmanager
def on_trial(model: Any) -> Iterator[Any]:
    """Yield the model or its miniature, in evaluation mode."""
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        tried = _stand_in(model)
        with evaluating(tried):
            yield tried


def token_outputs(output: Any) -> Tensor:
    """The first output that is not a loss."""
    return next(value for value in output[:] if isinstance(value, Tensor) and value.ndim)


def relative_error(result: Tensor, expected: Tensor) -> float:
    return float((result - expected).float().norm() / expected.float().norm().clamp(min=1e-30))


def rounding(model: Any) -> float:
    """The relative error that its precision may cause."""
    is_cast = torch.is_autocast_enabled(model.device.type) or has_autocast_inside(model)
    if is_cast or model.dtype not in (torch.float32, torch.float64):
        return 0.1
    return 2e-3 if model.device.type == "cpu" else 2e-2  # a GPU may multiply in TF32


def is_close(model: Any, result: Tensor, expected: Tensor) -> bool:
    return relative_error(result, expected) <= rounding(model)


def _stand_in(model: Any) -> Any:
    if not _runs_alone(model):
        return _runnable(_miniature(model))
    if model.device.type != "cpu":
        return model
    if not _is_slow_on_a_cpu(model) and _failure_of(model) is None:
        return model
    with suppress(ValueError):
        if _has_the_parts_of(small := _miniature(model), model):
            return _runnable(small)
    return model


def _runs_alone(model: Any) -> bool:
    """It does not if it has no weights yet, needs the other ranks, or has an attention that a trial cannot watch."""
    sharded = any("FSDP" in type(part).__name__ or "FullySharded" in type(part).__name__ for part in model.modules())
    absent = any(weight.is_meta or isinstance(weight, DTensor) for weight in model.parameters())
    return not (sharded or absent or is_sharded_by_zero3(model) or is_flattened_by_fsdp(model) or on_flash(model))


def _is_slow_on_a_cpu(model: Any) -> bool:
    in_16_bits = model.dtype.itemsize == 2 or torch.is_autocast_enabled("cpu")
    return model.num_parameters() > (_MOST_IN_16_BITS if in_16_bits else _MOST_IN_FLOAT32)


def _has_the_parts_of(small: Any, model: Any) -> bool:
    """A miniature is built from the config, so it lacks what was added since. A plain layer may have been adapted."""
    parts = dict(model.named_modules(remove_duplicate=False))
    return all(
        name in parts and children_by_name(parts[name]).keys() == children_by_name(part).keys()
        for name, part in small.named_modules()
        if children_by_name(part)
    )


def _failure_of(model: Any) -> Exception | None:
    """What a plain call raises, if anything."""
    try:
        with without_gradients(), evaluating(model):
            model(input_ids=torch.arange(3, device=model.device)[None], use_cache=False, return_dict=True)
    except Exception as error:  # a model may fail in any way
        return error
    return None


def _runnable(small: Any) -> Any:
    """Where the classes were patched with kernels that only a GPU runs, such as Liger's, it goes to this rank's GPU."""
    failure = _failure_of(small)
    if failure is not None and torch.cuda.is_available():
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % torch.cuda.device_count()
        failure = _failure_of(small.to(torch.device("cuda", index)))
    if failure is not None:
        raise _untried(failure) from failure
    return small


def _miniature(model: Any) -> Any:
    """A model of the same class and settings, with every layer but narrow, and with random weights on the CPU."""
    kind = next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch."))
    try:
        with torch.device("cpu"), without_zero3():
            torch.default_generator.manual_seed(0)
            config = _narrowed(model.config)
            set_attention(config, "eager", with_parts=True)
            return _with_no_zeros(kind(config).float())
    except Exception as error:  # a config may tie its widths together in any way
        raise _untried(error) from error


def _with_no_zeros(model: Any) -> Any:
    """A weight that starts at zero would hide what it does once it is trained."""
    for name, weight in model.named_parameters():
        if not name.endswith("bias") and weight.is_floating_point() and not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    return model


def _untried(error: Exception) -> ValueError:
    return ValueError(
        f"it cannot be tried as it is, and a narrow copy fails ({error}). To have it tried, call "
        "tensors.padding_free while its weights are whole and on their device, and on SDPA"
    )


def _narrowed(config: Any) -> Any:
    """A copy with two heads and a small vocabulary. A head keeps its width, which the rotary settings depend on."""
    config = copy.deepcopy(config)
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            setattr(config, name, _narrowed(part))
    for name, value in list(vars(config).items()):
        if type(value) is int and name.endswith(_WIDTHS):
            setattr(config, name, min(value, 32))
        elif type(value) is int and "vocab_size" in name:
            setattr(config, name, min(value, 256))
        elif type(value) is int and name in ("pad_token_id", "bos_token_id", "eos_token_id") and value >= 256:
            setattr(config, name, 0)
        elif type(value) is int:
            setattr(config, name, min([value, *(most for names, most in _OF_MIXERS.items() if names.search(name))]))
    heads, width = getattr(config, "num_attention_heads", None), getattr(config, "hidden_size", None)
    has_other_names = {"num_heads", "embed_dim"} <= vars(config).keys()
    if type(heads) is int and type(width) is int and heads > 2 and not has_other_names:
        if type(shared := getattr(config, "num_key_value_heads", None)) is int:
            config.num_key_value_heads = 2 if shared == heads else 1
        config.num_attention_heads = 2
        config.hidden_size = 2 * (width // heads if width % (4 * heads) == 0 else 64)
    elif not hasattr(config, "state_size"):
        _narrow_tower(config)
    _narrow_mamba(config)
    return config


def _narrow_tower(config: Any) -> None:
    """Some have other names for their heads and their width."""
    heads = next((name for name in ("num_heads", "encoder_attention_heads") if name in vars(config)), None)
    width = next((name for name in ("embed_dim", "d_model", "hidden_size") if name in vars(config)), None)
    if heads and width and type(count := getattr(config, heads)) is int and count > 2:
        setattr(config, width, 2 * (getattr(config, width) // count))
        setattr(config, heads, 2)


def _narrow_mamba(config: Any) -> None:
    """Its heads must add up to its inner width."""
    if getattr(config, "mamba_d_ssm", None):
        config.mamba_d_ssm = config.mamba_n_heads * config.mamba_d_head
    elif hasattr(config, "mamba_n_heads"):
        config.mamba_d_head = config.mamba_expand * config.hidden_size // config.mamba_n_heads
    elif hasattr(config, "state_size") and hasattr(config, "expand"):  # it has no attention
        config.hidden_size = 64
        if hasattr(config, "num_heads"):
            config.num_heads, config.head_dim = 4, config.expand * 16
