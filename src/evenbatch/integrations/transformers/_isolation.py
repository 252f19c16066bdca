"""Try a trainer's collator or its loss, and leave no trace in the run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from evenbatch._support.modes import evaluating, without_gradients
from evenbatch.integrations._random_state import keeping_random_state

_DEPTH = 3  # of dicts, as in TRL's lists of metrics by mode and by name
_LARGEST_BUFFER = 1 << 20  # numbers. Larger ones are frozen weights, such as a quantised model's


@contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def trying_collator(trainer: Any) -> Iterator[None]:
    with keeping_random_state(trainer.args.device), ExitStack() as undo:
        _restore_later(getattr(trainer.data_collator, "__dict__", {}), undo)
        yield


@contextmanager
def trying_loss(trainer: Any, model: Any) -> Iterator[None]:
    """With no dropout, gradient, compilation or log. What the loss counts or stores on the trainer is undone."""
    with trying_collator(trainer), ExitStack() as undo:
        _restore_later(vars(trainer), undo)
        _restore_buffers_later(model, undo)
        trainer.log = lambda *_, **__: None
        with evaluating(model), without_gradients(), torch.compiler.set_stance("force_eager"):
            yield


def _restore_later(value: Any, undo: ExitStack, depth: int = _DEPTH) -> None:
    """In place, since others may refer to the same container."""
    if isinstance(value, torch.Generator):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, list):
        undo.callback(value.__setitem__, slice(None), value.copy())
    elif isinstance(value, dict) and depth:
        undo.callback(_refill, value, dict(value))
        for entry in value.values():
            _restore_later(entry, undo, depth - 1)


def _refill(container: dict[Any, Any], entries: dict[Any, Any]) -> None:
    container.clear()
    container.update(entries)


def _restore_buffers_later(model: Any, undo: ExitStack) -> None:
    """Those that a checkpoint holds, such as counters. The others are caches, which a module keeps in step itself."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set and buffer.numel() <= _LARGEST_BUFFER:
                undo.callback(_restore_buffer, module, name, buffer, buffer.detach().clone())


def _restore_buffer(module: Any, name: str, buffer: torch.Tensor, values: torch.Tensor) -> None:
    buffer.detach().copy_(values)
    setattr(module, name, buffer)
