"""Time an epoch of a transformers trainer in several ways, which take turns."""

import time
from functools import partial

import numpy as np
import torch
import transformers
from clock import spread
from in_step import one_thread
from quick import ROUNDS

HEADING = "way", "steps", "seconds an epoch", "÷ the first row's"


def arguments(folder, size, parts=1, **options):
    """For a step of `size` samples a process, in `parts` batches."""
    step = {"per_device_train_batch_size": size // parts, "gradient_accumulation_steps": parts}
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": "none"}
    plain = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "num_train_epochs": 1}
    return {"output_dir": folder, **step, **quiet, **plain, **options}


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def epoch_of(trainer, prepare=None):
    """Its seconds, without what is done once before a run: measuring the samples, and trying the model."""
    start = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            start.append(now())

    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Clock)
    if prepare:
        prepare(trainer)
    steps = trainer.train().global_step
    return steps, now() - start[0]


def in_parts(way, size, choices, strategy=None):
    """A peer's step of `size` samples as 2, 4 or more batches, since smaller batches hold less padding."""
    prefix, options = (f"`{strategy}`, ", {"train_sampling_strategy": strategy}) if strategy else ("", {})
    return {f"{prefix}{parts} batches of {size // parts}": partial(way, parts=parts, **options) for parts in choices}


@one_thread()
def race(ways):
    """For each way, its steps and the seconds of each round. The ways take turns."""
    rounds = [{name: way() for name, way in ways.items()} for _ in range(ROUNDS)]
    return {name: (rounds[0][name][0], [results[name][1] for results in rounds]) for name in ways}


def rows_of(results):
    ours = np.array(next(iter(results.values()))[1])
    for number, (name, (steps, seconds)) in enumerate(results.items()):
        yield name, steps, spread(seconds, ".1f"), spread(np.array(seconds) / ours) if number else ""
