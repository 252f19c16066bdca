"""Jobs that train sharded models, for real processes to run."""

import contextlib
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from evenbatch.cli import main
from evenbatch.tasks import lm
from evenbatch.training import Settings, evaluate, fit

from support import training_jobs


def several(*jobs):
    """What each job returned or was refused with. Starting processes is slow, so they share them."""
    outcomes = []
    for job, *arguments in jobs:
        try:
            outcomes.append(job(*arguments))
        except ValueError as error:
            outcomes.append(error)
    return outcomes


def language(tokens, model, loading, settings, by_caller=False):
    loaded = lm.load(model, **loading)
    if by_caller:
        for module in (*loaded[0].model.layers, loaded[0]):
            fully_shard(module)
    task = lm.LanguageTask(tokens, *loaded, recompute="lora" in loading)
    result = fit(task, Settings(**{"budget": 128, "lr": 0.002, "evaluate_every": 2} | settings), validation=task)
    held = sum(getattr(weight, "_local_tensor", weight).numel() for weight in task.model.parameters())
    return result, evaluate(task, 128)["loss"], held / sum(weight.numel() for weight in task.model.parameters())


def with_momentum(settings):
    task = training_jobs.Toy()
    sgd = torch.optim.SGD(task.model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.MultiStepLR(sgd, [1, 3])
    fit(task, Settings(budget=64, **settings), optimizer=sgd, schedule=schedule)
    return training_jobs.weights(task)


def stored(folder, settings):
    fit(task := training_jobs.stored_task(), Settings(budget=64, lr=0.01, warmup=0, out=folder, **settings))
    return training_jobs.weights(task)


def half_sharded():
    task = training_jobs.Toy()
    fully_shard(task.model[0])
    fit(task, Settings(budget=64))


def calling_twice():
    task = training_jobs.Toy()
    task.loss = lambda batch: (task.model(batch["rows"]).sum() + task.model(batch["rows"]).sum(), 1)
    fit(task, Settings(budget=64, shard=True))


def joined():
    dist.init_process_group("gloo")


def commands(lines):
    """What each command line printed. They share one process group."""
    printed = []
    for line in lines:
        with (
            mock.patch("sys.argv", ["evenbatch", *map(str, line)]),
            mock.patch("torch.distributed.destroy_process_group"),
            contextlib.redirect_stdout(io.StringIO()) as out,
            pytest.raises(SystemExit) as ended,
        ):
            main()
        assert not ended.value.code, ended.value.code
        printed.append(out.getvalue())
    return printed
