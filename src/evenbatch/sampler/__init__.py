"""Serve each rank its batches, and save the position.

`_interface.py` is what every sampler offers. `epoch/`, `mixture/` and `stream/` each implement it, the first two
through `_index_sampler.py`. All of them write their states with `_codec.py`.
"""

from evenbatch.sampler._chunks import Chunks
from evenbatch.sampler._interface import Served
from evenbatch.sampler._map import map
from evenbatch.sampler._steps import Step
from evenbatch.sampler.epoch._internal import BatchSampler
from evenbatch.sampler.mixture._internal import MixtureSampler
from evenbatch.sampler.stream._internal import Shards, Stream

__all__ = ["BatchSampler", "Chunks", "MixtureSampler", "Served", "Shards", "Step", "Stream", "map"]
