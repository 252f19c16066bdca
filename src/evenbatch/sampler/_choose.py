"""Choose the sampler for a dataset that can be indexed."""

from collections.abc import Mapping
from typing import Any

from evenbatch._support.types import Budget
from evenbatch.sampler._index_sampler import IndexSampler
from evenbatch.sampler.epoch import BatchSampler
from evenbatch.sampler.mixture import MixtureSampler

# The options that only one kind takes, each with the value that asks for nothing.
_OF_MIXTURES = {"weights": None, "by": "size", "window": None, "max_passes": None}
_OF_EPOCHS = {"epoch": 0, "shuffle": True, "buckets": None, "context_parallel": 1}


def sampler_for(sizes: Any, budget: Budget = None, **options: Any) -> IndexSampler[Any]:
    """A dict of sizes makes a mixture. Anything else makes epochs, which only `set_epoch` then changes."""
    if isinstance(sizes, Mapping):
        if options.get("steps") is None:
            raise ValueError("A mixture has no epochs. Pass steps=, the length of the run.")
        remedy = "is for one dataset, and a mixture does not take it. Leave it out, or pass sizes as one list."
        return MixtureSampler(sizes, budget, **_without(_OF_EPOCHS, options, remedy))
    remedy = "needs the sources. Pass sizes as a dict, with each source's name and its sizes."
    sampler = BatchSampler(sizes, budget, **_without(_OF_MIXTURES | {"steps": None}, options, remedy))
    sampler.set_epoch(sampler.epoch)
    return sampler


def _without(unused: Mapping[str, Any], options: Mapping[str, Any], remedy: str) -> dict[str, Any]:
    for name, default in unused.items():
        value = options.get(name)
        if value is not None and (default is None or value != default):
            raise ValueError(f"{name} {remedy}")
    return {name: value for name, value in options.items() if name not in unused}
