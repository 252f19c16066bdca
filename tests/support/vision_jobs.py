"""Jobs that balance a vision tower on real processes."""

import copy

import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers.modeling_layers import GradientCheckpointingLayer

from evenbatch.integrations.transformers import balance_vision
from evenbatch.tensors import unpad

from support.gloo import averaging
from support.multimodal import Family, assert_same_gradients, loss_and_gradients, tiny


def _wrapped(model, how):
    if "recomputed" in how:
        model.gradient_checkpointing_enable()
    if "unpadded" in how:
        unpad(model)
    if "FSDP2" not in how:
        return DistributedDataParallel(model, find_unused_parameters=True)
    for layer in [part for part in model.modules() if isinstance(part, GradientCheckpointingLayer)]:
        fully_shard(layer)
    return averaging(fully_shard(model))


def with_a_rank_of_text(names, ways):
    """All the images are the first rank's. Each rank's gradient must be the mean of both batches' in one process."""
    dist.init_process_group("gloo")
    for name in names:
        family = Family(plain := tiny(name))
        batches = [family.collate([family.sample(count, 4), family.sample(count // 2, 9)]) for count in (3, 0)]
        alone = [loss_and_gradients(plain, batch) for batch in batches]
        expected = {
            key: None if value is None else (value + (0 if alone[1][key] is None else alone[1][key])) / 2
            for key, value in alone[0].items()
        } | {"loss": alone[dist.get_rank()]["loss"]}
        plain.zero_grad()
        for how in ways:
            model = balance_vision(copy.deepcopy(plain)).train()
            parallel = _wrapped(model, how)
            for _ in range(2):
                model.zero_grad()
                (loss := parallel(**batches[dist.get_rank()]).loss).backward()
            gradients = {key: weight.grad for key, weight in model.named_parameters()} | {"loss": loss.detach()}
            whole = {key: getattr(value, "full_tensor", lambda same=value: same)() for key, value in gradients.items()}
            assert_same_gradients(whole, expected)
    return "same"
