"""Uneven data in, even batches out."""

from evenbatch.planning import Cost, Plan, Rows, Stats, pack, plan, plan_step
from evenbatch.sampler import BatchSampler, Step

__all__ = ["BatchSampler", "Cost", "Plan", "Rows", "Stats", "Step", "pack", "plan", "plan_step"]
__version__ = "0.1.0"
