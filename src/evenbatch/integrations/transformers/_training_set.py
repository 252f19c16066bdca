"""A trainer's training set, as a plan needs it: with its sizes, and with a mixture's sources one after another."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from evenbatch._support.wrappers import unwrapped
from evenbatch.integrations._loader_checks import is_iterable
from evenbatch.integrations.transformers._options import AttachOptions
from evenbatch.integrations.transformers._pairs import on_pairs, pair_sizes
from evenbatch.integrations.transformers._sizes import Measure, end_to_end, measured, source_indices


@dataclass(frozen=True, eq=False)
class TrainingSet:
    original: Any  # the trainer's `train_dataset`
    dataset: Any  # what the plan's indices point into
    sizes: Any  # an array, a mixture's dict of those, or a stream's function


def training_set_of(trainer: Any, plain_loader: Any, options: AttachOptions) -> TrainingSet:
    """Sizes and sources are read from `train_dataset`. The plain loader's lacks the columns that the model ignores."""
    original, sizes = trainer.train_dataset, options.sizes
    measure = Measure.of(unwrapped(trainer.model))
    if options.sources is not None and (is_iterable(original) or isinstance(sizes, Mapping)):
        raise ValueError("sources needs a training set that can be indexed, and takes the place of a dict of sizes.")
    if is_iterable(original):
        return TrainingSet(original, original, options.plan.get("size", measure) if sizes is None else sizes)
    dataset = plain_loader.dataset
    show_progress = trainer.is_local_process_zero() and not trainer.args.disable_tqdm
    if sizes is None and on_pairs(trainer):
        sizes = pair_sizes(trainer, plain_loader, options.packed, show_progress)
    elif sizes is None or callable(sizes):
        sizes = measured(original, sizes or measure, show_progress)
    if options.sources is None:
        return TrainingSet(original, dataset, sizes)
    if len(sizes) != len(original):
        raise ValueError(f"There are {len(sizes):,} sizes for {len(original):,} samples. Give each sample a size.")
    sources, table = source_indices(original, options.sources, show_progress), np.asarray(sizes)
    by_source = {name: table[indices] for name, indices in sources.items()}
    return TrainingSet(original, end_to_end(dataset, sources), by_source)
