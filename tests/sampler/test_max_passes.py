"""A mixture's source drops out at `max_passes`. The counts here are made without asking the sampler."""

import re

import numpy as np
import pytest

import evenbatch as eb

RNG = np.random.default_rng(0)
SIZES = {"web": RNG.integers(1, 40, 3000), "code": RNG.integers(20, 60, 1000), "rare": RNG.integers(1, 30, 60)}
FLAT, WEIGHTS = np.concatenate(list(SIZES.values())), {"web": 3, "code": 1, "rare": 4}


def mixture(sizes=SIZES, **options):
    return eb.MixtureSampler(sizes, **{"budget": 256, "weights": WEIGHTS, "steps": 150, "layout": "packed"} | options)


def counts_of(batches):
    return np.split(np.bincount(np.concatenate(batches), minlength=len(FLAT)), [3000, 4000])


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize("passes", [1, 2.5, 9])
def test_a_source_stops_at_its_limit_and_the_others_keep_their_ratio_in_full_batches(layout, passes, caplog):
    batches = list(mixture(max_passes={"rare": passes}, layout=layout))
    web, code, rare = counts_of(batches)
    assert rare.sum() == 60 * passes and np.ptp(rare) == (passes % 1 > 0)
    assert web @ SIZES["web"] / (code @ SIZES["code"]) == pytest.approx(3, rel=0.03)
    assert np.mean([FLAT[batch].sum() for batch in batches]) > (0.97 if layout == "packed" else 0.8) * 256
    assert caplog.text.count("'rare' has reached max_passes") == 1


def test_the_rest_is_identical_after_a_resume_at_any_step():
    options = {"max_passes": {"rare": 2, "code": 0.05}, "steps": 40, "window": 6}
    whole, state = list(mixture(**options)), mixture(**options).state_dict()
    for step in range(40):
        sampler = mixture(**options)
        sampler.load_state_dict(state)
        assert list(sampler) == whole[step:]
        state = sampler.state_dict(1)


@pytest.mark.parametrize("seed", range(12))
def test_too_many_steps_are_refused_with_a_number_that_works(seed):
    rng = np.random.default_rng(seed)
    sizes = {name: rng.integers(1, rng.choice([2, 90]), rng.integers(30, 500)) + 20 for name in "abc"}
    weights = [dict(zip("abc", rng.integers(1, 9, 3).tolist(), strict=True)) for _ in range(2)]
    options = {"weights": {0: weights[0], 9: weights[1]}, "max_passes": 2, "accumulate": int(rng.integers(1, 4))}
    options |= {"layout": ["packed", "padded"][seed % 2], "by": ["size", "samples"][seed % 3 == 0]}
    options |= {"budget": 100, "oversize": "drop"} if seed % 4 == 1 else {}
    with pytest.raises(ValueError, match="or raise max_passes") as refusal:
        mixture(sizes, steps=10**6, **options)
    steps = int(re.search(r"Train for (\d+)", str(refusal.value))[1])
    counts = np.bincount(np.concatenate(list(mixture(sizes, steps=steps, **options))))
    assert counts.max() == 2 and counts.sum() > sum(map(len, sizes.values())) * 0.6


def test_a_resume_that_runs_out_raises_and_repeats_nothing():
    first, second = mixture(budget=2048, steps=40, max_passes=1), mixture(steps=380, max_passes=1)
    served = list(first)
    second.load_state_dict(first.state_dict())
    with pytest.raises(RuntimeError, match="Raise max_passes"):
        served.extend(second)
    assert np.concatenate(counts_of(served)).tolist() == [1] * len(FLAT)


@pytest.mark.parametrize(
    ("max_passes", "message"), [(0, "max_passes is 0"), ({"wbe": 1}, r"names \['wbe'\]"), ({"web": "2"}, "a number")]
)
def test_a_mistake_is_refused_at_the_call(max_passes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mixture(max_passes=max_passes)
