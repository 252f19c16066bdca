"""Serve several datasets by weight. `_mixer.py` draws and plans a window, and `_schedule.py` joins the windows."""

from evenbatch.sampler.mixture._passes import MaxPasses
from evenbatch.sampler.mixture._sampler import MixtureSampler, first_steps

__all__ = ["MaxPasses", "MixtureSampler", "first_steps"]
