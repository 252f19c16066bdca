"""Read and correct Lightning's count of epochs and batches. All use of its private names is here.

Lightning's counters do not survive every resume. It loads no loader's state after an epoch's end. After a resume from
an epoch's last batch it does not count the next epoch as started. An epoch that `max_steps` cut short counts as ended.
So a run that goes on is put at one of two places that Lightning does handle: the start of an epoch, or inside one.

tests/test_private_loader_names.py fails when one of the names goes. This does not import Lightning.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Progress:
    """Where the last run stopped.

    Attributes:
        epoch: The epoch of the last batch.
        batches: That epoch's trained batches.
        last_batch: Whether the epoch's last batch is among them.
        in_epoch: Whether the epoch has yet to be counted as ended.
        in_batch: Whether it stopped inside a batch's hooks.
        between_batches: Whether it stopped in the epoch and outside any batch's hooks, as after a validation.
    """

    epoch: int
    batches: int
    last_batch: bool
    in_epoch: bool
    in_batch: bool
    between_batches: bool


class FitLoop:
    """A trainer's loop."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self._loop = trainer, trainer.fit_loop

    @property
    def _batches(self) -> Any:
        return self._loop.epoch_loop.batch_progress

    @property
    def loaders(self) -> list[Any]:
        return self._loop._combined_loader.flattened

    @property
    def limit(self) -> float:
        """The most batches in an epoch, by the loader's length and `limit_train_batches`."""
        return self._loop._combined_loader.limits[0]

    @limit.setter
    def limit(self, batches: float) -> None:
        self._loop._combined_loader.limits = [batches]

    @property
    def has_had_data(self) -> bool:
        """Whether this call of `fit` has set a loader up before."""
        return self._loop._data_fetcher is not None

    @property
    def batches_trained(self) -> int:
        """In the whole run."""
        return int(self._batches.total.processed)

    @property
    def epochs_ended(self) -> int:
        return int(self._loop.epoch_progress.current.processed)

    @property
    def reached_last_batch(self) -> bool:
        return bool(self._batches.is_last_batch)

    @property
    def would_repeat_its_epoch(self) -> bool:
        """The checkpoint is from an epoch that was never counted as started, and Lightning will begin it again."""
        loop, epochs = self._loop, self._loop.epoch_progress.current
        uncounted = self.progress().in_batch and epochs.started <= epochs.processed and not loop.restarted_mid_epoch
        return uncounted and (self.reached_last_batch or not loop.restarting)

    @property
    def restored_its_loaders(self) -> bool:
        """Whether the loaders are such as torchdata's, and Lightning has given them their states."""
        stateful = all(hasattr(loader, "load_state_dict") for loader in self.loaders)
        return stateful and not self._loop._combined_loader_states_to_load

    def drop_fetcher(self) -> None:
        """Before raising. Tearing down a fetcher that has not begun would raise another error in place of ours."""
        self._loop._data_fetcher = None

    def progress(self) -> Progress:
        epochs, batches = self._loop.epoch_progress.current, self._batches.current
        in_batch = batches.completed < batches.ready
        in_epoch = epochs.started > epochs.processed
        return Progress(
            epoch=epochs.processed - (not (in_epoch or in_batch) and batches.ready > 0),
            batches=batches.processed,
            last_batch=self._batches.is_last_batch and batches.processed == batches.ready,
            in_epoch=in_epoch or in_batch,
            in_batch=in_batch,
            between_batches=in_epoch and not in_batch,
        )

    def set_max_steps(self, steps: int) -> None:
        self._loop.epoch_loop.max_steps = steps

    def mark_last_batch(self) -> None:
        self._batches.is_last_batch = True

    def listen(self, on_restore: Callable[[], None], on_new_loader: Callable[[], bool]) -> None:
        """`on_new_loader` runs before Lightning draws from one, and says whether it has seen to the loader's state."""
        self._loop.load_state_dict = partial(_restore, self._loop, on_restore)
        self._loop._load_combined_loader_states = partial(_load_loader_states, self._loop, on_new_loader)

    def take_saved_state(self) -> Any:
        """The loader's state in the checkpoint, or None. Lightning will then not load it."""
        states, self._loop._combined_loader_states_to_load = self._loop._combined_loader_states_to_load, []
        return states[0] if states else None

    def move_to_start(self, epoch: int) -> None:
        loop, batches = self._loop, self._batches
        if loop.trainer.reload_dataloaders_every_n_epochs and epoch != loop.trainer.current_epoch:
            loop.setup_data = partial(_reload_once, loop)  # `train_dataloader` was asked for another epoch's
        if batches.total.completed < batches.total.processed:  # the checkpoint was made before its step was counted
            loop.epoch_loop._batches_that_stepped += 1
        _set_stages(loop.epoch_progress.current, epoch, epoch)
        _set_stages(loop.epoch_progress.total, epoch, epoch)
        _set_stages(batches.total, batches.total.processed, batches.total.processed)
        batches.reset_on_run()
        self._set_restarting(False)

    def move_inside(self, epoch: int, done: int, last_batch: bool) -> None:
        """`done` is the epoch's batches so far. Under other ranks or another budget, it is not the saved count."""
        loop, batches = self._loop, self._batches
        _set_stages(loop.epoch_progress.current, epoch + 1, epoch)
        _set_stages(loop.epoch_progress.total, epoch + 1, epoch)
        in_hooks = batches.total.completed < batches.total.processed
        total = batches.total.processed + done - batches.current.processed
        for tracker, count in ((batches.current, done), (batches.total, total)):
            _set_stages(tracker, count, count)
            tracker.completed -= in_hooks
        batches.is_last_batch = last_batch
        self._set_restarting(True)

    def _set_restarting(self, restarting: bool) -> None:
        """The fit loop's own setter overrules its argument."""
        self._loop._restarting = self._loop.epoch_loop.restarting = restarting


def resuming_loop(served: Any) -> FitLoop | None:
    """The loop among our callers, if it is about to resume a loader that is `served` or is built on it."""
    if "lightning" not in sys.modules and "pytorch_lightning" not in sys.modules:
        return None
    frame: Any = sys._getframe()
    while frame and not (frame.f_code.co_name == "run" and hasattr(frame.f_locals.get("self"), "epoch_loop")):
        frame = frame.f_back
    loop = frame and frame.f_locals["self"]
    if not (loop and loop._loaded_from_state_dict and loop._combined_loader is not None):
        return None
    for loader in loop._combined_loader.flattened:
        parts = (loader, getattr(loader, "batch_sampler", None), getattr(loader, "dataset", None))
        if any(served is part for part in parts):
            return FitLoop(loop.trainer)
    return None


def _restore(loop: Any, on_restore: Callable[[], None], *arguments: Any, **options: Any) -> None:
    """`estimated_stepping_batches` sets the loader up before the checkpoint is read, so it is set up again."""
    type(loop).load_state_dict(loop, *arguments, **options)
    loop._combined_loader = loop._data_fetcher = None
    on_restore()


def _load_loader_states(loop: Any, on_new_loader: Callable[[], bool]) -> None:
    if not on_new_loader():
        type(loop)._load_combined_loader_states(loop)


def _reload_once(loop: Any) -> None:
    del loop.setup_data
    loop._combined_loader = None
    loop.setup_data()


def _set_stages(tracker: Any, begun: int, ended: int) -> None:
    tracker.ready = tracker.started = begun
    tracker.processed = tracker.completed = ended
