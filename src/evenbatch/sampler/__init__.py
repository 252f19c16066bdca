"""Serve each rank its batches, and save the position.

Start at `_batch_sampler.py` for an epoch, `_mixture.py` for a mixture, `_stream.py` for a stream, or `_map.py`.
"""

from evenbatch.sampler._batch_sampler import BatchSampler
from evenbatch.sampler._chunks import Chunks
from evenbatch.sampler._map import map
from evenbatch.sampler._mixture import MixtureSampler, Served
from evenbatch.sampler._steps import Step
from evenbatch.sampler._stream import Stream

__all__ = ["BatchSampler", "Chunks", "MixtureSampler", "Served", "Step", "Stream", "map"]
