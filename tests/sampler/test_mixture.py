import hashlib
import itertools
import json
import tracemalloc
from pathlib import Path

import corpora
import measures
import numpy as np
import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import evenbatch as eb
from evenbatch.sampler.mixture._shuffle import shuffled

from support import stream_jobs
from support.launch import on_ranks

FIXTURE = Path(__file__).parents[1] / "fixtures" / "mixture-state-1.json"
SIZES = {
    "web": [1 + number * 7 % 40 for number in range(900)],
    "code": [20 + number * 11 % 45 for number in range(300)],
    "chat": [1 + number % 9 for number in range(500)],
}
WEIGHTS = {"web": 5, "code": 4, "chat": 1}


def mixture(sizes=SIZES, budget=128, **options):
    return eb.MixtureSampler(sizes, budget, **{"weights": WEIGHTS, "steps": 60, "layout": "packed", **options})


def all_steps(sampler):
    """Every rank's batches, from one sampler's plans."""
    schedule, slots = sampler._schedule, sampler.ranks * sampler.accumulate
    for step in range(schedule.steps):
        yield [np.array(schedule.batch(step * slots + slot)) for slot in range(slots)]


def by_source(steps, sizes):
    """Each step's summed size from each source."""
    ends, flat = np.cumsum([len(one) for one in sizes.values()]), np.concatenate(list(sizes.values()))
    indices = [np.concatenate(step) for step in steps]
    return np.array([np.bincount(np.searchsorted(ends, one, "right"), flat[one], len(ends)) for one in indices])


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_the_ranks_batches_fit_and_add_up_to_what_is_reported(layout):
    samplers = [mixture(layout=layout, rank=rank, ranks=3, accumulate=2, steps=150) for rank in range(3)]
    batches, flat = [batch for sampler in samplers for batch in sampler], np.concatenate(list(SIZES.values()))
    assert len(batches) == 3 * len(samplers[0]) == 900
    assert max(flat[one].sum() if layout == "packed" else flat[one].max() * len(one) for one in batches) <= 128
    held = by_source([batches], SIZES)[0]
    assert held / held.sum() == pytest.approx([0.5, 0.4, 0.1], abs=0.003)
    assert [one.size for one in samplers[1].served().values()] == held.tolist()
    assert sum(one.samples for one in samplers[2].served().values()) == sum(map(len, batches))
    assert samplers[0].state_dict() == samplers[2].state_dict()


def test_weights_can_be_by_samples_left_out_or_zero():
    def shares(**options):
        return [one.share for one in mixture(steps=400, **options).served(400).values()]

    assert shares(by="samples") == pytest.approx([0.5, 0.4, 0.1], abs=0.003)
    totals = np.array([sum(one) for one in SIZES.values()])
    assert shares(weights=None) == pytest.approx(totals / totals.sum(), abs=0.003)
    assert shares(weights={"web": 0, "code": 3, "chat": 0}) == [0, 1, 0]


def test_a_stage_holds_from_its_first_step_with_no_catching_up():
    stages = {0: {"web": 1, "code": 0, "chat": 0}, "17": {"web": 0, "code": 1, "chat": 1}}
    held = by_source([[batch] for batch in mixture(weights=stages, steps=200)], SIZES)
    assert held[:17, 1:].sum() == held[17:, 0].sum() == 0
    assert held[:, 1].sum() / held[17:].sum() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_the_rest_is_identical_after_a_resume_at_any_step(layout):
    options = {"layout": layout, "window": 7, "steps": 24, "accumulate": 2, "rank": 1, "ranks": 2}
    options["weights"] = {0: WEIGHTS, 10: {"web": 1, "code": 1, "chat": 1}}
    whole, state = list(mixture(**options)), mixture(**options).state_dict()
    for step in range(25):
        sampler = mixture(**options)
        sampler.load_state_dict(json.loads(json.dumps(state)))
        assert list(sampler) == whole[2 * step :]
        state = sampler.state_dict(min(3, sampler.remaining))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 6))])
def test_no_chain_of_resumes_loses_or_repeats_a_sample_within_a_pass(seed):
    rng = np.random.default_rng(seed)
    pool = {name: rng.integers(0, 60, rng.integers(40, 400)) for name in "abcde"}
    counts, state, step = {}, None, 0
    for _ in range(200):
        names = ["a", *(name for name in "bcde" if rng.random() < 0.9)]
        sizes = {name: pool[name] for name in rng.permutation(names).tolist()}
        counts = {name: counts.get(name, np.zeros(len(pool[name]), int)) for name in sizes}
        ranks, accumulate, steps = (int(rng.integers(1, most)) for most in (4, 3, 6))
        step += steps
        options = {
            "weights": {name: int(rng.integers(name == "a", 4)) for name in sizes},
            "layout": str(rng.choice(["packed", "padded"])),
            "by": str(rng.choice(["size", "samples"])),
            "window": int(rng.integers(1, 5)),
        }
        budget, served = int(rng.integers(60, 200)), []
        for rank in range(ranks):
            sampler = mixture(sizes, budget, steps=step, rank=rank, ranks=ranks, accumulate=accumulate, **options)
            if state:
                sampler.load_state_dict(state)
            served += [index for batch in sampler for index in batch]
        state, ends = json.loads(json.dumps(sampler.state_dict())), np.cumsum([len(one) for one in sizes.values()])
        for name, more in zip(sizes, np.split(np.bincount(served, minlength=ends[-1]), ends[:-1]), strict=True):
            counts[name] += more
            # What was really served is exactly the start of the source's passes, but for the gaps that come next.
            cursor = sampler._schedule.progress(steps)[1].cursors[list(sizes).index(name)]
            positions = np.append(np.arange(cursor.first), cursor.first + np.flatnonzero(cursor.served))
            expected = np.bincount(shuffled(0, name, len(more), positions), minlength=len(more))
            assert counts[name].tolist() == expected.tolist()
            assert len(cursor.served) < 1000
    assert counts["a"].min() > 3


def overlapping_steps(steps, sizes):
    """The most steps in a row after which some source has a sample that is two servings ahead of another."""
    ends, most = np.cumsum([0, *map(len, sizes.values())]), 0
    seen, streaks = np.zeros(ends[-1], int), np.zeros(len(sizes), int)
    for step in steps:
        np.add.at(seen, np.concatenate(step), 1)
        streaks = (streaks + 1) * [np.ptp(seen[start:stop]) > 1 for start, stop in itertools.pairwise(ends)]
        most = max(most, streaks.max())
    assert seen.min() >= 1 and np.maximum.reduceat(seen, ends[:-1]).min() >= 2
    return most


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize("window", [None, 5])
def test_a_sample_comes_again_only_at_the_end_of_its_sources_pass_whatever_changes(layout, window):
    stages = {0: WEIGHTS, 40: {"web": 1, "code": 2, "chat": 1}, 130: {"web": 4, "code": 2, "chat": 1}}
    steps, state = [], None
    for stop, budget in [(25, 128), (70, 100), (200, 150), (230, 90), (900, 128)]:
        sampler = mixture(budget=budget, weights=stages, layout=layout, window=window, steps=stop)
        if state:
            sampler.load_state_dict(state)
        steps += [step.batches for step in sampler.steps(sampler)]
        state = sampler.state_dict()
    assert overlapping_steps(steps, SIZES) <= 2


@pytest.mark.parametrize("ranks", [1, 8])
def test_a_source_of_three_samples_leaves_padded_steps_efficient(ranks):
    sizes = {"large": np.random.default_rng(0).lognormal(4, 0.7, 50_000).astype(int) + 1, "tiny": [20, 75, 210]}
    options = {"layout": "padded", "weights": {"large": 7, "tiny": 3}, "rank": 0, "ranks": ranks, "steps": 512 // ranks}
    assert (
        measures.step_efficiency(*as_distinct(list(all_steps(mixture(sizes, 2048, **options))), sizes), "padded") > 0.95
    )


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize("window", [None, 1, 4])
@pytest.mark.parametrize(("size", "budget", "count"), [(20, 4000, 200), (7, 100, 14), (0.5, 5.2, 10)])
def test_equal_sizes_fill_whole_batches_at_any_window(layout, window, size, budget, count):
    sizes = {"web": [size] * 3000, "code": [size] * 700, "chat": [size] * 90}
    assert set(map(len, mixture(sizes, budget, layout=layout, window=window, accumulate=2, steps=30))) == {count}


def test_a_sources_shuffle_never_changes():
    def mixed(bits):
        bits = (bits % 2**64 ^ bits % 2**64 >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    def as_documented(seed, name, samples, position):
        gamma, (number, index) = 0x9E3779B97F4A7C15, divmod(position, samples)
        key = mixed(int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:8], "little") + number * gamma)
        bits = max((samples - 1).bit_length(), 6)
        while True:
            high, low = divmod(index, 2 ** (bits // 2))
            for turn in (0, 2, 4):
                high ^= mixed(key + turn * gamma + low) % 2 ** (bits - bits // 2)
                low ^= mixed(key + (turn + 1) * gamma + high) % 2 ** (bits // 2)
            if (index := high * 2 ** (bits // 2) + low) < samples:
                return index

    assert shuffled(0, "web", 10, np.arange(20)).tolist() == [
        3,
        7,
        6,
        5,
        1,
        4,
        2,
        8,
        0,
        9,
        9,
        4,
        2,
        7,
        3,
        0,
        1,
        5,
        6,
        8,
    ]
    for samples in (1, 10, 64, 65, 1000, 5 * 10**9):
        positions = [0, 1, 7, samples, 3 * samples + 2]
        expected = [as_documented(-3, "données", samples, position) for position in positions]
        assert shuffled(-3, "données", samples, np.array(positions)).tolist() == expected


def test_each_pass_is_a_permutation_with_every_sample_anywhere():
    passes = shuffled(1, "web", 12, np.arange(12 * 6000)).reshape(-1, 12)
    assert (np.sort(passes) == np.arange(12)).all()
    assert np.abs(np.array([np.bincount(column) for column in passes.T]) - 500).max() < 100


def test_a_stored_state_of_format_1_goes_on_with_its_passes():
    stored = json.loads(FIXTURE.read_text())
    sampler = mixture(weights={"web": 0, "code": 1, "chat": 0}, steps=400, window=1)
    sampler.load_state_dict(stored["state"])
    rest = [index for batch in sampler for index in batch]
    unserved = set(range(900, 1200)) - set(stored["served"])
    assert sampler.remaining == 400 - stored["state"]["step"]
    assert 0 < len(unserved) < 300
    assert len(unserved - set(rest[: len(unserved) + 4])) == 0
    assert len(set(rest[: len(unserved) - 4]) - unserved) == 0


def test_a_state_that_cannot_be_followed_is_refused():
    state = mixture().state_dict(9)
    changed = SIZES | {"code": SIZES["code"][::-1]}
    for sampler, given, message in [
        (mixture(changed), state, "other sizes of 'code'"),
        (mixture({"web": SIZES["web"], "py": SIZES["code"]}, weights=None), state, "Call it 'code'"),
        (mixture(seed=4), state, "Pass seed=0"),
        (mixture({"other": [3]}, weights=None), state, "Keep each source's name"),
        (mixture(), state | {"step": 10}, "damaged"),
        (mixture(), state | {"format": 3}, "Upgrade"),
        (mixture(), eb.BatchSampler([1], 4).state_dict(), "not a mixture's"),
    ]:
        with pytest.raises(ValueError, match=message):
            sampler.load_state_dict(given)
    mixture({name: np.array(one, np.float32) for name, one in SIZES.items()}).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"web": 1}}, "Give each source a weight"),
        ({"weights": [5, 4, 1]}, "Pass a dict"),
        ({"weights": WEIGHTS | {"web": -1}}, r"weights\['web'\] is -1"),
        ({"weights": dict.fromkeys(SIZES, 0)}, "all 0"),
        ({"weights": {5: WEIGHTS}}, "Begin one at step 0"),
        ({"sizes": [1, 2]}, "Pass a dict"),
        ({"sizes": SIZES | {"code": [3, float("nan")]}}, r"sizes\['code'\]\[1\]: the size is nan"),
        ({"sizes": SIZES | {"code": [3, 129]}}, r"sizes\['code'\]\[1\]: the size 129 is over the budget of 128"),
        ({"sizes": SIZES | {"code": []}}, "'code': it has no samples"),
        ({"sizes": SIZES | {"code": [0, 0]}}, "'code' has a weight, but"),
        ({"window": 10**8}, "Pass a smaller window"),
        ({"steps": 0}, "steps is 0"),
    ],
)
def test_a_mistake_is_refused_at_the_call(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mixture(**options)


def test_oversize_samples_are_dropped_or_go_alone_and_no_slot_is_empty():
    sizes, options = {"a": [5, 500, 6, 7] * 5, "b": [100] * 3}, {"weights": None, "rank": 4, "ranks": 5}
    dropping = mixture(sizes, oversize="drop", **options)
    assert {index for step in all_steps(dropping) for batch in step for index in batch} == {
        index for index in range(23) if index % 4 != 1 or index > 19
    }
    batches = [batch for step in all_steps(mixture(sizes, oversize="alone", **options)) for batch in step]
    assert min(map(len, batches)) == 1
    assert {len(batch) for batch in batches if ((batch % 4 == 1) & (batch < 20)).any()} == {1}


def test_every_dimension_and_the_count_are_kept_within_their_limits():
    rng = np.random.default_rng(0)
    sizes = {"a": rng.integers(1, 30, (400, 2)), "b": rng.integers(0, 60, (200, 2))}
    flat, options = np.concatenate(list(sizes.values())), {"layout": ["packed", "padded"], "max_samples": 6}
    for batch in mixture(sizes, (128, 200), weights={"a": 1, "b": 1}, **options):
        assert flat[batch, 0].sum() <= 128 and flat[batch, 1].max() * len(batch) <= 200 and 0 < len(batch) <= 6


def test_workers_that_draw_ahead_do_not_move_the_state():
    whole, sampler = list(mixture(window=2)), mixture(window=2)
    steps = sampler.steps(
        DataLoader(range(1700), batch_sampler=sampler, collate_fn=list, num_workers=1, prefetch_factor=9)
    )
    assert [step.batches[0] for step in itertools.islice(steps, 5)] == whole[:5]
    assert sampler.state_dict() == mixture(window=2).state_dict(5)

    first, second = (
        StatefulDataLoader(range(1700), batch_sampler=mixture(window=2), collate_fn=list, num_workers=1) for _ in "12"
    )
    assert list(itertools.islice(first, 7)) == whole[:7]
    second.load_state_dict(first.state_dict())
    assert list(second) == whole[7:]


def test_two_processes_share_the_steps_and_notice_different_weights():
    first, second = on_ranks(2, stream_jobs.mixture, SIZES, WEIGHTS)
    assert [first[0], second[0]] == [list(mixture(rank=rank, ranks=2)) for rank in range(2)]
    assert "same weights" in first[1] and first[1] == second[1]


@pytest.mark.long
def test_more_samples_than_an_int32_holds_need_no_memory_each():
    sizes = {"vast": np.broadcast_to(np.uint8(9), 2**31 + 5), "after": [4] * 100}
    list(mixture())
    tracemalloc.start()
    batches = list(mixture(sizes, weights={"vast": 9, "after": 1}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(map(max, batches)) > 2**31 + 5
    assert peak < 50e6


@pytest.mark.parametrize("ranks", [8, 64])
def test_real_sources_hold_their_shares_in_level_steps(real, ranks):
    sizes = {name: real(name) for name in ("openchat", "squad_bert384", "wikipedia_1m")}
    options = {"rank": 0, "ranks": ranks, "steps": 200}
    weights = dict(zip(sizes, (2, 1, 7), strict=True))
    steps = list(all_steps(mixture(sizes, 8192, weights=weights, cost=corpora.LONG_COST, **options)))
    held = by_source(steps, sizes)
    assert np.abs(held.cumsum(0) / held.sum(1).cumsum()[:, None] - [0.2, 0.1, 0.7])[99:].max() < 0.001
    assert (held / held.sum(1, keepdims=True)).std(0).max() < 0.02
    assert held.sum() / (200 * ranks * 8192) > 0.99
    assert measures.step_efficiency(*as_distinct(steps, sizes), "packed", 1 / 24576) > 0.99

    sizes = {name: real(name) for name in corpora.DURATIONS}
    steps = list(all_steps(mixture(sizes, 200, weights=dict.fromkeys(sizes, 1), layout="padded", **options)))
    held = by_source(steps, sizes)
    assert np.abs(held.cumsum(0) / held.sum(1).cumsum()[:, None] - 0.25)[99:].max() < 0.001
    assert measures.step_efficiency(*as_distinct(steps, sizes), "padded") > 0.96


def as_distinct(steps, sizes):
    """Number the servings, since a later pass is as useful as the first."""
    numbers, served = itertools.count(), np.concatenate([batch for step in steps for batch in step])
    renumbered = [[np.fromiter(numbers, int, len(batch)) for batch in step] for step in steps]
    return renumbered, np.concatenate(list(sizes.values()))[served]
