"""A trainer's training set, as a plan needs it: measured, cut to the context, and with a mixture's sources in turn."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.types import Ints
from evenbatch._support.wrappers import unwrapped
from evenbatch.distributed._internal import gathered, raise_on_all_ranks
from evenbatch.integrations._loader_checks import is_iterable
from evenbatch.integrations._size_check import spread
from evenbatch.integrations.transformers._media import (
    check_pairs_run_every_tower,
    filler_candidates,
    has_media,
    media_sizes,
    stream_measure,
)
from evenbatch.integrations.transformers._options import AttachOptions
from evenbatch.integrations.transformers._pairs import on_pairs, pair_sizes, truncates_to
from evenbatch.integrations.transformers._sizes import Measure, end_to_end, measured, source_indices
from evenbatch.sampler import Chunks

_log = logging.getLogger("evenbatch")
_MANY_TRUNCATED = 0.01  # of the samples
_REREAD = 32  # first samples of a stream, to see that reading them used none up
_SEARCHED = 64  # samples, for one with each kind of media


@dataclass(frozen=True, eq=False)
class TrainingSet:
    original: Any  # the trainer's `train_dataset`
    dataset: Any  # what the plan's indices point into
    sizes: Any  # an array, a mixture's dict of those, or a stream's function
    buckets: Any = None
    tower_sizes: Ints | None = None  # of each sample's tokens, those that stand for images or audio

    def flat_sizes(self) -> NDArray[Any]:
        """One for each sample of a `dataset` that can be indexed."""
        is_mixture = isinstance(self.sizes, Mapping)
        return np.concatenate(list(self.sizes.values())) if is_mixture else np.asarray(self.sizes)

    def first_samples(self, count: int) -> list[Any]:
        """Of a stream, as the first rank reads it. Every process must call it."""
        sources = list(self.dataset.values()) if isinstance(self.dataset, Mapping) else [self.dataset]
        each = count // len(sources) + 1
        by_source = raise_on_all_ranks(lambda: [self._first_of(source, each) for source in sources])
        return [sample for samples in gathered(by_source)[0] for sample in samples]

    def _first_of(self, source: Any, count: int) -> list[Any]:
        source = copy.deepcopy(source) if hasattr(source, "state_dict") else source  # reading would move its state
        samples = list(islice(source, count))
        again = islice(source, min(_REREAD, len(samples)))
        if not np.array_equal(list(map(self.sizes, again)), list(map(self.sizes, samples[:_REREAD]))):
            raise ValueError(
                "attach has to look at the stream's first samples, and it does not begin with them again. Seed its "
                "shuffle, and have each loop over it start anew."
            )
        return samples

    def samples_of_each_medium(self) -> list[Any]:
        """Some samples, among which should be a short one with each of images, audio and video."""
        if is_iterable(self.dataset):
            return self.first_samples(_SEARCHED)
        sizes = None if self.tower_sizes is None else np.stack([self.flat_sizes(), self.tower_sizes], axis=1)
        indices = {*filler_candidates(self.dataset, sizes), *spread(len(self.dataset), _SEARCHED)}
        return [self.dataset[index] for index in sorted(indices)]


def training_set_of(trainer: Any, plain_loader: Any, options: AttachOptions) -> TrainingSet:
    """Sizes and sources are read from `train_dataset`. The plain loader's lacks the columns that the model ignores."""
    original, buckets = trainer.train_dataset, options.plan.get("buckets")
    if options.sources is not None and (is_iterable(original) or isinstance(options.sizes, Mapping)):
        raise ValueError("sources needs a training set that can be indexed, and takes the place of a dict of sizes.")
    if is_iterable(original):
        size = options.sizes
        if size is None:
            size = options.plan.get("size") or stream_measure(trainer, plain_loader)
        return TrainingSet(original, _streamed_chunks(original, options.context), size)
    check_pairs_run_every_tower(trainer)
    show_progress = trainer.is_local_process_zero() and not trainer.args.disable_tqdm
    if options.sizes is None and has_media(trainer):
        sizes, tower_sizes = media_sizes(trainer, plain_loader, options.packed, show_progress).T
        data = TrainingSet(original, plain_loader.dataset, sizes, buckets, tower_sizes if tower_sizes.any() else None)
    else:
        sizes = _sizes(trainer, plain_loader, options, show_progress)
        data = TrainingSet(original, plain_loader.dataset, sizes, buckets)
    if options.sources is None and options.context is None:
        return data
    if (count := len(data.flat_sizes())) != len(original):
        raise ValueError(f"There are {count:,} sizes for {len(original):,} samples. Give each sample a size.")
    sources = None if options.sources is None else source_indices(original, options.sources, show_progress)
    if options.context is not None:
        data, sources = _in_chunks(data, sources or _sources_in(data.sizes), options.context)
    if sources is None:
        return data
    sizes = data.flat_sizes()
    by_source = {name: sizes[indices] for name, indices in sources.items()}
    tower_sizes = None if data.tower_sizes is None else data.tower_sizes[np.concatenate(list(sources.values()))]
    return replace(data, dataset=end_to_end(data.dataset, sources), sizes=by_source, tower_sizes=tower_sizes)


def _sizes(trainer: Any, plain_loader: Any, options: AttachOptions, show_progress: bool) -> Any:
    if callable(options.sizes):
        return measured(trainer.train_dataset, options.sizes, show_progress)
    if options.sizes is not None:
        return options.sizes
    if on_pairs(trainer):
        return pair_sizes(trainer, plain_loader, options.packed, show_progress)
    sizes = measured(trainer.train_dataset, Measure.of(unwrapped(trainer.model)), show_progress)
    if (limit := truncates_to(trainer)) and (truncated := int((sizes == limit).sum())) > _MANY_TRUNCATED * len(sizes):
        _log.warning(
            f"{truncated:,} of the {len(sizes):,} samples end at the trainer's max_length of {limit:,}, and it drops "
            f"what follows. To train on all of a document, set max_length=None, and pass context={limit} to attach."
        )
    return sizes


def _sources_in(sizes: Any) -> dict[str, Ints] | None:
    """Each source's samples, if a dict of sizes has laid them end to end."""
    if not isinstance(sizes, Mapping):
        return None
    ends = np.cumsum([len(source) for source in sizes.values()])
    return dict(zip(sizes, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))


def _in_chunks(
    data: TrainingSet, sources: Mapping[str, Ints] | None, context: int
) -> tuple[TrainingSet, dict[str, Ints] | None]:
    """A chunk has its document's bucket and source."""
    chunks, buckets = Chunks(data.dataset, context, sizes=data.flat_sizes()), data.buckets
    if buckets is not None and len(buckets) != len(data.dataset):
        raise ValueError(f"There are {len(buckets):,} buckets for {len(data.dataset):,} samples. Give each a bucket.")
    if buckets is not None:
        buckets = [buckets[document] for document in chunks.documents.tolist()]
    chunked = TrainingSet(data.original, chunks, chunks.sizes, buckets)
    if sources is None:
        return chunked, None
    return chunked, {name: np.flatnonzero(np.isin(chunks.documents, indices)) for name, indices in sources.items()}


def _streamed_chunks(stream: Any, context: int | None) -> Any:
    if context is None:
        return stream
    if isinstance(stream, Mapping):
        return {name: Chunks(source, context) for name, source in stream.items()}
    return Chunks(stream, context)
