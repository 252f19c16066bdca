"""Uneven data in, even batches out."""

from evenbatch.planning import Cost, Plan, Rows, Stats, pack, plan

__all__ = ["Cost", "Plan", "Rows", "Stats", "pack", "plan"]
__version__ = "0.1.0"
