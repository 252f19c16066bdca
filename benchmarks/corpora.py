"""Real lists of sizes, and texts, from under `EVENBATCH_TEST_DATA`. docs/benchmarks.md credits them."""

import json
import os
from functools import cache
from pathlib import Path

import numpy as np
from quick import amount

import evenbatch as eb

DURATIONS = ("librispeech_100", "commonvoice_en", "aishell1", "ami_turns")
PADDED = (*DURATIONS, "squad_bert384")
# The list, the budget, the ranks and the quadratic cost.
PACKED = (
    ("openchat", 32768, 8, 1 / 24576),
    ("openchat", 8192, 8, 1 / 24576),
    ("openchat", 8192, 64, 1 / 24576),
    ("squad_bert384", 4096, 8, 1 / 4608),
    ("wikipedia_1m", 8192, 8, 1 / 4608),
)
LONG_COST = eb.Cost(quadratic=1 / 24576)
# A list or the cap of made-up rollouts, then the samples, the budget and the ranks.
ONE_STEP = (
    ("openchat", 512, 8192, 8),
    ("openchat", 4096, 8192, 64),
    (16_384, 512, 20_480, 8),
    (16_384, 2048, 20_480, 64),
    (8192, 8192, 32_768, 256),
)


def long_tail(mu, sigma, cap):
    return np.clip(np.random.default_rng(0).lognormal(mu, sigma, amount(200_000, 20_000)), 16, cap).astype(int)


def step_sizes(name, samples):
    """A rollout is a prompt of 60 to 400 tokens, and an answer that is cut at the cap."""
    if isinstance(name, str):
        return load(name)[:samples]
    rng = np.random.default_rng(0)
    return rng.integers(60, 401, samples) + np.minimum(rng.lognormal(np.log(name / 5), 1, samples), name).astype(int)


def rollouts(prompts=64, answers=8, lengths=(50, 500), seed=0):
    """Answers to prompts of 500 to 1,500 tokens, in no order: each sample's size, its prompt, and that one's size."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(prompts), answers))
    prompt_sizes = rng.integers(500, 1501, prompts)[labels]
    return prompt_sizes + rng.integers(lengths[0], lengths[1] + 1, len(labels)), labels, prompt_sizes


def image_shapes(samples=50_000, buckets=40):
    """Heights and widths of about a megapixel, in multiples of 64. The k-th bucket's count goes as 1 ÷ k²."""
    rng = np.random.default_rng(0)
    sides = range(512, 2049, 64)
    shapes = [(height, width) for height in sides for width in sides if 0.85 <= height * width / 2**20 <= 1]
    shares = 1 / np.arange(1, buckets + 1) ** 2
    return rng.permutation(shapes)[rng.choice(buckets, samples, p=shares / shares.sum())]


def folder():
    """The folder of lists, or None if there is none."""
    named = os.environ.get("EVENBATCH_TEST_DATA")
    return Path(named, "sizes") if named and Path(named, "sizes").is_dir() else None


def instructions():
    """Each instruction with its answer, as one text."""
    paths = sorted(folder().parent.glob("text/*.jsonl"))
    records = [json.loads(line) for path in paths for line in path.read_text(encoding="utf-8").splitlines()]
    return [
        "\n\n".join([record["instruction"], *record["instances"][0].values()]) for record in records[: amount(None, 48)]
    ]


@cache
def load(name):
    """A list's sizes. A histogram is expanded and shuffled."""
    if name == "wikipedia_1m":
        return load("wikipedia_bert512")[:1_000_000]
    if (listed := folder() / f"{name}.txt.gz").exists():
        return np.loadtxt(listed, dtype=float if name in DURATIONS else int)[: amount(None, 6144)]
    sizes, counts = np.loadtxt(folder() / f"{name}.histogram.csv", dtype=int, delimiter=",", skiprows=1).T
    return np.random.default_rng(0).permutation(np.repeat(sizes, counts))[: amount(None, 100_000)]
