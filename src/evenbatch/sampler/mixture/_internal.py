"""What the rest of `sampler/` needs of this package."""

from evenbatch.sampler.mixture._passes import MaxPasses
from evenbatch.sampler.mixture._sampler import MixtureSampler, first_steps
