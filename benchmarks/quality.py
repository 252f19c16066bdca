"""How good the batches are. Each function yields a table's heading, then its rows."""

import math

import corpora
import lightbinpack
import peers
from measures import pairs_again, step_efficiency, steps_of, unfairness

import evenbatch as eb


def padded():
    yield "sizes", "ranks", "method", "steps", "step efficiency", "largest batch ÷ budget", "pairs again"
    for name in corpora.PADDED:
        sizes = corpora.load(name)
        budget = 32 * sizes.mean()
        for ranks in (8, 64):
            methods = {}
            if ranks == 8:
                methods["shuffled"] = [peers.shuffled_steps(len(sizes), 32, ranks)]
                methods["Lhotse"] = [peers.lhotse_steps(sizes, budget, ranks, epoch) for epoch in (0, 1)]
            methods["evenbatch"] = [steps_of(eb.plan(sizes, budget, ranks=ranks, epoch=epoch)) for epoch in (0, 1)]
            for method, (steps, *later) in methods.items():
                largest = max(len(batch) * sizes[batch].max() for step in steps for batch in step)
                again = f"{pairs_again(steps, later[0], len(sizes)):.1%}" if later else ""
                efficiency = step_efficiency(steps, sizes, "padded")
                yield name, ranks, method, len(steps), f"{efficiency:.1%}", f"{largest / budget:.2f}", again


def packed():
    yield "sizes, budget, ranks", "fewest steps", "method", "steps", "step efficiency", "pairs again", "unfairness"
    for name, budget, ranks, quadratic in corpora.PACKED:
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
