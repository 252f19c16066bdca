"""What the loop asks of a task."""

import hashlib
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.torch import save_model
from torch import Tensor, nn

from evenbatch._support.types import Layout
from evenbatch.planning import Cost


class Task:
    """Samples and a model. A subclass sets `model` and `sizes`, and defines `batch` and `loss`.

    For evaluation it defines `predict` and `metric` too. The rest has defaults.
    """

    model: nn.Module
    sizes: NDArray[Any]
    layout: Layout | Sequence[Layout] = "padded"
    cost: Cost | Sequence[Cost] | None = None  # by default from the config of a transformers text model, or else linear
    unit: str = "samples"  # or the unit of the sizes, for the progress bar
    sources: Mapping[str, int] | None = None  # for `weights`: each source's name and its count of samples, in order
    sample_losses: Tensor | None = None  # `loss` may leave each sample's summed loss and targets here, of shape (n, 2)

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> Any:
        """Load samples as tensors, nested in any way. It runs on a thread, so draw from `rng` alone.

        `rng` is None in evaluation.
        """
        raise NotImplementedError

    def loss(self, batch: Any) -> tuple[Tensor, float | Tensor]:
        """Run the model. Return the loss summed over the batch's targets, and their count."""
        raise NotImplementedError

    def predict(self, batch: Any) -> Sequence[Any]:
        """Run the model. Return a small result for each sample, in plain Python or NumPy."""
        raise NotImplementedError

    def metric(self, results: list[Any]) -> dict[str, Any]:
        """Score the results of all samples, which come in the samples' order."""
        raise NotImplementedError

    def merit(self, metric: dict[str, Any]) -> float | None:
        """One number for a metric, for `keep_best`. Higher is better. By default it is minus the `loss`."""
        if "loss" not in metric:
            raise ValueError(f"keep_best finds no loss among {list(metric)}. Give the validation task a merit(metric).")
        return None if metric["loss"] is None else -metric["loss"]

    def blocks(self) -> list[nn.Module]:
        """The modules that `shard` gathers and `compile` compiles one at a time. A batch runs each once, in this order.

        By default they are a transformers text model's layers, or else the items of the outermost lists of modules.
        """
        if not hasattr(self.model, "main_input_name"):
            return list(_listed(self.model))
        layers = [module for module in self.model.modules() if _is_layer(module)]
        return layers if self.model.main_input_name == "input_ids" else []  # speech models drop layers at random

    def identity(self) -> Mapping[str, Any]:
        """What must be unchanged for a run to resume, as JSON values. The sizes and the model's shapes always must."""
        return {}

    def sample_key(self, index: int) -> Hashable | None:
        """A value that the same sample has in any task, such as a hash of its content. None, the default, is unknown.

        `fit` leaves out of training each sample whose key is that of a validation sample.
        """
        return None

    def hold_out(self, indices: Sequence[int]) -> None:
        """`fit` will not ask for these samples. A task that mixes samples into each other must not draw on them."""

    def export(self, folder: Path) -> None:
        """Write the finished model's files into an empty folder."""
        save_model(self.model, str(folder / "model.safetensors"))


def _is_layer(module: nn.Module) -> bool:
    return any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)


def _listed(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or not isinstance(module, nn.ModuleList | nn.Sequential):
            yield from _listed(child)
        elif any(True for _ in child.parameters()):
            yield child


def mean_loss(results: Sequence[tuple[float, int]]) -> dict[str, Any]:
    """The metric of a task that predicts each sample's summed loss and its count of targets."""
    targets = sum(count for _, count in results)
    return {"loss": math.fsum(loss for loss, _ in results) / targets if targets else None, "targets": targets}


def digest_of(values: Iterable[object]) -> str:
    """A short hash of plain values, for a task's identity. Runs store it, so it must never change."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(ascii(value).encode())
    return digest.hexdigest()[:16]
