"""How good the batches are. Each function yields a table's heading, then its rows."""

import math

import corpora
import lightbinpack
import peers
from measures import pairs_again, step_efficiency, steps_of, unfairness

import evenbatch as eb


def padded():
    yield "sizes", "ranks", "method", "steps", "step efficiency", "unfairness", "largest batch ÷ budget", "pairs again"
    for name in corpora.PADDED:
        sizes = corpora.load(name)
        budget = 32 * sizes.mean()
        for ranks in (8, 64):
            methods = {}
            if ranks == 8:
                methods["shuffled"] = [peers.shuffled_steps(len(sizes), 32, ranks)]
                methods["Lhotse"] = [peers.lhotse_steps(sizes, budget, ranks, epoch) for epoch in (0, 1)]
            for method, fair in (("evenbatch", None), ("`fair=False`", False)):
                methods[method] = [steps_of(eb.plan(sizes, budget, ranks=ranks, epoch=at, fair=fair)) for at in (0, 1)]
            for method, (steps, *later) in methods.items():
                largest = max(len(batch) * sizes[batch].max() for step in steps for batch in step)
                again = f"{pairs_again(steps, later[0], len(sizes)):.1%}" if later else ""
                figures = f"{step_efficiency(steps, sizes, 'padded'):.1%}", f"{unfairness(steps, sizes):.1f}"
                yield name, ranks, method, len(steps), *figures, f"{largest / budget:.2f}", again


def long_contexts():
    yield "longest, budget, ranks", "`ogbfd`", "`fair=True`", "evenbatch", "`fair=False`"
    cases = [((7, 1.2, 32_768), budget, 64) for budget in (35_000, 36_000, 65_536)]
    for shape, budget, ranks in cases + [((7.5, 1.5, 131_072), 131_072, ranks) for ranks in (8, 64, 1024)]:
        sizes, options = corpora.long_tail(*shape), {"layout": "packed", "ranks": ranks, "cost": corpora.LONG_COST}
        plans = [steps_of(eb.plan(sizes, budget, fair=fair, **options)) for fair in (True, None, False)]
        yield (
            f"{shape[-1]:,}, {budget:,}, {ranks:,}",
            *(
                f"{step_efficiency(steps, sizes, 'packed', corpora.LONG_COST.quadratic):.1%}, "
                f"{unfairness(steps, sizes):.1f}"
                for steps in (peers.ogbfd_steps(sizes, budget, ranks), *plans)
            ),
        )


def packed():
    yield "sizes, budget, ranks", "fewest steps", "method", "steps", "step efficiency", "pairs again", "unfairness"
    tight = ("openchat", 4096, 8, 1 / 24576), ("wikipedia_1m", 512, 8, 1 / 4608)  # a batch has two or three samples
    for name, budget, ranks, quadratic in (*corpora.PACKED, *tight):
        sizes, options = corpora.load(name), {"layout": "packed", "ranks": ranks, "cost": eb.Cost(quadratic=quadratic)}
        methods = {
            "`ogbfd`": [peers.ogbfd_steps(sizes, budget, ranks) for _ in (0, 1)],
            "evenbatch": [steps_of(eb.plan(sizes, budget, epoch=epoch, **options)) for epoch in (0, 1)],
        }
        for method, (steps, later) in methods.items():
            yield (
                f"{name}, {budget}, {ranks}",
                math.ceil(sizes.sum() / (budget * ranks)),
                method,
                len(steps),
                f"{step_efficiency(steps, sizes, 'packed', quadratic):.2%}",
                f"{pairs_again(steps, later, len(sizes)):.1%}",
                f"{unfairness(steps, sizes):.1f}",
            )


def rows():
    yield "sizes, capacity", "lower bound", "`obfd`", "`eb.pack`"
    for name, capacity in (("wikipedia_bert512", 512), ("squad_bert384", 384)):
        sizes = corpora.load(name)
        theirs, ours = len(lightbinpack.obfd(sizes.tolist(), capacity)), len(eb.pack(sizes, capacity))
        yield f"{name}, {capacity}", *(f"{count:,}" for count in (math.ceil(sizes.sum() / capacity), theirs, ours))
