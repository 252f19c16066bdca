"""Accelerate's private names that evenbatch uses. tests/test_private_loader_names.py fails when one of them goes."""

from types import FrameType
from typing import Any


def prepared_models(accelerator: Any) -> list[Any]:
    return accelerator._models


def prepared_optimizers(accelerator: Any) -> list[Any]:
    return accelerator._optimizers


def is_prepared(loader: Any) -> bool:
    return getattr(loader, "_is_accelerate_prepared", False)


def prepare_again(accelerator: Any, model: Any) -> None:
    """Have the next `prepare` wrap a model that it has been given before."""
    if is_prepared(model):
        model._is_accelerate_prepared = False
        accelerator._models[:] = [other for other in accelerator._models if other is not model]


def shards_taken_by(frame: FrameType) -> int:
    """Among how many processes a batch sampler's caller divides it. `prepare` wraps one without a word to it."""
    caller = frame.f_locals.get("self")
    return getattr(caller, "num_processes", 1) if type(caller).__name__ == "BatchSamplerShard" else 1
