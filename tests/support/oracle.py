"""What a plan must satisfy, recomputed from the definitions in plain Python."""

import math
import statistics

import numpy as np
import pytest

import evenbatch as eb


def batches_of(plan):
    return [plan.batch(step, slot).tolist() for step in range(len(plan)) for slot in range(plan.slots)]


def _each(value, dimensions):
    return list(value) if isinstance(value, list | tuple) else [value] * dimensions


def _up(length, multiple):
    return length if multiple == 1 else math.ceil(length / multiple) * multiple


def check(plan, sizes, budget, **options):
    """Assert the guarantees that one plan can show, and its stats."""
    flat = np.ndim(sizes) == 1
    columns = [np.asarray(sizes).tolist()] if flat else np.asarray(sizes).T.tolist()
    count, samples = len(columns), len(sizes)
    budgets, layouts = _each(budget, count), _each(options.get("layout", "padded"), count)
    multiples = _each(options.get("multiple_of", 1), count)
    default = [eb.Cost(linear=1 if count == 1 or not sum(column) else samples / sum(column)) for column in columns]
    costs = _each(options.get("cost") or default, count)

    def occupied(batch, axis):
        held = [columns[axis][sample] for sample in batch]
        if layouts[axis] == "padded":
            return len(held) * _up(max(held, default=0), multiples[axis])
        return _up(sum(held), multiples[axis])

    def fits(batch, limits=budgets):
        return all(limits[axis] is None or occupied(batch, axis) <= limits[axis] for axis in range(count))

    def price(size, axis):
        return costs[axis].per_sample + costs[axis].linear * size + costs[axis].quadratic * size * size

    def useful(batch, axis):
        return sum(price(columns[axis][sample], axis) for sample in batch)

    def paid(batch, axis):
        if layouts[axis] == "packed" or not batch:
            return useful(batch, axis)
        return len(batch) * price(_up(max(columns[axis][sample] for sample in batch), multiples[axis]), axis)

    batches, slots = batches_of(plan), options.get("ranks", 1) * options.get("accumulate", 1)
    kept = [sample for sample in range(samples) if options.get("oversize") != "drop" or fits([sample])]
    assert sorted(sample for batch in batches for sample in batch) == kept
    assert all(fits(batch) or (options.get("oversize") == "alone" and len(batch) == 1) for batch in batches)
    assert all(len(batch) <= (options.get("max_samples") or samples) for batch in batches)
    assert plan.slots == slots
    if "buckets" in options:
        assert all(len({options["buckets"][sample] for sample in batch}) <= 1 for batch in batches)
    if "step_budget" in options:
        step_budgets = zip(_each(options["step_budget"], count), budgets, strict=True)
        budgets = [budget if step is None else step / slots for step, budget in step_budgets]
        assert all(len(batch) == 1 or fits(batch, budgets) for batch in batches)
    assert len(plan.offsets) == len(plan) * slots + 1
    assert batches.count([]) == max(0, len(plan) * slots - len(kept)) < slots
    if budget is None and "buckets" not in options:
        assert len(plan) == math.ceil(samples / (options["max_samples"] * slots))

    stats, axes = plan.stats(), range(count)
    assert (stats.samples, stats.steps) == (len(kept), len(plan))
    assert (stats.dropped, stats.empty_slots) == (samples - len(kept), batches.count([]))
    totals = [sum(column[sample] for sample in kept) for column in columns]
    spaces = [sum(occupied(batch, axis) for batch in batches) for axis in axes]
    padding = tuple(1 - total / space if space else 0 for total, space in zip(totals, spaces, strict=True))
    assert stats.padding == pytest.approx(padding[0] if flat else padding, abs=1e-9)
    fill = tuple(limit and total / (max(len(batches), 1) * limit) for total, limit in zip(totals, budgets, strict=True))
    assert stats.fill == (pytest.approx(fill[0] if flat else fill) if any(budgets) else None)
    prices = [sum(paid(batch, axis) for axis in axes) for batch in batches]
    ranks = options.get("ranks", 1)
    time = ranks * sum(max(prices[start : start + ranks]) for start in range(0, len(prices), ranks))
    assert stats.step_efficiency == pytest.approx(sum(useful(kept, axis) for axis in axes) / time if time else 1)
    assert [batch.tolist() for batch in plan.batches()] == batches
    assert [batch.tolist() for batch in plan.batches(rank=ranks - 1)] == batches[ranks - 1 :: ranks]

    def unfairness(column):
        steps = [
            [column[one] for batch in batches[at : at + slots] for one in batch] for at in range(0, len(batches), slots)
        ]
        if len(steps) < 2 or not (deviation := statistics.pstdev(column[sample] for sample in kept)):
            return 0
        held = len(kept) / len(steps)
        return statistics.pstdev(map(statistics.fmean, steps)) / (deviation * math.sqrt((1 - held / len(kept)) / held))

    expected = tuple(map(unfairness, columns))
    assert stats.unfairness == pytest.approx(expected[0] if flat else expected, rel=1e-5, abs=1e-6)


AWKWARD = {
    "all equal": lambda rng, n, budget: np.full(n, rng.integers(1, budget + 1)),
    "all zero": lambda rng, n, budget: np.zeros(n, int),
    "some zeros": lambda rng, n, budget: rng.integers(0, budget // 2 + 1, n) * rng.integers(0, 2, n),
    "one giant": lambda rng, n, budget: np.where(np.arange(n) == n // 2, budget, rng.integers(1, 3, n)),
    "just over half": lambda rng, n, budget: budget // 2 + rng.integers(1, 3, n),
    "thirds": lambda rng, n, budget: budget // 3 + rng.integers(-1, 2, n),
    "uniform": lambda rng, n, budget: rng.integers(1, budget + 1, n),
    "long tail": lambda rng, n, budget: np.minimum(rng.lognormal(0, 1.2, n) * budget / 30, budget),
    "tenths": lambda rng, n, budget: rng.integers(1, 11, n) * (budget / 10) * 0.1,
    "sorted": lambda rng, n, budget: np.sort(rng.uniform(0, budget / 4, n)),
}


def random_case(rng, shape, layout):
    """Sizes of an awkward shape, a budget and a random choice of every option."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    count, limit = pick(1, 1, 1, 2, 3), pick(8, 64, 104, 4096)
    samples = pick(0, 1, 2, 7, int(rng.integers(8, 80)), int(rng.integers(80, 700)))
    shapes = [shape, *rng.choice(list(AWKWARD), count - 1)]
    columns = [AWKWARD[name](rng, samples, limit) for name in shapes]
    options = {
        "layout": layout if count == 1 else [layout, *(pick("padded", "packed") for _ in range(count - 1))],
        "ranks": pick(1, 2, 3, 8, 64),
        "accumulate": pick(1, 1, 2, 3),
        "seed": int(rng.integers(-5, 1000)),
        "epoch": int(rng.integers(5)),
        "cost": pick(None, None, eb.Cost(quadratic=1 / limit), eb.Cost(per_sample=3), eb.Cost(per_sample=1, linear=0)),
        "max_samples": pick(None, None, None, 1, 3, 20),
        "shuffle": pick(True, True, False),
        "fair": pick(None, None, True, False),
        "jitter": pick(0.02, 0.02, 0, 0.5),
        # Tenths can add up to either side of a multiple, so their padding has no one right value.
        "multiple_of": pick(1, 1, 1, 1 if "tenths" in shapes else 8),
        "oversize": pick("error", "error", "drop", "alone"),
    }
    if options["oversize"] != "error":
        limit = int(limit * 0.7)
    budget = limit if count == 1 else [pick(limit, limit, None) for _ in range(count - 1)] + [limit]
    if options["max_samples"] and pick(True, False, False):
        budget = None
    return columns[0] if count == 1 else np.column_stack(columns), budget, options
