"""What the rest of `sampler/` needs of this package."""

from evenbatch.sampler.epoch._sampler import BatchSampler
from evenbatch.sampler.epoch._state import sizes_hash, with_fingerprint
