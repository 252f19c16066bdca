"""Where planning is slowest. Each function yields a table's heading, then its rows."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import product

import corpora
import numpy as np
from clock import median_times, spread, timed
from quick import ROUNDS, amount

import evenbatch as eb

SHAPES = {
    "uniform": lambda rng, shape: rng.uniform(1, 4096, shape),
    "long tail": lambda rng, shape: rng.lognormal(6, 1, shape).clip(1, 4096),
    "narrow": lambda rng, shape: rng.uniform(3300, 4096, shape),
    "two peaks": lambda rng, shape: rng.normal(rng.choice([300, 3000], shape), 200).clip(1, 4096),
}


def _row(name, hard, easy):
    hard(), easy()
    slow, fast = median_times(hard, easy, rounds=5)
    return name, f"{slow * 1e3:.1f} ms", f"{fast * 1e3:.1f} ms", f"{slow / fast:.1f} ×"


def cliffs():
    yield "case, beside its easy one", "time", "the easy one's", "ratio"
    chats = partial(eb.plan, corpora.load("openchat"), layout="packed", ranks=8, cost=corpora.LONG_COST)
    for budget in (8192, 4096):
        yield _row(f"openchat at {budget:,}, beside 32,768", partial(chats, budget), partial(chats, 32_768))
    pairs = np.random.default_rng(0).integers(1, 4096, (20_000, 2))
    for name, job in (("pack", eb.pack), ("plan", partial(eb.plan, layout="packed", ranks=8))):
        two, one = partial(job, pairs, [4096, 4096]), partial(job, pairs[:, 0], 4096)
        yield _row(f"`{name}` in two dimensions, beside one", two, one)
    many = np.random.default_rng(0).integers(20, 2049, (200_000, 2))
    job = partial(eb.plan, layout="packed", ranks=8)
    for budget in (32_768, 8192):
        two, one = partial(job, many, [budget] * 2), partial(job, many[:, 0], budget)
        yield _row(f"200,000 sizes at {budget:,} in two dimensions, beside one", two, one)

    rng, found = np.random.default_rng(0), {"a tight fit, beside a loose one": [], "two dimensions, beside one": []}
    for _ in range(amount(60, 2)):
        shape, samples, layout = rng.choice(list(SHAPES)), rng.choice([5000, 50_000]), rng.choice(["packed", "padded"])
        sizes, budget = np.round(SHAPES[shape](rng, (samples, 2)), rng.choice([0, 3])), int(4096 * 16 ** rng.random())
        sizes = sizes.astype(int) if (sizes == sizes.round()).all() else sizes
        job = partial(eb.plan, layout=str(layout), ranks=8)
        case = f"{samples:,} {shape} {'whole' if sizes.dtype.kind == 'i' else 'float'} sizes, {layout} at {budget:,}"
        loose, one, two = (
            partial(job, sizes[:, 0], 2**17),
            partial(job, sizes[:, 0], budget),
            partial(job, sizes, [budget] * 2),
        )
        for rows, pair in zip(found.values(), ((one, loose), (two, one)), strict=True):
            rows.append(_row(case, *pair))
    for kind, rows in found.items():
        rows.sort(key=lambda row: float(row[-1].split()[0]))
        yield f"{kind}: the median of 60 random cases", *rows[len(rows) // 2][1:]
        yield f"{kind}: the worst, {rows[-1][0]}", *rows[-1][1:]


def buckets():
    yield "layout", "images a batch", "ranks", "step efficiency", "time ÷ that with no buckets"
    shapes = corpora.image_shapes()
    for layout, images, ranks in product(("padded", "packed"), (8, 32), (8, 64)):
        plain = partial(eb.plan, shapes.prod(axis=1) // 64, images * 128**2, layout=layout, ranks=ranks)
        bucketed = partial(plain, buckets=shapes)
        efficiency = bucketed().stats().step_efficiency
        times = timed(bucketed, plain, rounds=8, clock=time.process_time)[:, 1:]
        yield layout, images, ranks, f"{efficiency:.1%}", spread(times[0] / times[1], ".1f")


def compiling():
    yield "first plan, with an empty cache", "time", "÷ importing Numba and compiling one line"

    def cold(script):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"NUMBA_CACHE_DIR": folder})

    layouts = ("padded", "packed")
    scripts = [f"import evenbatch as eb; eb.plan(range(5000), 2**16, layout='{one}', ranks=8)" for one in layouts]
    scripts.append("import numba; numba.njit(lambda x: x + 1)(1)")
    *times, floor = median_times(*(partial(cold, script) for script in scripts), rounds=ROUNDS)
    for layout, taken in zip(layouts, times, strict=True):
        yield layout, f"{taken:.1f} s", f"{taken / floor:.1f} ×"
