"""Choose the sampler for a dataset that can be indexed."""

from collections.abc import Mapping
from typing import Any

from evenbatch._support.types import Budget
from evenbatch.sampler._foreign_options import NOT_FOR_EPOCHS
from evenbatch.sampler._index_sampler import IndexSampler
from evenbatch.sampler.epoch._internal import BatchSampler
from evenbatch.sampler.mixture._internal import MixtureSampler


def sampler_for(sizes: Any, budget: Budget = None, **options: Any) -> IndexSampler[Any]:
    """A dict of sizes makes a mixture. Anything else makes epochs, which only `set_epoch` then changes."""
    if isinstance(sizes, Mapping):
        if options.get("steps") is None:
            raise ValueError("A mixture has no epochs. Pass steps=, the length of the run.")
        return MixtureSampler(sizes, budget, **options)
    sampler = BatchSampler(sizes, budget, **NOT_FOR_EPOCHS.removed_from(options))
    sampler.set_epoch(sampler.epoch)
    return sampler
