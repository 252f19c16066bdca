"""Time and memory, beside a peer in the same run. Each function yields a table's heading, then its rows."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import corpora
import lightbinpack
import numpy as np
import peers
from clock import spread, timed
from quick import amount

import evenbatch as eb

LAYOUTS = ("padded", "packed")


def _load_kernels(sizes):
    for layout in LAYOUTS:
        eb.plan(sizes, 8192, layout=layout, ranks=64)
    eb.pack(sizes, 512)


def _beside(job, ours, peer, theirs):
    return job, spread(ours, ".3g"), peer, spread(theirs, ".3g"), spread(theirs / ours, ".1f")


def planning():
    yield "job", "evenbatch, s", "peer", "its time, s", "its time ÷ ours"
    sizes = corpora.load("wikipedia_bert512")
    listed = sizes.tolist()
    _load_kernels(sizes)
    padded, packed, shuffle, ogbfd, pack, obfd = timed(
        *(partial(eb.plan, sizes, 8192, layout=layout, ranks=64) for layout in LAYOUTS),
        lambda: np.random.default_rng().permutation(len(sizes)),
        lambda: lightbinpack.ogbfd(listed, 8192, 64),
        lambda: eb.pack(sizes, 512),
        lambda: lightbinpack.obfd(listed, 512),
    )
    yield _beside("plan 16.3M, padded", padded, "`permutation(n)`", shuffle)
    yield _beside("plan 16.3M, packed", packed, "`permutation(n)`", shuffle)
    yield _beside("plan 16.3M, packed", packed, "`ogbfd`", ogbfd)
    yield _beside("pack 16.3M", pack, "`obfd`", obfd)
    for name in corpora.DURATIONS:
        ours, theirs = _epochs(corpora.load(name))
        yield _beside(f"an epoch of batches, {name}", ours, "Lhotse", theirs)
    ours, theirs = _start_ups()
    yield _beside("import and plan 1,000", ours, "import Numba, load one function", theirs)


def _epochs(durations):
    budget, cuts = 32 * durations.mean(), peers.cuts_of(durations)
    return timed(
        lambda: list(eb.BatchSampler(durations, budget, rank=0, ranks=1)),
        lambda: list(peers.lhotse_sampler(cuts, budget, rank=0, ranks=1)),
        rounds=6,
    )[:, 1:]  # the first turn loads the kernels


def _start_ups():
    ours = "import evenbatch as eb\n" + "eb.plan(range(1000), 8192, layout='{}', ranks=8)\n"
    theirs = "import numba\n@numba.njit(cache=True)\ndef one(x):\n    return x + 1\none(1)\n"
    with tempfile.TemporaryDirectory() as folder:
        jobs = []
        for number, text in enumerate([*map(ours.format, LAYOUTS), theirs]):
            (script := Path(folder, f"start{number}.py")).write_text(text)
            jobs.append(partial(subprocess.run, [sys.executable, script], check=True))
        *layouts, floor = timed(*jobs, rounds=amount(7, 1))
    return max(layouts, key=np.median), floor


def scaling():
    yield "job", *LAYOUTS
    small = corpora.load("wikipedia_bert512")[:10_000_000]
    _load_kernels(small)
    cases = {
        "10M samples, budget 8,192, 64 ranks": (small, 8192, 64),
        "100M samples": (np.tile(small, 10), 8192, 64),
        "budget 1,000,000": (small, 1_000_000, 64),
        "4,096 ranks": (small, 8192, 4096),
    }
    jobs = [
        partial(eb.plan, sizes, budget, layout=layout, ranks=ranks)
        for sizes, budget, ranks in cases.values()
        for layout in LAYOUTS
    ]
    times = timed(*jobs).reshape(len(cases), len(LAYOUTS), -1)
    for name, row in zip(cases, times, strict=True):
        ratios = np.median(row / times[0], axis=1)
        yield name, *(f"{spread(own, '.3g')} s, {ratio:.1f} ×" for own, ratio in zip(row, ratios, strict=True))
    yield "peak bytes a sample at 100M, beyond the input", *map(_peak, LAYOUTS)


def _peak(layout):
    command = [sys.executable, Path(__file__).with_name("memory.py"), layout]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
