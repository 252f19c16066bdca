"""Get a model that can be tried out here and now, in seconds: the model itself, or else a narrow copy of it."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from evenbatch._support.modes import evaluating, without_gradients
from evenbatch._support.private_torch import children_by_name, is_flattened_by_fsdp
from evenbatch._support.private_transformers import set_attention, without_zero3
from evenbatch.tensors.models._find import on_flash

_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "hidden_dim", "_lora_rank")
# The most weights that a CPU tries in a few seconds. Most CPUs have no fast product of 16-bit matrices.
_MOST_IN_FLOAT32, _MOST_IN_16_BITS = 200_000_000, 4_000_000


@contextmanager
def on_trial(model: Any) -> Iterator[Any]:
    """Yield the model or its miniature, in evaluation mode."""
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        tried = _stand_in(model)
        with evaluating(tried):
            yield tried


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
    absent = any(
        weight.is_meta or isinstance(weight, DTensor) or hasattr(weight, "ds_id") for weight in model.parameters()
    )
    return not (sharded or absent or is_flattened_by_fsdp(model) or on_flash(model))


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
            model(input_ids=torch.arange(3, device=model.device)[None], return_dict=True)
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
            return kind(config).float()
    except Exception as error:  # a config may tie its widths together in any way
        raise _untried(error) from error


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
    heads, width = getattr(config, "num_attention_heads", None), getattr(config, "hidden_size", None)
    if type(heads) is int and type(width) is int and heads > 2:
        if type(shared := getattr(config, "num_key_value_heads", None)) is int:
            config.num_key_value_heads = 2 if shared == heads else 1
        config.num_attention_heads = 2
        config.hidden_size = 2 * (width // heads if width % (4 * heads) == 0 else 64)
    return config
