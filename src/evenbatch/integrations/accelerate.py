"""evenbatch for a loop on Accelerate."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from evenbatch._support.extras import require

require("train", "torch", "accelerate")

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from evenbatch._support.private_accelerate import prepared_models, prepared_optimizers
from evenbatch._support.types import Budget
from evenbatch.integrations._loader import Batch, Loader, Sizes
from evenbatch.integrations._loader_checks import check_loader, check_needs_no_model
from evenbatch.integrations._loss_weights import LossWeights
from evenbatch.integrations._targets import Targets

__all__ = ["prepare"]


def prepare(
    accelerator: Any,
    loader: Any,
    sizes: Sizes = None,
    budget: Budget = None,
    *,
    targets: Targets = None,
    **options: Any,
) -> Any:
    """Use this in place of `accelerator.prepare(loader)`. Every process must call it.

    The loader keeps its dataset, collator and workers, and its batches come from a plan. Give `accelerator.backward`
    each batch's plain mean loss, which is then weighed by its targets. `accelerator.save_state` and `load_state` carry
    the loader's position.

    Args:
        accelerator: Its ranks and `gradient_accumulation_steps` hold, but a `step_budget` sets the latter.
        loader: A plain `DataLoader`. One over an iterable dataset, `Shards` or a dict of those becomes a stream. That
            takes `size` and `weights`, and `sharded=True` if each process has only its own share.
        sizes: Each sample's size. A dict makes a mixture, which takes `weights` and `steps`.
        budget: The most that one batch may occupy.
        targets: What the loss is a mean over: "tokens", "samples", "sum", or a function of a batch that gives the
            count. By default it is read from the first losses.
        options: The sampler's.
    """
    check_loader(loader)
    check_needs_no_model(budget, options)
    _fill_deepspeed_config(accelerator)
    place = {**_data_parallel(accelerator), "accumulate": accelerator.gradient_accumulation_steps}
    planned = Loader(loader, sizes, budget, {"empty": "filler", **options}, "accelerator", **place)
    _set_accumulation(accelerator, planned.accumulate)
    prepared = _Prepared(accelerator, planned, targets)
    accelerator.register_for_checkpointing(prepared)
    return prepared


@dataclass
class _Turn:
    """The batch that the user's loop has now."""

    step: list[Batch]
    batch: Batch
    weighed: bool = False
    finished: bool = False  # its step is


class _Prepared:
    """What `prepare` returns. It yields this rank's batches on its device, and then moves to the next epoch."""

    def __init__(self, accelerator: Any, loader: Loader, targets: Targets) -> None:
        self._accelerator, self._loader = accelerator, loader
        self.dataset = loader.dataset
        self._weights = LossWeights(loader, targets, self._summed, lambda: prepared_models(accelerator))
        self._turn: _Turn | None = None
        self._real = True
        self._drawn = 0  # real batches, in the latest loop
        self._has_weighed = False
        self._epoch_is_set = False  # by the user, since the latest loop began
        if not isinstance(accelerator.backward, _Backward):
            accelerator.backward = _Backward(accelerator.backward)
        self._backward: _Backward = accelerator.backward

    @property
    def sampler(self) -> Any:
        return self._loader.sampler

    @property
    def epoch(self) -> int:
        return self._loader.epoch

    @property
    def real(self) -> bool:
        """False if the last batch was a filler. Its loss weighs nothing, and a metric should leave it out."""
        return self._real

    @property
    def batch_sampler(self) -> NoReturn:
        """`skip_first_batches` asks for this."""
        raise RuntimeError("After accelerator.load_state this loader is at its place. Remove skip_first_batches.")

    def __len__(self) -> int:
        """A stream raises a `TypeError`, as a `DataLoader` over one does."""
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        accelerator, loader = self._accelerator, self._loader
        self._begin_loop()
        hooks = [wrapper.optimizer.register_step_pre_hook(self._check_weighed) for wrapper in self._optimizers()]
        turn, turns = None, 0
        try:
            for step in loader.steps():
                for batch in step:
                    self._turn = turn = _Turn(step, batch)
                    self._real, turns = batch.samples > 0, turns + 1
                    self._drawn += self._real
                    self._weights.begin_batch()
                    self._backward.follow(self)
                    data = batch.copy_of_data()
                    if accelerator.device_placement:
                        data = send_to_device(data, accelerator.device, accelerator.non_blocking)
                    yield data
                    if self._turn is not turn:
                        raise RuntimeError(
                            "The loader was moved, or another loop over it began, inside this loop. Finish one loop "
                            "first, and evaluate with a loader of its own."
                        )
                    self._finish_turn()
            self.set_epoch(self.epoch + 1)
        finally:
            for hook in hooks:
                hook.remove()
            if self._turn is turn:
                if turns > 1 and not self._trains:  # one batch is a peek
                    self._finish_turn()
                self._turn = None

    def set_epoch(self, epoch: int) -> None:
        if self.sampler.has_epochs and epoch != self.epoch:
            self._loader.set_epoch(epoch)
            self._turn = None
        self._epoch_is_set = True

    def state_dict(self) -> dict[str, Any]:
        """The position after the whole steps that are done. For a stream, every process must call it."""
        if not self._trains:
            self._finish_turn()
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)
        self._turn = None

    @property
    def _trains(self) -> bool:
        """In a loop that trains, a batch is done at its backward pass. In any other, when it is handed out."""
        return self._has_weighed or bool(prepared_optimizers(self._accelerator))

    def _begin_loop(self) -> None:
        accelerator, loader = self._accelerator, self._loader
        if accelerator.gradient_accumulation_steps != loader.accumulate:
            raise ValueError(
                f"The plan was made for {loader.accumulate} batches a step, but gradient_accumulation_steps is now "
                f"{accelerator.gradient_accumulation_steps}. Set it before the loader is prepared."
            )
        if not self.sampler.has_epochs and loader.consumed == self.sampler.remaining > 0:
            raise RuntimeError("The mixture has served all its steps. Loop over it once, and raise steps for more.")
        if loader.kind == "epoch" and loader.consumed and not self._epoch_is_set:  # the last loop was left early
            loader.set_epoch(loader.epoch + 1)
        accelerator.step = 0  # a loop starts with a whole step, even from a state that was saved inside one
        self._drawn, self._epoch_is_set = 0, False

    def _finish_turn(self) -> None:
        turn = self._turn
        if turn and turn.batch is turn.step[-1] and not turn.finished:
            turn.finished = True
            self._weights.finish_step(turn.step)

    def _weighed(self, turn: _Turn, loss: Tensor) -> Tensor:
        """The accelerator divides by the number of batches in a step, which is undone here."""
        if not self._has_weighed and self._drawn > 1:
            raise RuntimeError(
                f"The loop took {self._drawn} batches before its first backward pass, so it is not known which one "
                "this loss is of. Take one batch at a time, and give its plain mean loss to accelerator.backward: "
                "prepare weighs it by the step's targets, and load_state skips the batches that are done."
            )
        weight = self._weights.weight(turn.step, turn.batch, loss.grad_fn) * self._loader.accumulate
        turn.weighed = self._has_weighed = True
        return loss * weight if weight else loss.nan_to_num() * 0  # the mean of no targets is not a number

    def _optimizers(self) -> list[Any]:
        """DeepSpeed's own make their update inside `accelerator.backward`."""
        wrappers = prepared_optimizers(self._accelerator)
        return [wrapper for wrapper in wrappers if hasattr(wrapper.optimizer, "register_step_pre_hook")]

    def _check_weighed(self, optimizer: Any, *_: Any) -> None:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if self._turn and not self._backward.has_run and any(parameter.grad is not None for parameter in parameters):
            raise RuntimeError(
                "The loss was not weighed. Call accelerator.backward(loss), in place of loss.backward()."
            )

    def _summed(self, count: float) -> float:
        """Peers under tensor or context parallelism count the same batch."""
        accelerator = self._accelerator
        if self._loader.ranks == 1:
            return count
        total = accelerator.reduce(torch.tensor(float(count), device=accelerator.device), "sum")
        return float(total) * self._loader.ranks / accelerator.num_processes


class _Backward:
    """Stands in for `accelerator.backward`, and weighs a loss as that of the last batch that was handed out."""

    def __init__(self, plain: Callable[..., None]) -> None:
        self._plain, self.has_run = plain, False
        self._loaders: list[_Prepared] = []  # in the order of their latest batches

    def follow(self, loader: _Prepared) -> None:
        self._loaders = [other for other in self._loaders if other is not loader and other._turn] + [loader]

    def __call__(self, loss: Tensor, **options: Any) -> None:
        self.has_run = True
        in_loops = [(loader, loader._turn) for loader in self._loaders if loader._turn]
        if not in_loops:
            self._plain(loss, **options)
            return
        if sum(not turn.weighed for _, turn in in_loops) > 1:
            raise RuntimeError(
                "Two prepared loaders have each handed out a batch, so it is not known which one this loss is of. Join "
                "the datasets as a mixture, or call accelerator.backward before taking the other loader's batch."
            )
        loader, turn = in_loops[-1]
        self._plain(loader._weighed(turn, loss), **options)
        loader._finish_turn()


def _fill_deepspeed_config(accelerator: Any) -> None:
    """Accelerate takes the batch size from a loader that it prepares. DeepSpeed only reports by it, so any will do."""
    plugin = getattr(accelerator.state, "deepspeed_plugin", None)
    if plugin is None:
        return
    if plugin.is_auto("train_micro_batch_size_per_gpu"):
        plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 1
    if isinstance(accumulate := plugin.get_value("gradient_accumulation_steps"), int):
        accelerator.gradient_accumulation_steps = accumulate  # as `accelerator.prepare` does, which may come later


def _set_accumulation(accelerator: Any, accumulate: int) -> None:
    """To what a `step_budget` has decided."""
    if accumulate == accelerator.gradient_accumulation_steps:
        return
    if (plugin := getattr(accelerator.state, "deepspeed_plugin", None)) is not None:
        if prepared_models(accelerator):
            raise ValueError(
                f"step_budget needs {accumulate} batches a step, and DeepSpeed's engine was built for "
                f"{accelerator.gradient_accumulation_steps}. Prepare the loader before the model."
            )
        plugin.deepspeed_config["gradient_accumulation_steps"] = accumulate
    accelerator.gradient_accumulation_steps = accumulate


def _data_parallel(accelerator: Any) -> dict[str, int]:
    """Peers under tensor or context parallelism get the same batch."""
    config, mesh = accelerator.parallelism_config, accelerator.torch_device_mesh
    apart = accelerator.distributed_type.value == "MEGATRON_LM" or hasattr(accelerator.state, "ds_device_mesh")
    if apart or (config is not None and (config.sp_enabled or mesh is None) and config.total_size > 1):
        raise ValueError(
            "This kind of model parallelism is not supported. Build evenbatch.BatchSampler with group= set to the "
            "data-parallel group, and do not prepare its loader."
        )
    if mesh is None:
        return {"rank": accelerator.process_index, "ranks": accelerator.num_processes}
    rank, ranks = 0, 1
    for name in ("dp_replicate", "dp_shard"):
        if name in mesh.mesh_dim_names:
            rank, ranks = rank * mesh[name].size() + mesh.get_local_rank(name), ranks * mesh[name].size()
    return {"rank": rank, "ranks": ranks}
