"""Serve iterables, whose sizes are not known beforehand.

`_reader.py` reads ahead, `_selection.py` chooses a window's samples, `_planner.py` plans them in step with the other
ranks, and `_stream.py` keeps the position.
"""

from evenbatch.sampler.stream._fingerprint import fingerprint, same_samples
from evenbatch.sampler.stream._iterables import resumes_exactly, tell_epoch, workers_of
from evenbatch.sampler.stream._reader import MOST_WINDOW, Reader, check_arguments, check_iterable
from evenbatch.sampler.stream._stream import Stream, position_of

__all__ = [
    "MOST_WINDOW",
    "Reader",
    "Stream",
    "check_arguments",
    "check_iterable",
    "fingerprint",
    "position_of",
    "resumes_exactly",
    "same_samples",
    "tell_epoch",
    "workers_of",
]
