"""The options that each kind of sampler does not take."""

from evenbatch._support.foreign_options import ForeignOptions

NOT_FOR_EPOCHS = ForeignOptions(
    {"weights": None, "by": "size", "window": None, "max_passes": None, "steps": None},
    "needs the sources. Pass sizes as a dict, with each source's name and its sizes.",
)
NOT_FOR_MIXTURES = ForeignOptions(
    {"epoch": 0, "shuffle": True, "buckets": None, "context_parallel": 1},
    "is for one dataset, and a mixture does not take it. Leave it out, or join the sources into one dataset.",
)
NOT_FOR_STREAMS = ForeignOptions(
    {"buckets": None, "context_parallel": 1, "max_passes": None},
    "needs the sizes beforehand, and a stream has none. Leave it out, or train on a dataset that can be indexed.",
)
