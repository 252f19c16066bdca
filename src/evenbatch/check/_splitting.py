"""Check that samples which are split over the ranks give the loss and the gradients that they give whole."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import evenbatch as eb
from evenbatch.check._batches import CAUSAL
from evenbatch.check._outcome import expect
from evenbatch.distributed import context_parallel
from evenbatch.distributed._internal import rank_and_ranks, summed
from evenbatch.tensors import concat

_BUDGET, _LARGEST_BLOCK = 64, 8


def split_samples(device: torch.device, dtypes: list[torch.dtype]) -> str:
    """One sample fills a block, so its other ranks load nothing. Every collective is done before any is judged."""
    ranks = rank_and_ranks()[1]
    block = max((size for size in range(2, _LARGEST_BLOCK + 1) if ranks % size == 0), default=ranks)
    lengths = [block * _BUDGET, 3 * _BUDGET // 2 + 1, 40, 21, 9, 5]
    draws = torch.Generator().manual_seed(0)
    samples = [torch.randint(3, 96, (length,), generator=draws) for length in lengths]
    errors = {}
    for name in ("Llama", "Mistral"):
        torch.manual_seed(0)
        model = CAUSAL[name]().train()
        right = _whole(copy.deepcopy(model), samples, torch.float32)
        for dtype in dtypes:
            usual = _error(_whole(copy.deepcopy(model).to(device), samples, dtype), right)
            split = _split(copy.deepcopy(model).to(device), samples, dtype, block, recompute=name == "Mistral")
            errors[name, dtype] = _error(split, right), min(3 * usual + 1e-4, 0.2)
    for (name, dtype), (error, allowed) in errors.items():
        expect(error <= allowed, f"{name}'s loss or gradients in {dtype} are off by {error:.1e}, over {allowed:.1e}")
    largest = max(error for (_, dtype), (error, _) in errors.items() if dtype == torch.float32)
    return (
        f"samples that {block} ranks share have the loss and gradients of whole ones, within {largest:.0e} in float32"
    )


def _whole(model: Any, samples: list[Tensor], dtype: torch.dtype) -> tuple[float, Tensor]:
    total = 0.0
    for ids in samples:
        row = ids[None].to(model.device)
        with _autocast(model.device, dtype):
            loss = model(input_ids=row, labels=row).loss * (len(ids) - 1)
        loss.backward()
        total += loss.item()
    return total, _gradients(model)


def _split(model: Any, samples: list[Tensor], dtype: torch.dtype, block: int, recompute: bool) -> tuple[float, Tensor]:
    cost = eb.Cost(quadratic=1 / _BUDGET)
    sampler = eb.BatchSampler(list(map(len, samples)), _BUDGET, layout="packed", cost=cost, context_parallel=block)
    parallel, total = DistributedDataParallel(context_parallel(model, sampler)), 0.0
    for layer in model.model.layers if recompute else ():
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    for step in sampler.steps(sampler):
        for indices, real in zip(step.batches, step.real, strict=True):
            batch = concat([{"input_ids": samples[index], "labels": samples[index]} for index in indices])
            with _autocast(model.device, dtype):
                loss = parallel(**batch).loss * sum(len(samples[index]) - 1 for index in indices) * real
            (loss * sampler.ranks).backward()
            total += loss.item()
    return summed([total])[0], _gradients(model)


def _autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def _gradients(model: Any) -> Tensor:
    return torch.cat([weight.grad.flatten() for weight in model.parameters()]).cpu()


def _error(result: tuple[float, Tensor], right: tuple[float, Tensor]) -> float:
    return max(abs(result[0] / right[0] - 1), float((result[1] - right[1]).norm() / right[1].norm()))
