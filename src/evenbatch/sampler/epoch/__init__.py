"""Serve one dataset, an epoch at a time. `_schedule.py` holds an epoch's plan, and `_state.py` the saved position."""

from evenbatch.sampler.epoch._sampler import BatchSampler
from evenbatch.sampler.epoch._state import sizes_hash, with_fingerprint

__all__ = ["BatchSampler", "sizes_hash", "with_fingerprint"]
