"""The peers, each called as its own documentation suggests."""

import warnings

import lightbinpack
import numpy as np
from lhotse import CutSet, MonoCut
from lhotse.dataset.sampling import DynamicBucketingSampler

# The cuts are held in memory on purpose, so that Lhotse's time includes no reading.
warnings.filterwarnings("ignore", "You are using DynamicBucketingSampler with an eagerly read CutSet")


def cuts_of(durations):
    return CutSet.from_cuts(MonoCut(str(number), 0, duration, 0) for number, duration in enumerate(durations.tolist()))


def lhotse_sampler(cuts, budget, rank, ranks, epoch=0):
    options = {"num_buckets": 30, "shuffle": True, "world_size": ranks, "rank": rank}
    sampler = DynamicBucketingSampler(cuts, max_duration=budget, **options)
    sampler.set_epoch(epoch)
    return sampler


def lhotse_steps(durations, budget, ranks, epoch):
    def indices(batch):
        return np.array([int(cut.id.split("_")[0]) for cut in batch])  # a repeated cut gets a suffix

    cuts = cuts_of(durations)
    return list(
        zip(*(map(indices, lhotse_sampler(cuts, budget, rank, ranks, epoch)) for rank in range(ranks)), strict=True)
    )


def ogbfd_steps(sizes, budget, ranks):
    return [[np.array(batch, int) for batch in step] for step in lightbinpack.ogbfd(sizes.tolist(), budget, ranks)]


def shuffled_steps(samples, batch_size, ranks):
    """Fixed-size batches of a plain shuffle, as `DistributedSampler` gives them."""
    batches = np.split(np.random.default_rng(0).permutation(samples), range(batch_size, samples, batch_size))
    return [batches[start : start + ranks] for start in range(0, len(batches), ranks)]
