"""Make a trainer's loader: take the plan's options from its model, its collator and its arguments."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from evenbatch._support.types import Budget
from evenbatch._support.wrappers import unwrapped
from evenbatch.distributed._internal import check_only_text, prepare_to_split
from evenbatch.integrations._loader import Loader, kind_of, with_fixed
from evenbatch.integrations.transformers._accumulation import set_accumulation, users_accumulation
from evenbatch.integrations.transformers._checks import check_trainer
from evenbatch.integrations.transformers._flatten import Flattened
from evenbatch.integrations.transformers._isolation import trying_collator
from evenbatch.integrations.transformers._loss import TrainingStep
from evenbatch.integrations.transformers._media import WithEveryTower, needs_every_tower, tower_cost
from evenbatch.integrations.transformers._memory import budget_of
from evenbatch.integrations.transformers._old_sizes import CORRECTED, for_sizes, old_stream_size
from evenbatch.integrations.transformers._options import AttachOptions
from evenbatch.integrations.transformers._pairs import on_pairs, unpad_models
from evenbatch.integrations.transformers._positions import check_positions, most_positions
from evenbatch.integrations.transformers._ranks import DataParallel
from evenbatch.integrations.transformers._sizes import Measure
from evenbatch.integrations.transformers._trainer_loader import RUN, TrainerLoader
from evenbatch.integrations.transformers._training_set import TrainingSet, training_set_of
from evenbatch.planning import Cost
from evenbatch.planning._internal import run_options
from evenbatch.tensors import padding_free
from evenbatch.tensors._internal import is_causal, takes_flat_rows
from evenbatch.training._internal import default_cost

_SAME_BUDGET = 0.03  # Within this, a resume keeps the budget that was found before, and so the very same batches.


class Planner:
    """A training set is measured once, however often the trainer asks for a loader.

    Below, `run` is what a checkpoint says of its run's steps. It is None for a new run.
    """

    def __init__(self, trainer: Any, options: AttachOptions, plain_loader: Callable[[], Any]) -> None:
        self._trainer, self._options, self._plain_loader = trainer, options, plain_loader
        self._training_set: TrainingSet | None = None
        self._budget = options.budget

    @property
    def has_budget(self) -> bool:
        return not (self._options.finds_budget and self._budget is self._options.budget)

    def loader(self, run: Mapping[str, Any] | None = None) -> TrainerLoader:
        """It also sets the trainer's accumulation. Until a budget is found, it stands in with one sample a batch."""
        return self._loader(self._measured(), run)

    def resumed(self, saved: Mapping[str, Any]) -> TrainerLoader:
        """The loader at a checkpoint's position."""
        data, state = self._measured(), {name: value for name, value in saved.items() if name != RUN}
        if isinstance(data.sizes, Measure) and CORRECTED not in state:
            data = replace(data, sizes=old_stream_size)
        served = self._loader(data, saved.get(RUN, {}))
        is_measured = served.loader.kind == "epoch" and self._options.sizes is None
        served.loader.load_state_dict(for_sizes(state, data.original, data.sizes) if is_measured else state)
        return served

    def forget_budget(self) -> None:
        self._budget = self._options.budget

    def find_budget(self, training_step: TrainingStep, run: Mapping[str, Any] | None) -> None:
        """Gradients that are kept between a step's batches take room, so it matters whether the plan accumulates."""
        plan, found_before = self._options.plan, (run or {}).get("found_budget")
        may_accumulate = users_accumulation(self._trainer.args) > 1 or "step_budget" in plan or not self._options.packed
        for accumulates in (may_accumulate, True):
            self._budget = self._budget_from_memory(training_step, accumulates)
            if found_before and math.isclose(self._budget, found_before, rel_tol=_SAME_BUDGET):
                self._budget = found_before
            if accumulates or self.loader(run).loader.accumulate == 1:
                return

    def _budget_from_memory(self, training_step: TrainingStep, accumulates: bool) -> float:
        data, ranks = self._measured(), DataParallel.of(self._trainer).ranks
        options, most = self._plan_options(data), None
        if "step_budget" in options:
            most = np.ravel(options["step_budget"])[0] / ranks
        elif kind_of(data.dataset, data.sizes) == "epoch":  # one step, in which every batch has samples
            most = float(data.flat_sizes().sum()) / (ranks * options["accumulate"]) or None
        limits = {
            name: options[name] for name in ("layout", "max_samples", "multiple_of", "oversize") if name in options
        }
        collate = self._collator(self._running_every_tower(self._plain_loader().collate_fn, data))
        search = {"memory": self._options.memory, "most": most, "accumulates": accumulates}
        return budget_of(self._trainer, training_step, data, collate, **limits, **search)

    def _measured(self) -> TrainingSet:
        check_trainer(self._trainer, self._options)
        if self._training_set is None or self._training_set.original is not self._trainer.train_dataset:
            self._training_set = training_set_of(self._trainer, self._plain_loader(), self._options)
        return self._training_set

    def _loader(self, data: TrainingSet, run: Mapping[str, Any] | None) -> TrainerLoader:
        trainer, plain, options = self._trainer, self._plain_loader(), self._plan_options(data)
        sizes, collate = data.sizes, self._running_every_tower(plain.collate_fn, data)
        if self.has_budget and data.tower_sizes is not None and not isinstance(sizes, Mapping):
            sizes, options = np.stack([sizes, data.tower_sizes], axis=1), _with_towers(options, trainer.model)
        if self.has_budget:
            began = None if run is None else run.get("step_size", {})
            options, step_size = run_options(options, began, budget_found=self._options.finds_budget)
            run = {"step_size": step_size} | ({"found_budget": self._budget} if self._options.finds_budget else {})
        else:
            options |= {"budget": None, "step_budget": None, "max_samples": 1}
        # Either puts more into a batch than the plan has counted.
        shares_prompts = on_pairs(trainer) and self._options.packed
        adds_fillers = isinstance(collate, WithEveryTower) and bool(collate.fillers)
        make = partial(
            Loader,
            plain,
            sizes,
            options["budget"],
            {name: value for name, value in options.items() if name != "budget"},
            "trainer",
            **{name: options[name] for name in ("rank", "ranks", "accumulate")},
            dataset=data.dataset,
            check_sizes=not (shares_prompts or adds_fillers),
        )
        served = TrainerLoader(make, self._collator(collate), options, sizes, run)
        if self._options.splits:
            prepare_to_split(trainer.model, served.loader.sampler)
            with trying_collator(trainer):
                check_only_text(trainer.model, _single_samples(data, plain.collate_fn))
        if served.loader.kind == "epoch" and (self.has_budget or options.get("oversize") != "drop"):
            self._check_longest(served, data.flat_sizes())
        set_accumulation(trainer, served.loader.accumulate)
        return served

    def _plan_options(self, data: TrainingSet) -> dict[str, Any]:
        """The user's, over the defaults, with those that the trainer decides."""
        args, plan, parallel = self._trainer.args, self._options.plan, DataParallel.of(self._trainer)
        kind, budget = kind_of(data.dataset, data.sizes), self._budget_for(data.sizes, self._budget)
        if kind != "epoch" and args.max_steps <= 0:
            raise ValueError(
                "A mixture or a stream has no length of its own. Set max_steps in the trainer's arguments."
            )
        like_sizes = [budget if self.has_budget else 1] if kind == "stream" else _any_source(data.sizes)
        options = {**self._default_options(like_sizes), **plan, "budget": budget}
        if data.buckets is not None:
            options["buckets"] = data.buckets
        fixed = {"rank": parallel.rank, "ranks": parallel.ranks, "accumulate": users_accumulation(args)}
        if "step_budget" in plan:
            options["step_budget"], fixed["accumulate"] = self._budget_for(data.sizes, plan["step_budget"]), 1
        return with_fixed(options, "trainer", fixed | ({"steps": args.max_steps} if kind == "mixture" else {}))

    def _budget_for(self, sizes: Any, budget: Any) -> Budget:
        """An encoder-decoder is measured in two dimensions, and one number is the budget of both."""
        if budget is None or np.ndim(budget) or not Measure.of(unwrapped(self._trainer.model)).with_labels:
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

    def _running_every_tower(self, collate: Any, data: TrainingSet) -> Any:
        if not needs_every_tower(self._trainer):
            return collate
        with_fillers = WithEveryTower(collate)
        with trying_collator(self._trainer):
            with_fillers.learn(data.samples_of_each_medium())
        return with_fillers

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


def _single_samples(data: TrainingSet, collate: Any) -> Iterator[Any]:
    for sample in data.samples_of_each_medium():
        yield collate([copy.copy(sample)])


def _with_towers(options: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Add a dimension for the tokens that a tower computes. It has no limit, and only levels that work."""
    first = {"layout": "padded", "step_budget": None} | dict(options) | {"cost": options["cost"] or Cost()}
    second = {"budget": None, "step_budget": None, "layout": "packed", "multiple_of": 1, "cost": tower_cost(model)}
    return {**options, **{name: (first[name], second[name]) for name in second if first[name] is not None}}


def _any_source(sizes: Any) -> Any:
    return next(iter(sizes.values()), []) if isinstance(sizes, Mapping) else sizes
