"""evenbatch for Lightning's `Trainer`, from `lightning.pytorch` or `pytorch_lightning`."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from evenbatch._support.extras import require

require("train", "torch")

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from evenbatch._support.types import Budget
from evenbatch.integrations._loader import Planned, check_loader, sampler_for

__all__ = ["prepare"]


def prepare(trainer: Any, loader: Any, sizes: ArrayLike, budget: Budget = None, **options: Any) -> Iterable[Any]:
    """Return the training loader to give to `trainer.fit`, or to return from `train_dataloader`.

    It keeps the dataset, collator and workers of `loader`, and its batches come from a plan. The trainer's checkpoints
    carry its position. `options` are the plan's, but the ranks and `accumulate` are the trainer's.
    """
    check_loader(loader)
    return _Loader(trainer, loader, sizes, budget, options)


class _Loader:
    """Lightning counts the batches of an epoch itself. That count is the position, so the two cannot drift apart."""

    def __init__(self, trainer: Any, loader: Any, sizes: ArrayLike, budget: Budget, options: dict[str, Any]) -> None:
        self._trainer, self._loader, self._request = trainer, loader, (sizes, budget, {"empty": "filler", **options})

    @cached_property
    def _planned(self) -> Planned:
        """Made on first use, as the other processes do not exist before `fit`."""
        trainer = self._trainer
        if trainer.state.fn != "fit":
            raise RuntimeError(
                "This loader is for trainer.fit, and has no length before it. Use trainer.estimated_stepping_batches."
            )
        place = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}  # the data-parallel ranks
        fixed = {"rank": place["rank"], "ranks": place["num_replicas"], "accumulate": trainer.accumulate_grad_batches}
        return Planned(self._loader, sampler_for(*self._request, "trainer", **fixed))

    def __len__(self) -> int:
        return len(self._planned)

    def __iter__(self) -> Iterator[Any]:
        """A generator, so that nothing happens until Lightning has settled which epoch this is."""
        trainer, planned = self._trainer, self._planned
        if not trainer.training or trainer.train_dataloader is not self:
            raise ValueError(
                "A planned loader must be the one training loader of the trainer that it was prepared for. "
                "Join datasets with ConcatDataset, and evaluate "
                "with a plain loader."
            )
        if not (done := self._progress.ready):
            planned.sampler.set_epoch(trainer.current_epoch)
        if done != planned.start:
            raise ValueError(
                "The checkpoint is from inside an epoch that followed no plan. Resume from one made at an epoch's end."
            )
        trainer.strategy.pre_backward = partial(_pre_backward, trainer)
        yield from planned

    def state_dict(self) -> dict[str, Any]:
        planned = self._planned
        return planned.sampler.state_dict(min(max(self._progress.processed - planned.start, 0), planned.taken))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Under other ranks or another budget the rest has another length, so Lightning's count is moved to fit."""
        self._planned.sampler.load_state_dict(state)
        progress = self._progress
        shift = self._planned.start - progress.processed
        for stage in ("ready", "started", "processed", "completed"):
            setattr(progress, stage, getattr(progress, stage) + shift)

    @property
    def _progress(self) -> Any:
        return self._trainer.fit_loop.epoch_loop.batch_progress.current


def _pre_backward(trainer: Any, loss: Tensor) -> None:
    """Stands in for the strategy's, and makes a filler's gradient zero."""
    if isinstance(loader := trainer.train_dataloader, _Loader) and not loader._planned.samples:
        loss.register_hook(torch.zeros_like)
    type(trainer.strategy).pre_backward(trainer.strategy, loss)
