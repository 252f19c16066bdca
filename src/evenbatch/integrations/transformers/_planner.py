"""Make a trainer's loader: take the plan's options from its model, its collator and its arguments."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from evenbatch._support.types import Budget
from evenbatch._support.wrappers import unwrapped
from evenbatch.integrations._loader import Loader, kind_of, with_fixed
from evenbatch.integrations.transformers._checks import check_trainer
from evenbatch.integrations.transformers._flatten import Flattened
from evenbatch.integrations.transformers._isolation import trying_collator
from evenbatch.integrations.transformers._old_sizes import CORRECTED, for_sizes, old_stream_size
from evenbatch.integrations.transformers._options import AttachOptions
from evenbatch.integrations.transformers._pairs import on_pairs, unpad_models
from evenbatch.integrations.transformers._positions import check_positions, most_positions
from evenbatch.integrations.transformers._ranks import DataParallel
from evenbatch.integrations.transformers._sizes import Measure
from evenbatch.integrations.transformers._trainer_loader import TrainerLoader
from evenbatch.integrations.transformers._training_set import TrainingSet, training_set_of
from evenbatch.planning import Cost
from evenbatch.tensors import padding_free
from evenbatch.tensors._internal import is_causal, takes_flat_rows
from evenbatch.training._internal import default_cost


class Planner:
    """A training set is measured once, however often the trainer asks for a loader."""

    def __init__(self, trainer: Any, options: AttachOptions, plain_loader: Callable[[], Any]) -> None:
        self._trainer, self._options, self._plain_loader = trainer, options, plain_loader
        self._training_set: TrainingSet | None = None

    def loader(self) -> TrainerLoader:
        return self._loader(self._measured())

    def resumed(self, state: Mapping[str, Any]) -> TrainerLoader:
        """The loader at a checkpoint's position."""
        data = self._measured()
        if isinstance(data.sizes, Measure) and CORRECTED not in state:
            data = replace(data, sizes=old_stream_size)
        served = self._loader(data)
        if served.loader.kind == "epoch" and self._options.sizes is None:
            state = for_sizes(state, data.original, data.sizes)
        served.loader.load_state_dict(state)
        return served

    def _measured(self) -> TrainingSet:
        check_trainer(self._trainer, self._options)
        if self._training_set is None or self._training_set.original is not self._trainer.train_dataset:
            self._training_set = training_set_of(self._trainer, self._plain_loader(), self._options)
        return self._training_set

    def _loader(self, data: TrainingSet) -> TrainerLoader:
        trainer, args, plain = self._trainer, self._trainer.args, self._plain_loader()
        kind, parallel = kind_of(data.dataset, data.sizes), DataParallel.of(trainer)
        if kind != "epoch" and args.max_steps <= 0:
            raise ValueError(
                "A mixture or a stream has no length of its own. Set max_steps in the trainer's arguments."
            )
        budget = self._budget_for(data.sizes)
        options = self._default_options([budget] if kind == "stream" else _any_source(data.sizes))
        options |= self._options.plan
        if kind == "mixture":
            options = with_fixed(options, "trainer", {"steps": args.max_steps})
        make = partial(
            Loader,
            plain,
            data.sizes,
            budget,
            options,
            "trainer",
            rank=parallel.rank,
            ranks=parallel.ranks,
            accumulate=args.gradient_accumulation_steps,
            dataset=data.dataset,
            check_sizes=not (on_pairs(trainer) and self._options.packed),  # a shared prompt is in the batch twice
        )
        served = TrainerLoader(make, self._collator(plain.collate_fn), options | {"budget": budget}, data.sizes)
        if kind == "epoch":
            self._check_longest(served, np.asarray(data.sizes))
        return served

    def _budget_for(self, sizes: Any) -> Budget:
        """An encoder-decoder is measured in two dimensions, and one number is the budget of both."""
        budget = self._options.budget
        if budget is None or np.ndim(budget):
            return budget
        if not Measure.of(unwrapped(self._trainer.model)).with_labels:
            return budget
        in_two = isinstance(sizes, Measure) if callable(sizes) else np.shape(_any_source(sizes))[1:] == (2,)
        return (budget, budget) if in_two else budget

    def _default_options(self, like_sizes: Any) -> dict[str, Any]:
        trainer, args = self._trainer, self._trainer.args
        rows = 2 if on_pairs(trainer) and not self._options.packed else 1  # a padded pair is two rows of half its size
        cost = default_cost(trainer.model, like_sizes)
        multiple = None if self._options.packed else getattr(trainer.data_collator, "pad_to_multiple_of", None)
        return {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "cost": cost and Cost(quadratic=cost.quadratic / rows),
            "multiple_of": rows * multiple if multiple else 1,
            "empty": "filler",
        }

    def _collator(self, collate: Any) -> Any:
        """For the packed layout, the model is made ready for it too."""
        model = unwrapped(self._trainer.model)
        if not self._options.packed:
            return collate
        if on_pairs(self._trainer):
            unpad_models(self._trainer)
            return collate
        if not takes_flat_rows(model):
            padding_free(model)
        return Flattened(collate, is_causal(model), int(np.ravel(self._options.plan.get("multiple_of", 1))[0]))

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
