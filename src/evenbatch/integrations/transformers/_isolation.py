"""Try a trainer's collator or its loss, and leave no trace in the run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from evenbatch._support.keeping import keeping_buffers, keeping_random_state
from evenbatch._support.modes import evaluating, without_gradients

_DEPTH = 3  # of dicts, as in TRL's lists of metrics by mode and by name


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
def keeping_trainer(trainer: Any) -> Iterator[None]:
    """With no compilation or log. What the loss counts or stores on the trainer is undone."""
    with trying_collator(trainer), ExitStack() as undo, torch.compiler.set_stance("force_eager"):
        _restore_later(vars(trainer), undo)
        trainer.log = lambda *_, **__: None
        yield


@contextmanager
def trying_loss(trainer: Any, model: Any) -> Iterator[None]:
    """The same, with no dropout or gradient."""
    with keeping_trainer(trainer), keeping_buffers(model.modules()), evaluating(model), without_gradients():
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
