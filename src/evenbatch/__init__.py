"""Uneven data in, even batches out."""

from evenbatch.planning import Cost, Plan, Rows, Stats, pack, plan, plan_step
from evenbatch.sampler import BatchSampler, Chunks, MixtureSampler, Served, Shards, Step, Stream, map

__all__ = [
    "BatchSampler",
    "Chunks",
    "Cost",
    "MixtureSampler",
    "Plan",
    "Rows",
    "Served",
    "Shards",
    "Stats",
    "Step",
    "Stream",
    "map",
    "pack",
    "plan",
    "plan_step",
]
__version__ = "0.2.0"
