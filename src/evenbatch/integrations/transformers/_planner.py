"""Make a trainer's loader: measure its training set, and take the plan's options from its model and its arguments."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evenbatch._support.types import Budget, Ints
from evenbatch._support.wrappers import unwrapped
from evenbatch.integrations._loader import Loader, Sizes, with_fixed
from evenbatch.integrations._loader_checks import is_iterable
from evenbatch.integrations.transformers._checks import check_trainer
from evenbatch.integrations.transformers._flatten import Flattened, shifts_labels
from evenbatch.integrations.transformers._isolation import trying_collator
from evenbatch.integrations.transformers._old_sizes import CORRECTED, for_sizes, old_stream_size
from evenbatch.integrations.transformers._pairs import on_pairs, pair_sizes, unpad_models
from evenbatch.integrations.transformers._positions import check_positions, most_positions
from evenbatch.integrations.transformers._sizes import Measure, end_to_end, measured, source_indices
from evenbatch.integrations.transformers._trainer_loader import TrainerLoader
from evenbatch.planning import Cost
from evenbatch.tensors import padding_free
from evenbatch.tensors._internal import is_installed
from evenbatch.training._internal import default_cost


@dataclass(frozen=True, eq=False)
class _Measured:
    dataset: Any
    sizes: Any  # an array, a mixture's dict of those, or a stream's function
    sources: Mapping[str, Ints] | None = None  # each one's samples, where a column names them


class Planner:
    """Holds the arguments of `attach`. A training set is measured once, however often the trainer asks for a loader."""

    def __init__(
        self, trainer: Any, budget: Budget, sizes: Sizes, sources: str | None, options: Mapping[str, Any]
    ) -> None:
        self._trainer, self._budget, self._sizes, self._sources = trainer, budget, sizes, sources
        self._options, layout = options, options.get("layout", "padded")
        self._packed = (layout if isinstance(layout, str) else layout[0]) == "packed"
        self._measured: _Measured | None = None

    def loader(self, plain_loader: Callable[[], Any]) -> TrainerLoader:
        check_trainer(self._trainer, self._packed, self._options)
        plain = plain_loader()
        if self._measured is None or self._measured.dataset is not self._trainer.train_dataset:
            self._measured = self._measure(plain)
        return self._loader(plain, self._measured)

    def resumed(
        self, served: TrainerLoader, plain_loader: Callable[[], Any], state: Mapping[str, Any]
    ) -> TrainerLoader:
        """The loader at a checkpoint's position."""
        measure, kind = self._measured, served.loader.kind
        if measure is not None and kind == "stream" and isinstance(measure.sizes, Measure) and CORRECTED not in state:
            served = self._loader(plain_loader(), replace(measure, sizes=old_stream_size))
        elif measure is not None and kind == "epoch" and self._sizes is None:
            state = for_sizes(state, measure.dataset, measure.sizes)
        served.loader.load_state_dict(state)
        return served

    def _measure(self, plain: Any) -> _Measured:
        trainer, dataset, sizes = self._trainer, self._trainer.train_dataset, self._sizes
        measure = Measure.of(unwrapped(trainer.model))
        if self._sources is not None and (is_iterable(dataset) or isinstance(sizes, Mapping)):
            raise ValueError(
                "sources needs a training set that can be indexed, and takes the place of a dict of sizes."
            )
        if is_iterable(dataset):
            return _Measured(dataset, self._options.get("size", measure) if sizes is None else sizes)
        show_progress = trainer.is_local_process_zero() and not trainer.args.disable_tqdm
        if sizes is None and on_pairs(trainer):
            sizes = pair_sizes(trainer, plain, self._packed, show_progress)
        elif sizes is None or callable(sizes):
            sizes = measured(dataset, sizes or measure, show_progress)
        if self._sources is None:
            return _Measured(dataset, sizes)
        if len(sizes) != len(dataset):
            raise ValueError(f"There are {len(sizes):,} sizes for {len(dataset):,} samples. Give each sample a size.")
        sources, table = source_indices(dataset, self._sources, show_progress), np.asarray(sizes)
        return _Measured(dataset, {name: table[indices] for name, indices in sources.items()}, sources)

    def _loader(self, plain: Any, measure: _Measured) -> TrainerLoader:
        trainer, args, sizes = self._trainer, self._trainer.args, measure.sizes
        streaming, pairs = is_iterable(measure.dataset), on_pairs(trainer)
        if (streaming or isinstance(sizes, Mapping)) and args.max_steps <= 0:
            raise ValueError(
                "A mixture or a stream has no length of its own. Set max_steps in the trainer's arguments."
            )
        budget = self._budget_for(sizes)
        options = self._default_options([budget] if streaming else _any_source(sizes)) | self._options
        if isinstance(sizes, Mapping):
            options = with_fixed(options, "trainer", {"steps": args.max_steps})
        dataset = measure.dataset if streaming else plain.dataset
        if measure.sources:
            dataset = end_to_end(dataset, measure.sources)
        place = {"rank": args.process_index, "ranks": args.world_size, "accumulate": args.gradient_accumulation_steps}

        def make(collate: Callable[..., Any]) -> Loader:
            check_sizes = not (pairs and self._packed)  # a pair's prompt is computed once, and is in the batch twice
            return Loader(
                plain,
                sizes,
                budget,
                options,
                "trainer",
                **place,
                dataset=dataset,
                collate=collate,
                check_sizes=check_sizes,
            )

        collate = self._collator(plain.collate_fn, options)
        served = TrainerLoader(make, collate, options | {"budget": budget}, sizes)
        if not streaming and not isinstance(sizes, Mapping):
            self._check_longest(served, np.asarray(sizes))
        return served

    def _budget_for(self, sizes: Any) -> Budget:
        """An encoder-decoder is measured in two dimensions, and one number is the budget of both."""
        if self._budget is None or np.ndim(self._budget):
            return self._budget
        if not Measure.of(unwrapped(self._trainer.model)).with_labels:
            return self._budget
        in_two = isinstance(sizes, Measure) if callable(sizes) else np.shape(_any_source(sizes))[1:] == (2,)
        return (self._budget, self._budget) if in_two else self._budget  # type: ignore[return-value]

    def _default_options(self, like_sizes: Any) -> dict[str, Any]:
        trainer, args = self._trainer, self._trainer.args
        rows = 2 if on_pairs(trainer) and not self._packed else 1  # a padded pair is two rows of half its size
        cost = default_cost(trainer.model, like_sizes)
        multiple = None if self._packed else getattr(trainer.data_collator, "pad_to_multiple_of", None)
        return {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "cost": cost and Cost(quadratic=cost.quadratic / rows),
            "multiple_of": rows * multiple if multiple else 1,
            "empty": "filler",
        }

    def _collator(self, collate: Any, options: Mapping[str, Any]) -> Any:
        """For the packed layout, the model is made ready for it too."""
        model = unwrapped(self._trainer.model)
        if not self._packed:
            return collate
        if on_pairs(self._trainer):
            unpad_models(self._trainer)
            return collate
        if not is_installed(model):
            padding_free(model)
        return Flattened(collate, shifts_labels(model), int(np.ravel(options["multiple_of"])[0]))

    def _check_longest(self, served: TrainerLoader, sizes: Any) -> None:
        """Now, and not hours into the run. The collator has the last word, since it may cut the sample."""
        limit, planned = most_positions(unwrapped(self._trainer.model)), served.loader.sampler.plan.indices
        lengths = sizes.reshape(len(sizes), -1)[planned, 0]
        if lengths.max() > limit:
            longest = int(planned[lengths.argmax()])
            with trying_collator(self._trainer):
                batch = served.collate([copy.copy(served.dataset[longest])])
            check_positions(batch, limit, f"Sample {longest:,}")


def _any_source(sizes: Any) -> Any:
    return next(iter(sizes.values()), []) if isinstance(sizes, Mapping) else sizes
