"""A small task, and jobs on it for real processes to run."""

import os
import resource
import signal
from unittest import mock

import numpy as np
import torch
from torch import nn

from evenbatch.distributed._collectives import device_for
from evenbatch.training import Settings, Task, evaluate, fit


class Toy(Task):
    """Each token of a sample is a target, except in the first `silent` samples."""

    layout = "packed"

    def __init__(self, samples=120, dropout=0.0, silent=0, data=0, width=16):
        rng = np.random.default_rng(data)
        self.sizes, self.silent, self.served, self.dropout = rng.integers(1, 30, samples), silent, [], dropout
        self.rows = [torch.tensor(rng.normal(size=(size, 4)), dtype=torch.float32) for size in self.sizes]
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 1))

    def batch(self, indices, rng):
        rows = torch.cat([self.rows[index] for index in indices])
        counted = torch.tensor(np.repeat(np.array(indices) >= self.silent, self.sizes[indices]))
        noise = self.dropout * rng.normal() if rng else 0
        return {"rows": rows + noise, "counted": counted, "indices": torch.tensor(indices)}

    def loss(self, batch):
        self.served.append(batch["indices"].tolist())
        errors = (self.model(batch["rows"])[:, 0] - batch["rows"].sum(1).sin()) ** 2
        return errors[batch["counted"]].sum(), batch["counted"].sum()

    def predict(self, batch):
        return batch["indices"].tolist()

    def metric(self, results):
        return {"in order": results == list(range(len(self.sizes))), "training": self.model.training}


def weights(task):
    wholes = (one.full_tensor() if hasattr(one, "full_tensor") else one for one in task.model.parameters())
    return torch.cat([parameter.detach().flatten() for parameter in wholes])


def stored_task():
    """The task of the runs in tests/fixtures."""
    task = Toy(samples=0)
    task.sizes = np.arange(1, 31)
    task.rows = [torch.ones(size, 4) for size in task.sizes]
    return task


def train(task_options, settings, mishap=None, at=None):
    task = Toy(**task_options)
    if mishap:
        mishap(task, at)
    result = fit(task, Settings(**{"budget": 64, "lr": 0.01} | settings))
    return result, weights(task), task.served


class Keyed(Toy):
    """Its samples go by these keys."""

    def __init__(self, keys):
        super().__init__(samples=len(keys))
        self.sample_key = list(keys).__getitem__


def train_with_held_out(keys, settings, sources=None):
    task, validation = Keyed(range(120)), None if keys is None else Keyed(keys)
    task.sources, task.hold_out = sources, (told := []).extend
    if validation:
        validation.model = task.model
    result = fit(task, Settings(budget=64, **settings), validation=validation)
    assert len(told) == result.held_out
    return result, [sample for batch in task.served for sample in batch]


class Prior(Task):
    """A classifier that can learn only how common each class is. The longest fifth of the samples is one class."""

    def __init__(self):
        self.sizes = np.random.default_rng(0).lognormal(4, 0.8, 4000).astype(int).clip(4, 512)
        self.labels = torch.tensor(self.sizes >= np.quantile(self.sizes, 0.8)).long()
        self.model = nn.ParameterList([torch.zeros(2)])

    def batch(self, indices, rng):
        return self.labels[indices]

    def loss(self, batch):
        return nn.functional.cross_entropy(self.model[0].expand(len(batch), 2), batch, reduction="sum"), len(batch)


def evaluated(samples):
    return evaluate(Toy(samples), 20)


class Branching(Toy):
    """Only batches that start with one of a few samples use `rare`, and none uses `never`."""

    def __init__(self):
        super().__init__()
        self.model[1].rare, self.model[1].never = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))

    def loss(self, batch):
        loss, targets = super().loss(batch)
        return loss * self.model[1].rare[0] if batch["indices"][0] % 5 == 0 else loss, targets


def branching(accumulate):
    """The weights, and the numbers of all-reduces that the loop made from one step's start to the next's."""
    task, calls, real = Branching(), [], torch.distributed.all_reduce
    with mock.patch(
        "torch.distributed.all_reduce", lambda *given, **named: (calls.append(len(task.served)), real(*given, **named))
    ):
        fit(task, Settings(budget=64, lr=0.01, weight_decay=0.5, accumulate=accumulate, epochs=2))
    return weights(task), {calls.count(served) for served in set(calls) - {0, len(task.served)}}


def beside_an_accelerator():
    from accelerate import Accelerator, PartialState

    from evenbatch.tasks import lm

    task, types = Toy(samples=3), []
    evaluate(task, 20), lm.generate(*lm.load("tiny"), "a", max_tokens=1), fit(task, Settings(budget=999))
    untouched, accelerator = dict(PartialState._shared_state), Accelerator(cpu=True, mixed_precision="bf16")
    task.model.register_forward_hook(lambda _module, _inputs, output: types.append(output.dtype))
    task.predict = lambda batch: (task.loss(batch), batch["indices"].tolist())[1]
    evaluate(task, 999), fit(task, Settings(budget=999, precision="bf16"))
    return [untouched, *types, accelerator.mixed_precision]


def _on_call(owner, name, count, action):
    real, calls = getattr(owner, name), []

    def counting(*arguments, **options):
        calls.append(None)
        if len(calls) == count:
            action()
        return real(*arguments, **options)

    setattr(owner, name, counting)


def _kill():
    os.kill(os.getpid(), signal.SIGKILL)


def killed_in_a_step(task, at):
    _on_call(task, "loss", at, _kill)


def killed_before_a_sync(task, at):
    _on_call(os, "fsync", at, _kill)


def killed_before_a_rename(task, at):
    _on_call(os, "replace", at, _kill)


def killed_half_way_through_a_save(task, at):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    out_of_room(task, at)


def with_other_weights_on_each_rank(task, _):
    task.model[0].weight.data += int(os.environ["RANK"])


def terminated(task, at):
    """Only the last rank gets the signal."""
    if int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        _on_call(task, "loss", at, lambda: os.kill(os.getpid(), signal.SIGTERM))


def out_of_room(task, at):
    _on_call(task, "loss", at, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))


def poisoned(task, at):
    _on_call(task, "loss", at, lambda: os.environ.get("RANK", "1") == "1" and task.model[0].bias.data.fill_(np.nan))


def unreadable(task, at):
    def fail():
        raise ValueError("a.wav cannot be read")

    if os.environ["RANK"] == "1":
        _on_call(task, "batch", at, fail)


def scaled_gradient(counts):
    """DDP's gradient of Σ w·k over this rank's numbers k, scaled."""
    from evenbatch.distributed import loss_scale

    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
    numbers = torch.arange(float(counts[torch.distributed.get_rank()]))
    (model(numbers[:, None]).sum() * loss_scale(len(numbers))).backward()
    pair = torch.distributed.new_group([0, 1])
    in_pair = loss_scale(torch.tensor(len(numbers)), pair) if torch.distributed.get_rank() < 2 else None
    return model.module.weight.grad.item(), in_pair, loss_scale(0)


def devices_of_an_unnamed_backend():
    """On this machine, and then as PyTorch describes the same group where there is a GPU."""
    torch.distributed.init_process_group()
    found = [device_for(None)]
    torch.distributed.distributed_c10d._world.pg_backend_config[torch.distributed.group.WORLD] = "cuda:nccl"
    return [*found, device_for(None)]
