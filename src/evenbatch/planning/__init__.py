"""Decide a whole epoch from the sizes alone. Start reading at `_planner.py`."""

from evenbatch.planning._cost import Cost
from evenbatch.planning._one_step import plan_step
from evenbatch.planning._plan import Plan, Rows
from evenbatch.planning._planner import pack, plan
from evenbatch.planning._stats import Stats

__all__ = ["Cost", "Plan", "Rows", "Stats", "pack", "plan", "plan_step"]
