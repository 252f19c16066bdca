"""Jobs that train sharded models, for real processes to run."""

import contextlib
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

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
    task.sample_key = lambda _: None  # so that it can be its own validation
    result = fit(task, Settings(**{"budget": 128, "lr": 0.002, "evaluate_every": 2} | settings), validation=task)
    held = sum(getattr(weight, "_local_tensor", weight).numel() for weight in task.model.parameters())
    return result, evaluate(task, 128)["loss"], held / sum(weight.numel() for weight in task.model.parameters())


def in_bf16(tokens, model, loading):
    """The share of the blocks' weights that the graph keeps whole after a forward pass, and the run's last loss."""
    task = lm.LanguageTask(tokens, *lm.load(model, **loading))
    matrices = [weight.shape for block in task.blocks() for weight in block.parameters() if min(weight.shape) > 2]
    matrices = [shape for shape in matrices if len(shape) == 2]
    loss, shares = task.loss, []

    def watched(batch):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda same: same):
            result = loss(batch)
        weights = [tensor for tensor in saved if tensor.shape in matrices or tensor.shape[::-1] in matrices]
        alive = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in weights}
        shares.append(sum(alive.values()) / sum(2 * shape.numel() for shape in matrices))
        return result

    task.loss = watched
    slots = {"accumulate": 1 if dist.is_initialized() else 2}
    with mock.patch.object(FSDPState, "_root_pre_forward", _needing_an_argument):
        result = fit(task, Settings(budget=100, lr=0.002, steps=4, precision="bf16", shard=True, **slots))
    return max(shares), result.loss, {weight.dtype for weight in task.model.parameters() if weight.requires_grad}


def _needing_an_argument(state, module, args, kwargs, _plain=FSDPState._root_pre_forward):
    """As it does on a GPU before PyTorch 2.13."""
    assert args or kwargs
    return _plain(state, module, args, kwargs)


def with_batch_norm():
    task = training_jobs.Toy()
    task.model[0] = torch.nn.Sequential(task.model[0], torch.nn.BatchNorm1d(task.model[0].out_features).eval())
    task.model[0][1].train = lambda _: None
    return fit(task, Settings(budget=64, steps=2, precision="bf16", shard=True)).steps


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
