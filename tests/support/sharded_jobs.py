"""Scoring and unpadded calls on two ranks, under DDP and FSDP2, against one process that has all the samples."""

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from evenbatch.tensors import log_probs, pad, unpad

from support.gloo import averaging
from support.tiny_models import answers, assert_same, made, scored_alone


def _sharded(model, head):
    for part in [*model.model.layers, *[model.lm_head] * head, model]:
        fully_shard(part, reshard_after_forward=True)
    return averaging(model)


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp, looking for unused weights": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    "fsdp": lambda model: _sharded(model, head=False),
    "fsdp, with the head apart": lambda model: _sharded(model, head=True),
}


def _gradients(model):
    return [getattr(weight.grad, "full_tensor", weight.grad.clone)() for weight in model.parameters()]


def scores():
    distributed.init_process_group("gloo")
    mine = answers(distributed.get_rank())
    for wrapper, wrap in WRAPPERS.items():
        name = "phi" if "apart" in wrapper else "cohere"  # a tied head cannot be sharded apart
        plain, model = made(name), wrap(made(name).train())
        for _ in range(2):
            (torch.cat(scored_alone(plain, answers(0) + answers(1))).sum() / 200).backward()
            (torch.cat(log_probs(model, mine)).sum() / 100).backward()
            assert_same(_gradients(model), _gradients(plain))
        for flat in (unpad(model), wrap(unpad(made(name).train()))):
            for held in (flat, plain):
                held.zero_grad()
            sum(plain(**pad(answers(rank))).loss / 2 for rank in range(2)).backward()
            flat(**pad(mine)).loss.backward()
            assert_same(_gradients(flat), _gradients(plain))
    return len(WRAPPERS)
