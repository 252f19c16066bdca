"""Check the planner against plain arithmetic. Between them, these calls compile its kernels for the usual inputs."""

import json
from itertools import islice, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

import evenbatch as eb
from evenbatch.check._outcome import expect

_COST = eb.Cost(quadratic=1e-4)


def uneven_sizes(count: int, largest: int) -> NDArray[np.int64]:
    """Spread as the lengths of conversations are, and the same with every release of NumPy."""
    draws = np.random.RandomState(0).lognormal(np.log(largest / 6), 0.8, count)
    return np.clip(draws, 2, largest).astype(np.int64)


def plans() -> str:
    tokens, count = uneven_sizes(6000, 512), 0
    shapes = [(1, 1, 512), (1, 4, 4096), (8, 1, 4096)]
    layout: Any
    for sizes, layout, (ranks, accumulate, budget) in product((tokens, tokens / 1.3), ("padded", "packed"), shapes):
        options = {"layout": layout, "ranks": ranks, "cost": _COST}
        for more in ({}, {"fair": True}, {"shuffle": False}, {"max_samples": 8}):
            plan = eb.plan(sizes, budget, accumulate=accumulate, **options, **more)
            _hold(list(plan.batches()), sizes, budget, layout)
            expect(len(list(plan.batches())) == len(plan) * ranks * accumulate, "the ranks take unequal steps")
            expect(0 < plan.stats().step_efficiency <= 1, "a plan's efficiency is not a share")
            count += 1
        _hold(list(eb.plan_step(sizes[:200], budget, **options).batches()), sizes[:200], budget, layout)
        rows = eb.pack(sizes, 512)
        _hold(np.split(rows.indices, rows.offsets[1:-1]), sizes, 512, "packed")
    return f"{count} plans serve each sample once, within the budget, in equal steps"


def samplers() -> str:
    sizes = uneven_sizes(3000, 512)
    makers = {
        "an epoch": lambda layout: eb.BatchSampler(sizes, 2048, layout=layout, rank=1, ranks=2),
        "a mixture": lambda layout: eb.MixtureSampler(
            {"one": sizes, "other": sizes[:500]}, 2048, layout=layout, steps=40, rank=1, ranks=2
        ),
        "a stream": lambda layout: eb.Stream(sizes.tolist(), 2048, size=int, layout=layout, rank=0, ranks=1),
    }
    for (name, make), layout in product(makers.items(), ("padded", "packed")):
        first, second = make(layout), make(layout)
        begun = list(islice(iter(first), 7))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        expect([*begun, *second] == list(make(layout)), f"{name} does not resume where it stopped")
    expect(list(eb.map(list, sizes.tolist(), budget=2048, size=int)) == sizes.tolist(), "map changes the order")
    return "an epoch, a mixture and a stream resume exactly"


def _hold(batches: list[Any], sizes: NDArray[Any], budget: int, layout: str) -> None:
    served = np.sort(np.concatenate(batches))
    expect(np.array_equal(served, np.arange(len(sizes))), f"a {layout} plan does not serve each sample once")
    for batch in filter(len, batches):
        used = len(batch) * sizes[batch].max() if layout == "padded" else sum(sizes[batch].tolist())
        expect(used <= budget, f"a {layout} batch takes {used}, and the budget is {budget}")
