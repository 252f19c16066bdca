"""Change every option at every place of a resume, twice over, and count the samples without asking the sampler."""

import json
from base64 import b64decode
from collections import Counter
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest

import evenbatch as eb
from evenbatch.sampler.mixture._shuffle import shuffled

FIXTURES = Path(__file__).parents[1] / "fixtures"
SIZES = np.random.default_rng(0).integers(1, 30, 48)
SOURCES = {"a": range(30), "b": range(30, 48)}
SHARED = {
    "budget": [64, 40, 150],
    "layout": ["padded", "packed"],
    "accumulate": [1, 2, 3],
    "cost": [None, eb.Cost(quadratic=0.1)],
    "max_samples": [None, 3],
    "fair": [None, True, False],
    "jitter": [0.02, 0.5],
    "multiple_of": [1, 8],
    "oversize": ["error", "alone", "drop"],
}
BLENDED = {
    "weights": [{"a": 1, "b": 1}, {"a": 1, "b": 3}, {0: {"a": 3, "b": 1}, 3: {"a": 1, "b": 1}}],
    "by": ["size", "samples"],
}
OPTIONS = {
    "epoch": SHARED | {"ranks": [1, 2, 3], "seed": [0, 1], "shuffle": [True, False]},
    "mixture": SHARED | BLENDED | {"ranks": [1, 2, 3], "window": [None, 1, 3]},
    "stream": SHARED | {"window": [4, 1, 9], "seed": [0, 1], "shuffle": [True, False]},
    "blend": SHARED | BLENDED | {"window": [4, 1, 9], "seed": [0, 1]},
}


def build(kind, options, rank):
    options = {"empty": "filler", "rank": rank, "ranks": 1} | options
    if kind == "epoch":
        return eb.BatchSampler(SIZES, **options)
    if kind == "mixture":
        return eb.MixtureSampler({name: SIZES[samples] for name, samples in SOURCES.items()}, steps=14, **options)
    return eb.Stream(SOURCES if kind == "blend" else range(48), size=SIZES.__getitem__, **options)


def run(kind, options, state, stop):
    """Return each step's real batches on all ranks, with its loss scale, and the state after `stop` steps."""
    samplers = [build(kind, options, rank) for rank in range(options.get("ranks", 1))]
    for sampler in samplers if state else ():
        sampler.load_state_dict(json.loads(state))
    if state and getattr(samplers[0], "epoch", 0):  # the stream had ended
        return [], state
    loops = [sampler.steps() if isinstance(sampler, eb.Stream) else sampler.steps(sampler) for sampler in samplers]
    served = []
    for steps in islice(zip(*loops, strict=True), stop):
        batches = [batch for step in steps for batch, real in zip(step.batches, step.real, strict=True) if real]
        for batch in batches:
            check_limits(SIZES[batch], options)
        (scale,) = {step.loss_scale(sum(map(len, batches)), summed=True) for step in steps}
        served.append((batches, scale))
    (state,) = {json.dumps(sampler.state_dict()) for sampler in samplers}
    return served, state


def check_limits(sizes, options):
    def rounded(size):
        return -(-size // options["multiple_of"]) * options["multiple_of"]

    occupied = rounded(sizes.sum()) if options["layout"] == "packed" else len(sizes) * rounded(sizes.max())
    assert occupied <= options["budget"] and len(sizes) <= (options["max_samples"] or len(sizes))


def check_counts(kind, served, state):
    counts = Counter(sample for batches, _ in served for batch in batches for sample in batch)
    if kind != "mixture":
        assert sorted(counts.elements()) == list(range(48))
        return
    assert len(served) == 14
    for name, samples in SOURCES.items():  # the whole passes, and the positions after them that the state marks
        cursor = json.loads(state)["sources"][name]["now"]
        marked = np.flatnonzero(np.unpackbits(np.frombuffer(b64decode(cursor["served"]), np.uint8)))
        positions = np.append(np.arange(cursor["first"]), cursor["first"] + marked)
        expected = Counter((samples.start + shuffled(0, name, len(samples), positions)).tolist())
        assert expected == {sample: counts[sample] for sample in samples if counts[sample]}


def drawn(kind, rng):
    return {name: values[rng.integers(len(values))] for name, values in OPTIONS[kind].items()}


def changed(kind, options, name, rng):
    others = [value for value in OPTIONS[kind][name] if value != options[name]]
    return options | {name: others[rng.integers(len(others))]}


def check_chains(kind, seed, second_stops):
    rng = np.random.default_rng(seed)
    first = drawn(kind, rng) if seed else {name: values[0] for name, values in OPTIONS[kind].items()} | {"budget": 150}
    unbroken, _ = run(kind, first, None, None)
    for stop in range(len(unbroken) + 1):
        head, saved = run(kind, first, None, stop)
        assert head + run(kind, first, saved, None)[0] == unbroken
        for name in OPTIONS[kind]:
            second = changed(kind, first, name, rng)
            for again in second_stops(rng):
                middle, state = run(kind, second, saved, again)
                tail, state = run(kind, changed(kind, second, rng.choice(list(second)), rng), state, None)
                check_counts(kind, head + middle + tail, state)
                if len(middle) < again:
                    break


@pytest.mark.parametrize("kind", OPTIONS)
def test_each_option_may_change_at_each_step_and_another_later(kind):
    check_chains(kind, 0, lambda rng: [int(rng.integers(4))])


@pytest.mark.long
@pytest.mark.parametrize("kind", OPTIONS)
@pytest.mark.parametrize("seed", range(1, 4))
def test_each_option_may_change_at_each_step_and_another_at_each_later_one(kind, seed):
    check_chains(kind, seed, lambda rng: count())


@pytest.mark.parametrize(
    ("kind", "name"), [("epoch", "state"), ("mixture", "mixture-state"), ("blend", "stream-state")]
)
def test_a_stored_state_of_format_2_goes_on_with_its_samples_and_its_mean(kind, name):
    stored = json.loads((FIXTURES / f"{name}-2.json").read_text())
    rest, state = run(kind, stored["options"], json.dumps(stored["state"]), None)
    check_counts(kind, stored["served"] + rest, state)
    counts = [sum(map(len, batches)) for batches, _ in stored["served"] + rest[:1]]
    assert rest[0][1] == pytest.approx(1 / np.mean(counts))
