"""What the rest of `sampler/` needs of this package."""

from evenbatch.sampler.stream._fingerprint import fingerprint, same_samples
from evenbatch.sampler.stream._iterables import resumes_exactly, tell_epoch, worker_options, workers_of
from evenbatch.sampler.stream._lanes import unchanged
from evenbatch.sampler.stream._reader import MOST_WINDOW, Reader, check_arguments, check_iterable
from evenbatch.sampler.stream._shards import Shards, shards_of_datasets_stream
from evenbatch.sampler.stream._stream import Stream, position_of
