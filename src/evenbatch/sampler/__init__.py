"""Serve each rank its batches, and save the position. Start reading at `_batch_sampler.py`."""

from evenbatch.sampler._batch_sampler import BatchSampler, Step

__all__ = ["BatchSampler", "Step"]
