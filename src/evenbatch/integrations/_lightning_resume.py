"""Bring a loader and Lightning's counters to the place where an earlier run stopped."""

from collections.abc import Mapping
from typing import Any, Literal

from evenbatch._support.private_lightning import FitLoop, Progress
from evenbatch.integrations._loader import Loader, kind_of_checkpoint

EpochPart = Literal["start", "inside", "end"]  # of an epoch. At its end, only its last hooks are left to run


def resume(loop: FitLoop, loader: Loader, state: Any) -> EpochPart:
    """`state` is the loader's in the earlier run. It is None in a first run, and may be any other library's."""
    progress = loop.progress()
    epoch, done = progress.epoch, progress.batches - progress.batches % loader.accumulate
    ended = progress.last_batch
    if kind_of_checkpoint(state) != loader.kind:
        if progress.in_epoch and done and not (ended or done >= loop.limit):
            raise ValueError(
                "The checkpoint is from inside an epoch that followed no plan, or one of another kind. Resume "
                "from one made at an epoch's end."
            )
        epoch += progress.batches > 0 and (ended or done > 0)
        loop.move_to_start(epoch)
        loader.set_epoch(epoch)
        return "start"
    if loader.kind == "epoch":
        epoch, done = _resume_plan(loader, state, progress)
    else:
        loader.load_state_dict(state)
    if loader.kind == "mixture":  # its last batch was only that of the earlier `max_steps`
        ended, done = False, loader.start if loop.limit == loader.length else done
    ended = ended or done >= loop.limit
    if ended and progress.between_batches and progress.batches:
        loop.move_inside(epoch, done, last_batch=True)
        return "end"
    if ended or not done:
        loop.move_to_start(epoch + ended)
        return "start"
    loop.move_inside(epoch, done, last_batch=False)
    return "inside"


def take_over(loader: Loader, state: Mapping[str, Any]) -> None:
    """From the loader that the trainer had in the epoch before."""
    if kind_of_checkpoint(state) == loader.kind == "epoch":
        loader.recent_targets.load(state)
    elif kind_of_checkpoint(state) == loader.kind:
        loader.load_state_dict(state)


def _resume_plan(loader: Loader, state: Mapping[str, Any], progress: Progress) -> tuple[int, int]:
    """The epoch, and its finished batches. Between two epochs the dataset may change, so no position is loaded."""
    untouched = not state["step"] and state["before"] is None
    if progress.last_batch or untouched:
        loader.recent_targets.load(state)
        loader.set_epoch(state["epoch"])
        return state["epoch"], progress.batches if progress.last_batch else 0
    loader.load_state_dict(state)
    return loader.epoch, loader.start
