"""Balancing an encoder. Each function yields a table's heading, then its rows. Under torchrun, this times a ViT."""

import json
import time
from functools import partial

import numpy as np
from clock import median_times, spread
from quick import amount
from ranks import on_two_ranks

from evenbatch.planning._balance import destinations

MODEL = "facebook/dinov2-small"
SPLITS = amount(((14, 2), (8, 8)), ((3, 1),))


def assignment():
    from evenbatch.compat.mindspeed import dist_sort

    yield "ranks", "unbalanced", "by count", "`Balanced`", "its worst", "cost moved", "time ÷ `np.argsort`'s"
    for ranks in (8, 64, 1024):
        rows, counts, homes = [], np.full(ranks, 16), np.repeat(np.arange(ranks), 16)
        for seed in range(20):
            sides = np.exp(np.random.default_rng(seed).uniform(np.log(8), np.log(96), (16 * ranks, 2))).round()
            costs = sides.prod(axis=1)
            by_count, places = np.repeat(np.arange(ranks), dist_sort(counts)[1]), destinations(costs, counts)
            over = [
                np.bincount(each, costs).max() / max(costs.sum() / ranks, costs.max()) - 1
                for each in (homes, by_count, places)
            ]
            rows.append([*over, costs[places != homes].sum() / costs.sum()])
        means = [f"{share:.1%}" for share in np.mean(rows, axis=0)]
        ours, sort = median_times(partial(destinations, costs, counts), partial(np.argsort, costs), rounds=20)
        yield ranks, *means[:3], f"{np.max(rows, axis=0)[2]:.1%}", means[3], f"{ours / sort:.1f} ×"


def exchange():
    yield "images on the two ranks", "unwrapped, s", "`Balanced`, s", "speed-up"
    for split, turns in zip(SPLITS, json.loads(on_two_ranks(__file__)), strict=True):
        plain, balanced = np.transpose(turns[1:])  # DDP builds its buckets in the first
        yield f"{split[0]} and {split[1]}", spread(plain), spread(balanced), spread(plain / balanced)


def _time_steps():
    import torch
    import torch.distributed as dist
    from transformers import AutoModel

    from evenbatch.distributed import Balanced

    dist.init_process_group("gloo")
    encoders = AutoModel.from_pretrained(MODEL), Balanced(AutoModel.from_pretrained(MODEL))
    models = [torch.nn.parallel.DistributedDataParallel(encoder, find_unused_parameters=True) for encoder in encoders]

    def step(model, images):
        dist.barrier()
        start = time.perf_counter()
        model(images).pooler_output.square().sum().backward()
        return time.perf_counter() - start

    batches = [torch.randn(split[dist.get_rank()], 3, 224, 224) for split in SPLITS]
    times = [[[step(model, images) for model in models] for _ in range(amount(6, 2))] for images in batches]
    if dist.get_rank() == 0:
        print(json.dumps(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    _time_steps()
