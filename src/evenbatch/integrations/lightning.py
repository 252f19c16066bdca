"""evenbatch for Lightning's `Trainer`, from `lightning.pytorch` or `pytorch_lightning`."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from evenbatch._support.extras import require

require("train", "torch")

import torch
from torch import Tensor

from evenbatch._support.types import Budget
from evenbatch.integrations._loader import Planned, Sizes, check_loader, is_iterable, sampler_for, with_fixed
from evenbatch.integrations._streamed import Position, Streamed, stream_options

__all__ = ["prepare"]


def prepare(trainer: Any, loader: Any, sizes: Sizes = None, budget: Budget = None, **options: Any) -> Iterable[Any]:
    """Return the training loader to give to `trainer.fit`, or to return from `train_dataloader`.

    It keeps the dataset, collator and workers of `loader`, and its batches come from a plan. The trainer's checkpoints
    carry its position. `options` are the plan's, but the ranks and `accumulate` are the trainer's.

    A dict of `sizes` makes a mixture, which takes `weights`, and lasts the trainer's `max_steps`. An iterable dataset
    becomes a stream, which takes `size`, and `sharded=True` if each process has only its own share.
    """
    check_loader(loader)
    options = {"empty": "filler", **options}
    if is_iterable(loader.dataset):
        return _StreamLoader(trainer, loader, budget, stream_options(sizes, options))
    if not isinstance(sizes, Mapping):
        return _Loader(trainer, loader, sizes, budget, options)
    if trainer.max_steps < 0 and "steps" not in options:
        raise ValueError("A mixture has no epochs. Give the trainer max_steps.")
    if trainer.max_steps < 0:
        trainer.fit_loop.epoch_loop.max_steps = options["steps"]
    return _MixtureLoader(trainer, loader, sizes, budget, with_fixed(options, "trainer", {"steps": trainer.max_steps}))


class _Loader:
    """Lightning counts the batches of an epoch itself. That count is the position, so the two cannot drift apart."""

    def __init__(self, trainer: Any, loader: Any, sizes: Sizes, budget: Budget, options: dict[str, Any]) -> None:
        self._trainer, self._loader, self._request = trainer, loader, (sizes, budget, options)

    @cached_property
    def _planned(self) -> Planned:
        """Made on first use, as the other processes do not exist before `fit`."""
        return Planned(self._loader, sampler_for(*self._request, "trainer", **_place(self._trainer)))

    @property
    def real(self) -> bool:
        return self._planned.samples > 0

    def __len__(self) -> int:
        return len(self._planned)

    def __iter__(self) -> Iterator[Any]:
        """A generator, so that nothing happens until Lightning has settled which epoch this is."""
        trainer, planned = self._trainer, self._planned
        _take_charge(trainer, self, trainer.training)
        if not (done := self._progress.ready):
            planned.sampler.set_epoch(trainer.current_epoch)
        if done != planned.start:
            raise ValueError(
                "The checkpoint is from inside an epoch that followed no plan. Resume from one made at an epoch's end."
            )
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


class _MixtureLoader(_Loader):
    """It goes on through Lightning's epochs, which `limit_train_batches` or a longer run may begin."""

    _first: int | None = None  # Lightning's count of batches when this iteration began

    def __iter__(self) -> Iterator[Any]:
        _take_charge(self._trainer, self, self._trainer.training)
        if self._first is not None:
            self._planned.sampler.load_state_dict(self.state_dict())
        self._first = _processed(self._trainer)
        yield from self._planned

    def state_dict(self) -> dict[str, Any]:
        done = 0 if self._first is None else _processed(self._trainer) - self._first
        return self._planned.sampler.state_dict(min(done, self._planned.taken))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._first = None


class _StreamLoader:
    """With no length to go by, Lightning draws a batch ahead. So each batch is kept until it has been processed."""

    def __init__(self, trainer: Any, loader: Any, budget: Budget, options: dict[str, Any]) -> None:
        self._trainer, self._request = trainer, (loader, loader.dataset, budget, options)
        self._drawn: deque[tuple[Any, bool, Position]] = deque()  # a batch, whether it is real, and the state before it
        self._first: int | None = None  # Lightning's count of batches before the first of those

    @cached_property
    def _streamed(self) -> Streamed:
        return Streamed(*self._request, "trainer", **_place(self._trainer))

    @property
    def real(self) -> bool:
        return self._unprocessed()[0][1]

    def __iter__(self) -> Iterator[Any]:
        trainer, streamed = self._trainer, self._streamed
        _take_charge(trainer, self, not trainer.validating)
        left = [batch for batch, _, _ in self._unprocessed()]
        self._first = _processed(trainer)
        yield from left
        drew, behind = bool(left), streamed.stream.epoch < trainer.current_epoch
        for _ in range(1 + behind):  # a state from an epoch's end has nothing left of it
            position = streamed.position()
            for batch in streamed:
                self._unprocessed().append((batch, streamed.samples > 0, position))
                drew, position = True, streamed.position()
                yield batch
            if drew:
                return

    def state_dict(self) -> dict[str, Any]:
        return self._streamed.state_dict(left[0][2] if (left := self._unprocessed()) else None)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._streamed.load_state_dict(state)
        self._drawn.clear()

    def _unprocessed(self) -> deque[tuple[Any, bool, Position]]:
        while self._drawn and self._first is not None and self._first < _processed(self._trainer):
            self._drawn.popleft()
            self._first += 1
        return self._drawn


def _place(trainer: Any) -> dict[str, Any]:
    if trainer.state.fn != "fit":
        raise RuntimeError(
            "This loader is for trainer.fit, and has no length before it. Use trainer.estimated_stepping_batches."
        )
    place = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}  # the data-parallel ranks
    return {"rank": place["rank"], "ranks": place["num_replicas"], "accumulate": trainer.accumulate_grad_batches}


def _processed(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


def _take_charge(trainer: Any, loader: _Loader | _StreamLoader, training: bool) -> None:
    if not training or trainer.train_dataloader is not loader:
        raise ValueError(
            "A planned loader must be the one training loader of the trainer that it was prepared for. Join datasets "
            "with ConcatDataset, and evaluate with a plain loader."
        )
    trainer.strategy.pre_backward = partial(_pre_backward, trainer)


def _pre_backward(trainer: Any, loss: Tensor) -> None:
    """Stands in for the strategy's, and makes a filler's gradient zero."""
    if isinstance(loader := trainer.train_dataloader, _Loader | _StreamLoader) and not loader.real:
        loss.register_hook(torch.zeros_like)
    type(trainer.strategy).pre_backward(trainer.strategy, loss)
