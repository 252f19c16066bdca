"""Measure a plan and the batches that a user would otherwise run, on the same sizes and by the same rules."""

from dataclasses import dataclass, field, replace

import numpy as np

from evenbatch._support.random import key_of, permutation
from evenbatch._support.types import Floats, Ints
from evenbatch.planning import Plan, Stats
from evenbatch.planning._internal import Problem, Usage, usage, usage_of

_GROUP = 50  # batches that are sorted together, as in the LengthGroupedSampler of transformers
_TURNS_SHOWN = 12
_RANKS_SHOWN = 16


@dataclass(frozen=True, eq=False)
class Method:
    """One way to batch the epoch."""

    name: str
    steps: int
    padding: float
    step_efficiency: float
    unfairness: float
    largest_batch: float
    time: float  # the sum over the turns of the costliest batch's cost
    # A few turns, drawn at random, for the timeline:
    useful: Floats  # (turns, ranks)
    batch_costs: Floats  # (turns, ranks)
    turn_costs: Floats  # (turns,)


@dataclass(frozen=True)
class Drawn:
    """What a mixture's whole run takes from one source."""

    share: float
    passes: float
    samples: int


@dataclass(frozen=True, eq=False)
class Comparison:
    problem: Problem
    stats: Stats
    batch_size: int  # of the fixed-size batches
    methods: list[Method]  # the shuffle first, and the plan last
    sources: dict[str, Drawn] = field(default_factory=dict)  # of a mixture
    run_steps: int = 0  # of a mixture. The rest is measured on the first `stats.steps` of them.

    def speed_up(self, method: Method) -> float:
        """How many times as fast as shuffled batches the costs predict an epoch to be."""
        return self.methods[0].time / method.time if method.time else 1.0


def compare(problem: Problem, plan: Plan) -> Comparison:
    """Compare on sizes of one dimension. The fixed-size batches hold the plan's mean count, and the same samples."""
    dimension = problem.dimensions[0]
    stats, slots = plan.stats(), problem.options.slots
    batch_size = max(1, round(stats.samples / max(stats.steps * slots - stats.empty_slots, 1)))
    steps = -(-stats.samples // (batch_size * slots))
    offsets = np.minimum(np.arange(steps * slots + 1) * batch_size, stats.samples)
    padded = replace(dimension, padded=True)

    order = plan.indices[permutation(stats.samples, key_of(problem.options.seed, "shuffled"))]
    grouped = _grouped(problem, order, batch_size)
    methods = [
        _measured("shuffled", problem, usage(problem.sizes, [padded], order, offsets)),
        _measured("length-grouped", problem, usage(problem.sizes, [padded], grouped, offsets)),
    ]
    if not dimension.padded:  # shows how much of the gain is packing's, and how much the plan's
        methods.append(_measured("shuffled, packed", problem, usage(problem.sizes, [dimension], order, offsets)))
    methods.append(_measured("evenbatch", problem, usage_of(plan)))
    return Comparison(problem, stats, batch_size, methods)


def _grouped(problem: Problem, order: Ints, batch_size: int) -> Ints:
    """Sort each group of a shuffle from the longest down."""
    group = batch_size * max(1, min(len(order) // (4 * batch_size), _GROUP))
    sizes, grouped = problem.sizes[order, 0], np.empty_like(order)
    whole = len(order) // group * group
    for part, width in ((slice(whole), group), (slice(whole, None), max(len(order) - whole, 1))):
        ranks = np.argsort(sizes[part].reshape(-1, width), axis=1, kind="stable")[:, ::-1]
        grouped[part] = np.take_along_axis(order[part].reshape(-1, width), ranks, axis=1).ravel()
    return grouped


def _measured(name: str, problem: Problem, used: Usage) -> Method:
    ranks = problem.options.ranks
    turn_costs = used.turn_costs(ranks)
    shown = np.sort(permutation(len(turn_costs), key_of(problem.options.seed, "shown"))[:_TURNS_SHOWN])
    return Method(
        name,
        steps=len(turn_costs) // problem.options.accumulate,
        padding=used.padding()[0],
        step_efficiency=used.step_efficiency(ranks),
        unfairness=used.unfairness(problem.options.slots)[0],
        largest_batch=float(used.occupied.max(initial=0)),
        time=float(turn_costs.sum()),
        useful=used.useful.reshape(-1, ranks)[shown, :_RANKS_SHOWN],
        batch_costs=used.batch_costs.reshape(-1, ranks)[shown, :_RANKS_SHOWN],
        turn_costs=turn_costs[shown],
    )
