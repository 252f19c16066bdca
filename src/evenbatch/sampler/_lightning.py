"""Keep a plain loader under Lightning from resuming at the wrong place.

Lightning saves no position for a sampler, and tells it nothing of a resume. So we look among the callers.
"""

import sys
from typing import Any


def resumed_epoch(sampler: Any) -> int | None:
    """The epoch in which Lightning is resuming a plain loader over a `BatchSampler`, or None if it is not."""
    if (loop := _resuming_loop(sampler)) is None:
        return None
    epochs, progress = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    batches = progress.current
    in_batch = batches.completed < batches.ready
    in_epoch = epochs.started > epochs.processed or in_batch
    uncounted = in_batch and epochs.started <= epochs.processed and not loop.restarted_mid_epoch
    if uncounted and (progress.is_last_batch or not loop.restarting):
        raise _refusal(
            loop,
            f"Lightning did not count epoch {epochs.processed} as started, after an earlier resume, and would train on "
            "all of it again. Resume from a checkpoint made at an epoch's end.",
        )
    if progress.is_last_batch or not batches.processed:
        return None if _keeps_state(loop) else int(epochs.processed + in_batch)
    if not in_epoch:
        if sampler.epoch == epochs.processed:
            return None
        raise _refusal(
            loop,
            f"The checkpoint's run stopped inside epoch {epochs.processed - 1}, and Lightning would skip the rest of "
            f"it. To accept that, call sampler.set_epoch({epochs.processed}) before fit.",
        )
    if _keeps_state(loop) or (sampler.epoch == epochs.processed and sampler.remaining < len(sampler)):
        return None
    if batches.processed < loop.trainer.accumulate_grad_batches:
        return int(epochs.processed)
    raise _refusal(
        loop,
        f"The checkpoint is from inside epoch {epochs.processed}, and Lightning would serve that epoch's first batches "
        f"again. If the ranks and the options are unchanged, call sampler.set_epoch({epochs.processed}) and "
        f"sampler.load_state_dict(sampler.state_dict(consumed={batches.processed})) before fit.",
    )


def check_mixture_resumed(sampler: Any) -> None:
    if (loop := _resuming_loop(sampler)) is None or _keeps_state(loop) or sampler.remaining < len(sampler):
        return
    if trained := loop.epoch_loop.batch_progress.total.processed:
        raise _refusal(
            loop,
            "Lightning would serve the mixture from its start again. If the ranks and the options are unchanged, call "
            f"sampler.load_state_dict(sampler.state_dict(consumed={trained})) before fit.",
        )


def check_stream_resumed(stream: Any) -> None:
    """Lightning draws a batch ahead, and writes only the first rank's state, so the stream's own will not do."""
    if (loop := _resuming_loop(stream)) is None:
        return
    progress = loop.epoch_loop.batch_progress
    reached_its_end = progress.is_last_batch and loop.trainer.limit_train_batches == 1.0
    if progress.total.processed and not reached_its_end:
        raise _refusal(
            loop,
            "Lightning cannot resume a Stream from inside it. Resume from a checkpoint made at the stream's end, or "
            "load only the weights.",
        )


def _resuming_loop(served: Any) -> Any:
    """Lightning's fit loop, if it is about to resume a loader over `served`."""
    if "lightning" not in sys.modules and "pytorch_lightning" not in sys.modules:
        return None
    frame: Any = sys._getframe()
    while frame and not (frame.f_code.co_name == "run" and hasattr(frame.f_locals.get("self"), "epoch_loop")):
        frame = frame.f_back
    loop = frame and frame.f_locals["self"]
    if not (loop and loop._loaded_from_state_dict and loop._combined_loader is not None):
        return None
    for loader in loop._combined_loader.flattened:
        if any(
            served is part for part in (loader, *(getattr(loader, name, None) for name in ("batch_sampler", "dataset")))
        ):
            return loop
    return None


def _keeps_state(loop: Any) -> bool:
    """Whether the loader is one such as torchdata's, and Lightning has given it its state."""
    stateful = all(hasattr(loader, "load_state_dict") for loader in loop._combined_loader.flattened)
    return stateful and not loop._combined_loader_states_to_load


def _refusal(loop: Any, reason: str) -> ValueError:
    loop._data_fetcher = None  # tearing down one that has not begun would raise another error in place of this
    return ValueError(f"{reason} evenbatch.integrations.lightning.prepare saves the position in each checkpoint.")
