"""Train with `fit` and with plain loops at once, a step of each in turn, so that a slow spell falls on all of them."""

import time
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import transformers
from clock import spread

from evenbatch.training import fit


@contextmanager
def one_thread():
    """Then CPU time is the work done, whatever else the machine runs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread()
def train_in_turns(task, settings, peers, **options):
    """Each method's steps and its seconds of CPU. `peers` gives a model and its steps, of batches, for each name."""
    loops = {name: _plain_steps(model, steps, settings.lr, options) for name, (model, steps) in peers.items()}
    seconds, starts, loss = dict.fromkeys(loops, 0.0), [], task.loss

    def after_the_peers(batch):
        starts.append(time.process_time())
        for name, loop in loops.items():
            seconds[name] += next(loop, 0)
        return loss(batch)

    with mock.patch.object(task, "loss", after_the_peers):
        steps = fit(task, settings).steps
    ours = {"evenbatch": (steps, time.process_time() - starts[0] - sum(seconds.values()))}
    theirs = {name: (len(peers[name][1]), seconds[name] + sum(loop)) for name, loop in loops.items()}
    return ours | theirs


def rows_of_rounds(rounds, style):
    """`rounds` has, for each round, the amount of data and what `train_in_turns` gave."""
    work, runs = zip(*rounds, strict=True)
    ours = np.array([run["evenbatch"][1] for run in runs])
    for name in runs[0]:
        steps, seconds = np.transpose([run[name] for run in runs])
        yield (
            name,
            int(steps.sum()),
            spread(work / seconds, style),
            "" if name == "evenbatch" else spread(seconds / ours),
        )


def _plain_steps(model, steps, lr, options):
    """Yield each step's seconds, with the optimiser, clipping and schedule that `fit` has."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr, fused=True)
    schedule = transformers.optimization.get_cosine_with_min_lr_schedule_with_warmup(
        optimizer, len(steps) // 20, len(steps), min_lr_rate=0.1
    )
    for batches in steps:
        start = time.process_time()
        for batch in batches:
            (model(**batch, **options).loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        yield time.process_time() - start


def usual_steps(lengths, size, seed=0):
    """One epoch's steps of `size` indices: a shuffled batch, one grouped over the whole set, or a batch a sample."""
    generator = torch.Generator().manual_seed(seed)
    shuffled = torch.randperm(len(lengths), generator=generator).tolist()
    grouped = transformers.trainer_pt_utils.get_length_grouped_indices(list(lengths), size, len(lengths), generator)
    shuffled, grouped = ([order[at : at + size] for at in range(0, len(order), size)] for order in (shuffled, grouped))
    grouped = [grouped[at] for at in torch.randperm(len(grouped), generator=generator)]
    alone = [[[index] for index in batch] for batch in shuffled]
    return [[batch] for batch in shuffled], [[batch] for batch in grouped], alone


def collated(steps, samples, collate):
    return [[collate([samples[index] for index in batch]) for batch in step] for step in steps]
