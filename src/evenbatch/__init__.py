"""Uneven data in, even batches out."""

from evenbatch.planning import Cost, Plan, Rows, Stats, pack, plan
from evenbatch.sampler import BatchSampler, Step

__all__ = ["BatchSampler", "Cost", "Plan", "Rows", "Stats", "Step", "pack", "plan"]
__version__ = "0.1.0"
