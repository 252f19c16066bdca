"""Serve iterables, whose sizes are not known beforehand.

`_reader.py` reads ahead, `_selection.py` chooses a window's samples, `_planner.py` plans them in step with the other
ranks, and `_stream.py` keeps the position. For `Shards`, `_parts.py` deals them and `_lanes.py` reads them.
"""

from evenbatch.sampler.stream._fingerprint import fingerprint, same_samples
from evenbatch.sampler.stream._iterables import resumes_exactly, tell_epoch, worker_options, workers_of
from evenbatch.sampler.stream._lanes import unchanged
from evenbatch.sampler.stream._reader import MOST_WINDOW, Reader, check_arguments, check_iterable
from evenbatch.sampler.stream._shards import Shards, shards_of_datasets_stream
from evenbatch.sampler.stream._stream import Stream, position_of

__all__ = [
    "MOST_WINDOW",
    "Reader",
    "Shards",
    "Stream",
    "check_arguments",
    "check_iterable",
    "fingerprint",
    "position_of",
    "resumes_exactly",
    "same_samples",
    "shards_of_datasets_stream",
    "tell_epoch",
    "unchanged",
    "worker_options",
    "workers_of",
]
