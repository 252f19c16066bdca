"""Keep a plain loader under Lightning from resuming at the wrong place.

Lightning saves no position for a sampler, and tells it nothing of a resume. So we look among the callers.
"""

from typing import Any

from evenbatch._support.private_lightning import FitLoop, resuming_loop


def resumed_epoch(sampler: Any) -> int | None:
    """The epoch in which Lightning is resuming a plain loader over a `BatchSampler`, or None if it is not."""
    if (loop := resuming_loop(sampler)) is None:
        return None
    progress, epoch = loop.progress(), loop.epochs_ended
    if loop.would_repeat_its_epoch:
        raise _refusal(
            loop,
            f"Lightning did not count epoch {epoch} as started, after an earlier resume, and would train on all of it "
            "again. Resume from a checkpoint made at an epoch's end.",
        )
    if loop.reached_last_batch or not progress.batches:
        return None if loop.restored_its_loaders else epoch + progress.in_batch
    if not progress.in_epoch:
        if sampler.epoch == epoch:
            return None
        raise _refusal(
            loop,
            f"The checkpoint's run stopped inside epoch {epoch - 1}, and Lightning would skip the rest of it. To "
            f"accept that, call sampler.set_epoch({epoch}) before fit.",
        )
    if loop.restored_its_loaders or (sampler.epoch == epoch and sampler.remaining < len(sampler)):
        return None
    if progress.batches < loop.trainer.accumulate_grad_batches:
        return epoch
    raise _refusal(
        loop,
        f"The checkpoint is from inside epoch {epoch}, and Lightning would serve that epoch's first batches again. If "
        f"the ranks and the options are unchanged, call sampler.set_epoch({epoch}) and "
        f"sampler.load_state_dict(sampler.state_dict(consumed={progress.batches})) before fit.",
    )


def check_mixture_resumed(sampler: Any) -> None:
    if (loop := resuming_loop(sampler)) is None or loop.restored_its_loaders or sampler.remaining < len(sampler):
        return
    if loop.batches_trained:
        raise _refusal(
            loop,
            "Lightning would serve the mixture from its start again. If the ranks and the options are unchanged, call "
            f"sampler.load_state_dict(sampler.state_dict(consumed={loop.batches_trained})) before fit.",
        )


def check_stream_resumed(stream: Any) -> None:
    """Lightning draws a batch ahead, and writes only the first rank's state, so the stream's own will not do."""
    if (loop := resuming_loop(stream)) is None:
        return
    reached_its_end = loop.reached_last_batch and loop.trainer.limit_train_batches == 1.0
    if loop.batches_trained and not reached_its_end:
        raise _refusal(
            loop,
            "Lightning cannot resume a Stream from inside it. Resume from a checkpoint made at the stream's end, or "
            "load only the weights.",
        )


def _refusal(loop: FitLoop, reason: str) -> ValueError:
    loop.drop_fetcher()
    return ValueError(f"{reason} evenbatch.integrations.lightning.prepare saves the position in each checkpoint.")
