"""Runs under torchrun for test_ranks.py: `sampler_script.py JOB FOLDER [SETTINGS]`. Each rank writes its result."""

import json
import os
import sys
from datetime import timedelta
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import evenbatch as eb

SIZES = np.random.default_rng(0).integers(1, 100, 1501)


def join():
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))


def train(folder, stop, **options):
    """Take `stop` more steps of two epochs. A rank that ran out early would leave the others in the all-reduce."""
    sampler = eb.BatchSampler(SIZES, **options)
    join()
    loader = DataLoader(range(len(SIZES)), batch_sampler=sampler, collate_fn=list, num_workers=2)
    if (folder / "state.pt").exists():
        sampler.load_state_dict(torch.load(folder / "state.pt", weights_only=True))

    def steps():
        for epoch in range(sampler.epoch, 2):
            sampler.set_epoch(epoch)
            for step in sampler.steps(loader):
                dist.all_reduce(torch.ones(1))
                yield epoch, step.batches

    served = list(islice(steps(), stop))
    if dist.get_rank() == 0:
        torch.save(sampler.state_dict(), folder / "state.pt")
    return {"served": served, "state": sampler.state_dict()}


def mistakes(folder):
    def outcome(sampler):
        try:
            return [step.batches[0] for step in sampler.steps(sampler)]
        except RuntimeError as error:
            return str(error)

    rank = os.environ.pop("RANK")
    early = eb.BatchSampler(SIZES, 400)  # as under a launcher that sets no variables
    os.environ["RANK"], rank = rank, int(rank)
    join()
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    moved = eb.BatchSampler(SIZES, 400)
    moved.load_state_dict(moved.state_dict(consumed=int(rank == 0)))
    return {
        "early": outcome(early),
        "own seed": outcome(eb.BatchSampler(SIZES, 400, seed=rank)),
        "own epoch": outcome(eb.BatchSampler(SIZES, 400, epoch=int(rank == 3))),
        "own position": outcome(moved),
        "one rank": outcome(eb.BatchSampler(SIZES, 400, rank=0, ranks=4)),
        "group": outcome(eb.BatchSampler(SIZES, 400, group=groups[rank % 2])),
        "named ranks": outcome(eb.BatchSampler(SIZES, 400, rank=rank // 2, ranks=2)),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    result = {"train": train, "mistakes": mistakes}[sys.argv[1]](folder, **json.loads(sys.argv[3]))
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()
