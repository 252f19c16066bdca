"""evenbatch for Lightning's `Trainer`, from `lightning.pytorch` or `pytorch_lightning`."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from evenbatch._support.extras import require

require("train", "torch")

import torch
from torch import Tensor

from evenbatch._support.private_lightning import FitLoop
from evenbatch._support.types import Budget
from evenbatch.integrations._lightning_resume import EpochPart, resume, take_over
from evenbatch.integrations._loader import Batch, Loader, Sizes, kind_of, with_fixed
from evenbatch.integrations._loader_checks import check_loader, check_needs_no_model
from evenbatch.integrations._loss_weights import LossWeights
from evenbatch.integrations._targets import Targets
from evenbatch.sampler._internal import NOT_FOR_EPOCHS, NOT_FOR_MIXTURES, NOT_FOR_STREAMS

__all__ = ["prepare"]

_FOREIGN_OPTIONS = {"epoch": NOT_FOR_EPOCHS, "mixture": NOT_FOR_MIXTURES, "stream": NOT_FOR_STREAMS}
_ONE_LOADER = (
    "A planned loader must be the one training loader of the trainer that it was prepared for. Join datasets with "
    "ConcatDataset, and evaluate with a plain loader."
)


def prepare(
    trainer: Any, loader: Any, sizes: Sizes = None, budget: Budget = None, *, targets: Targets = None, **options: Any
) -> Iterable[Any]:
    """Return the training loader to give to `trainer.fit`, or to return from `train_dataloader`.

    It keeps the dataset, collator and workers of `loader`, and its batches come from a plan. `training_step` returns
    each batch's plain mean loss, which is then weighed by its targets. The trainer's checkpoints carry the position.

    Args:
        trainer: Its ranks and `accumulate_grad_batches` hold, but a `step_budget` sets the latter.
        loader: A plain `DataLoader`. One over an iterable dataset, `Shards` or a dict of those becomes a stream. That
            takes `size` and `weights`, and `sharded=True` if each process has only its own share.
        sizes: Each sample's size. A dict makes a mixture, which takes `weights`, and lasts the trainer's `max_steps`.
        budget: The most that one batch may occupy.
        targets: What the loss is a mean over: "tokens", "samples", "sum", or a function of a batch that gives the
            count. By default it is read from the first losses.
        options: The plan's.
    """
    check_loader(loader)
    check_needs_no_model(budget, options)
    kind, options = kind_of(loader.dataset, sizes), {"empty": "filler", **options}
    _FOREIGN_OPTIONS[kind].check(options)  # now, since the sampler is not made until `fit`
    if kind == "mixture" and trainer.max_steps < 0:
        if "steps" not in options:
            raise ValueError("A mixture has no epochs. Give the trainer max_steps.")
        FitLoop(trainer).set_max_steps(options["steps"])
    if not isinstance(getattr(trainer.strategy.pre_backward, "__self__", None), _Hooks):
        _Hooks(trainer)
    return _Prepared(trainer, (loader, sizes, budget, options), targets)


class _Prepared:
    """What `prepare` returns. Lightning may draw a batch ahead, so a batch is done when Lightning has counted it."""

    def __init__(self, trainer: Any, request: tuple[Any, Sizes, Budget, dict[str, Any]], targets: Targets) -> None:
        self._trainer, self._loop, self._request, self._targets = trainer, FitLoop(trainer), request, targets
        self._handed_out: deque[tuple[list[Batch], Batch]] = deque()  # not yet trained, each with its step
        self._trained = 0  # Lightning's count of batches before the first of those
        self._begins_at: EpochPart = "start"  # for the next loop

    @property
    def real(self) -> bool:
        """False if the batch in training is a filler. Its loss weighs nothing, and a metric should leave it out."""
        self._catch_up()
        return not self._handed_out or self._handed_out[0][1].samples > 0

    def __len__(self) -> int:
        """A stream raises a `TypeError`, as a `DataLoader` over one does."""
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        self._catch_up()
        self._handed_out.clear()
        part, self._begins_at = self._begins_at, "start"
        return self._batches(part)

    def state_dict(self) -> dict[str, Any]:
        self._catch_up()
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Lightning saves the state only of a loader that has this method."""
        self._loader.load_state_dict(state)
        self._handed_out.clear()

    def _begin(self, earlier: "_Prepared | None") -> None:
        """Go on from the checkpoint, or else from the loader that the trainer had before."""
        loop, loader = self._loop, self._loader
        if loader.kind != "epoch" and loop.limit < math.inf:  # the next epoch goes on from here, with a whole step
            loop.limit += -loop.limit % loader.accumulate
        state = earlier.state_dict() if earlier is not None else loop.take_saved_state()
        self._handed_out.clear()
        if earlier is not None and loop.has_had_data:
            if earlier is not self:
                take_over(loader, state)
            return
        if earlier is not None and not loader.same_samples(earlier._loader):  # `fit` is called again, with other data
            state = None
        self._begins_at = resume(loop, loader, state)

    def _forget(self) -> None:
        """Drop all that it has served, as a checkpoint replaces that."""
        self._handed_out.clear()
        for name in ("_loader", "_weights"):
            vars(self).pop(name, None)

    def _weight(self, loss: Tensor) -> float:
        """Under automatic optimisation, Lightning has divided the loss by the number of batches in a step."""
        self._catch_up()
        if not self._handed_out:
            return 1.0
        if len(self._handed_out) > (2 if self._loader.kind == "stream" else 1):
            raise RuntimeError("training_step must train on one batch at a time. Take `batch`, not `dataloader_iter`.")
        if self._trainer.accumulate_grad_batches != self._loader.accumulate:
            raise RuntimeError(
                f"The plan was made for {self._loader.accumulate} batches a step, but accumulate_grad_batches is now "
                f"{self._trainer.accumulate_grad_batches}. Leave it as it was, and remove any callback that changes it."
            )
        automatic = self._trainer.lightning_module.automatic_optimization
        grad_fn = loss.grad_fn.next_functions[0][0] if automatic and loss.grad_fn else loss.grad_fn
        return self._weights.weight(*self._handed_out[0], grad_fn) * self._loader.accumulate

    @cached_property
    def _loader(self) -> Loader:
        """Made on first use, as the other processes do not exist before `fit`."""
        trainer, (plain, sizes, budget, options) = self._trainer, self._request
        if trainer.state.fn != "fit":
            raise RuntimeError(
                "This loader is for trainer.fit, and has no length before it. Use trainer.estimated_stepping_batches."
            )
        if kind_of(plain.dataset, sizes) == "mixture":
            options = {"steps": trainer.max_steps, **options}
            if trainer.lightning_module.automatic_optimization:
                options = with_fixed(options, "trainer", {"steps": trainer.max_steps})
        group = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}  # the data-parallel ranks
        rank, ranks, accumulate = group["rank"], group["num_replicas"], trainer.accumulate_grad_batches
        loader = Loader(plain, sizes, budget, options, "trainer", rank=rank, ranks=ranks, accumulate=accumulate)
        _set_accumulation(trainer, loader.accumulate)
        return loader

    @cached_property
    def _weights(self) -> LossWeights:
        return LossWeights(self._loader, self._targets, self._summed, lambda: [self._trainer.lightning_module])

    def _batches(self, part: EpochPart) -> Iterator[Any]:
        """A generator, so that nothing happens until Lightning has settled which epoch this is."""
        trainer = self._trainer
        if trainer.train_dataloader is not self or trainer.evaluating or trainer.sanity_checking:
            raise ValueError(_ONE_LOADER)
        if part == "end":
            return
        self._trained = self._loop.batches_trained
        for step in self._steps(part):
            for batch in step:
                self._handed_out.append((step, batch))
                self._weights.begin_batch()
                yield batch.copy_of_data()
                self._catch_up()
        self._weights.begin_batch()
        if not self._handed_out:  # a stream ended before `limit_train_batches`, where Lightning draws nothing ahead
            self._loop.mark_last_batch()

    def _steps(self, part: EpochPart) -> Iterator[list[Batch]]:
        """A mixture and a stream go on through Lightning's epochs, which `limit_train_batches` may end early."""
        loader = self._loader
        if loader.kind == "epoch":
            loader.set_epoch(self._trainer.current_epoch)
        if part == "start" and loader.exhausted():
            if not loader.sampler.has_epochs:
                raise RuntimeError("The mixture has served all its steps. Pass prepare a larger number as steps.")
            loader.set_epoch(loader.epoch + 1)
            if loader.exhausted():
                raise ValueError("The dataset has no samples that fit the budget. Give it some.")
        return loader.steps()

    def _catch_up(self) -> None:
        while self._handed_out and self._trained < self._loop.batches_trained:
            step, batch = self._handed_out.popleft()
            self._trained += 1
            if batch is step[-1]:
                self._weights.finish_step(step)

    def _summed(self, count: float) -> float:
        """Peers under tensor parallelism count the same batch."""
        strategy = self._trainer.strategy
        if self._loader.ranks == 1:
            return count
        total = strategy.reduce(torch.tensor(float(count), device=strategy.root_device), reduce_op="sum")
        return float(total) * self._loader.ranks / self._trainer.world_size


class _Hooks:
    """Set on a trainer once. They serve whichever prepared loader it trains on, which may change with the epoch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, FitLoop(trainer)
        self._prepared: _Prepared | None = None
        self._loop.listen(self.on_restore, self.on_new_loader)
        trainer.strategy.pre_backward = self.pre_backward

    def on_restore(self) -> None:
        if self._prepared is not None:
            self._prepared._forget()
        self._prepared = None

    def on_new_loader(self) -> bool:
        earlier, self._prepared = self._prepared, None
        if not any(isinstance(loader, _Prepared) for loader in self._loop.loaders):
            return False
        prepared = self._trainer.train_dataloader
        if not isinstance(prepared, _Prepared) or prepared._trainer is not self._trainer:
            raise ValueError(_ONE_LOADER)
        prepared._begin(earlier)
        self._prepared = prepared
        return True

    def pre_backward(self, loss: Tensor) -> None:
        """Stands in for the strategy's. It weighs the gradient, so the loss that is logged stays a plain mean."""
        if self._prepared is not None:
            _scale_next_gradient(loss, self._prepared._weight(loss))
        strategy = self._trainer.strategy
        type(strategy).pre_backward(strategy, loss)


def _set_accumulation(trainer: Any, accumulate: int) -> None:
    """To what a `step_budget` has decided."""
    if accumulate == trainer.accumulate_grad_batches:
        return
    if not trainer.lightning_module.automatic_optimization:
        raise ValueError(
            f"step_budget needs {accumulate} batches a step, and Lightning accumulates none under manual optimisation. "
            "Leave step_budget out, or use automatic optimisation."
        )
    if trainer.strategy.handles_gradient_accumulation:
        raise ValueError(
            f"step_budget needs {accumulate} batches a step, and this strategy reads that before there is a loader. "
            f"Give the trainer accumulate_grad_batches={accumulate} too."
        )
    trainer.accumulate_grad_batches = accumulate


def _scale_next_gradient(loss: Tensor, weight: float) -> None:
    """Only the next, since a manual step may go backward through one loss twice."""

    def scaled(gradient: Tensor) -> Tensor:
        hook.remove()
        return gradient * weight

    hook = loss.register_hook(scaled)
