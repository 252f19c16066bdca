import base64
import io
import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import evenbatch as eb

from support.oracle import AWKWARD, random_case

SIZES = np.random.default_rng(0).integers(1, 100, 600)
FIXTURES = Path(__file__).parents[1] / "fixtures"


def run(sizes, budget, state, stop, ranks, **options):
    """Run every rank for `stop` steps. Return the real batches of each step, and the state after them."""
    steps, states = [], []
    for rank in range(ranks):
        sampler = eb.BatchSampler(sizes, budget, rank=rank, ranks=ranks, empty="filler", **options)
        if state is not None:
            sampler.load_state_dict(json.loads(json.dumps(state)))
            sampler.set_epoch(sampler.epoch)
        steps.append(list(islice(sampler.steps(sampler), stop)))
        states.append(sampler.state_dict())
    assert all(other == states[0] for other in states)
    return [
        [batch for step in across for batch, real in zip(step.batches, step.real, strict=True) if real]
        for across in zip(*steps, strict=True)
    ], states[0]


def samples_in(steps):
    return sorted(sample for step in steps for batch in step for sample in batch)


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_stopping_anywhere_under_the_same_options_changes_nothing(layout):
    options = {"ranks": 2, "layout": layout, "epoch": 3}
    whole, _ = run(SIZES, 200, None, None, **options)
    for stop in range(len(whole) + 1):
        first, state = run(SIZES, 200, None, stop, **options)
        second, state = run(SIZES, 200, state, 3, **options | {"epoch": 0})
        assert first + second + run(SIZES, 200, state, None, **options)[0] == whole


@pytest.mark.parametrize("shape", AWKWARD)
def test_each_sample_is_served_once_whatever_changes_between_stops(shape):
    rng = np.random.default_rng(list(AWKWARD).index(shape))
    for _ in range(12):
        sizes, budget, options = random_case(rng, shape, rng.choice(["padded", "packed"]))
        options["oversize"] = "alone"
        state, served = None, []
        for stop in [*rng.integers(0, 8, 3).tolist(), None]:
            options |= {"ranks": int(rng.integers(1, 4)), "seed": int(rng.integers(2))}
            if np.isscalar(budget):
                budget = budget * rng.choice([0.8, 1, 2])
            steps, state = run(sizes, budget, state, stop, **options)
            served += steps
        assert samples_in(served) == list(range(len(sizes)))


def test_a_replanned_rest_is_itself_resumed_exactly():
    _, state = run(SIZES, 200, None, 20, ranks=2)
    rest, _ = run(SIZES, 300, state, None, ranks=3)
    first, state = run(SIZES, 300, state, 5, ranks=3)
    assert first + run(SIZES, 300, state, None, ranks=3)[0] == rest


def test_a_larger_budget_serves_what_was_dropped():
    first, state = run(SIZES, 80, None, 30, ranks=2, oversize="drop")
    assert samples_in(first + run(SIZES, 100, state, None, ranks=2, oversize="drop")[0]) == list(range(len(SIZES)))


@pytest.mark.parametrize("budget", [200, 500])
def test_a_loaded_position_lasts_until_a_later_epoch(budget):
    _, state = run(SIZES, 200, None, 20, ranks=1, epoch=2)
    sampler, fresh = (eb.BatchSampler(SIZES, budget, epoch=epoch) for epoch in (0, 3))
    sampler.load_state_dict(state)
    assert sampler.remaining < len(sampler) == len(fresh)
    with pytest.raises(ValueError, match=r"from epoch 2.*range\(sampler.epoch, epochs\)"):
        sampler.set_epoch(1)
    first = next(iter(sampler))
    sampler.set_epoch(2)
    rest = list(sampler)
    assert (sampler.epoch, rest[0], len(rest)) == (2, first, sampler.remaining)
    sampler.set_epoch(3)
    assert list(sampler) == list(fresh)


def test_consumed_rounds_down_and_counts_from_the_start_of_the_pass():
    sampler = eb.BatchSampler(SIZES, 200, accumulate=4)
    whole = list(sampler)
    for left in (8, 16):
        sampler.load_state_dict(sampler.state_dict(consumed=11))
        assert list(sampler) == whole[left:]
    with pytest.raises(ValueError, match="since the pass began"):
        sampler.state_dict(consumed=len(whole))


def test_a_state_after_every_batch_encodes_the_samples_only_a_few_times():
    sampler = eb.BatchSampler(np.ones(50_000), 10)
    states = [sampler.state_dict() for _ in sampler]
    assert len({id(state["served"]) for state in states}) <= 33
    assert len(json.dumps(states[2500])) < 50_000 / 2


def test_a_state_loads_with_weights_only():
    sampler, stored = eb.BatchSampler(SIZES, 200, epoch=np.int64(1)), io.BytesIO()
    torch.save(sampler.state_dict(consumed=np.int64(7)), stored)
    stored.seek(0)
    sampler.load_state_dict(torch.load(stored, weights_only=True))
    assert sampler.remaining == len(sampler) - 7


@pytest.mark.parametrize("sizes", [SIZES[:-1], SIZES[::-1], SIZES + (np.arange(600) == 300)])
def test_other_sizes_are_refused(sizes):
    with pytest.raises(ValueError, match="other sizes"):
        eb.BatchSampler(sizes, 200).load_state_dict(eb.BatchSampler(SIZES, 200).state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "Upgrade evenbatch"),
        ({"served": "AAAA"}, "damaged"),
        ({"served": None}, "damaged"),
        ({"next": "////////"}, "damaged"),
        ({"next": base64.b64encode(b"\xff" * 4).decode(), "taken": 1}, "damaged"),
        ({"taken": 10**6}, "damaged"),
        ({"epoch": -1}, "damaged"),
        ({"samples": 10**15}, "damaged"),
    ],
)
def test_a_bad_state_is_refused_and_the_position_kept(change, message):
    sampler = eb.BatchSampler(SIZES, 200)
    state = sampler.state_dict(consumed=7)
    sampler.load_state_dict(state)
    with pytest.raises(ValueError, match=message):
        sampler.load_state_dict(state | change)
    assert sampler.state_dict() == state


def test_one_changed_character_is_refused_or_changes_nothing():
    _, first = run(SIZES, 200, None, 20, ranks=1)
    rest, state = run(SIZES, 300, first, None, ranks=1)[0][7:], run(SIZES, 300, first, 7, ranks=1)[1]
    text, refused = json.dumps(state), 0
    sampler = eb.BatchSampler(SIZES, 300)
    for at, letter in enumerate(text):
        if letter.isalnum():
            try:
                sampler.load_state_dict(json.loads(text[:at] + ("2" if letter != "2" else "3") + text[at + 1 :]))
            except ValueError:
                refused += 1
            else:  # only the checksum's own name can be changed
                assert [[batch] for batch in sampler] == rest
    assert refused == sum(map(str.isalnum, text)) - len("checksum")


def test_a_rest_that_cannot_fill_its_slots_names_the_remedy():
    sampler = eb.BatchSampler(SIZES, 200)
    with pytest.raises(ValueError, match=r'rest of epoch 0.*empty="filler"'):
        eb.BatchSampler(SIZES, 900, rank=0, ranks=32).load_state_dict(sampler.state_dict(consumed=len(sampler) - 1))


@pytest.mark.parametrize("name", ["mid-epoch", "replanned", "checksum"])
@pytest.mark.parametrize(("budget", "ranks"), [(200, 2), (333, 5)])
def test_a_stored_state_of_format_1_resumes(name, budget, ranks):
    stored = json.loads((FIXTURES / f"state-1-{name}.json").read_text())
    steps, state = run(stored["sizes"], budget, stored["state"], None, ranks=ranks)
    assert sorted(stored["served"] + samples_in(steps)) == list(range(len(stored["sizes"])))
    assert state["epoch"] == 3


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stops", [(0, 5), (7, 30), (-1, 4), (3, -1)])
def test_a_stateful_loader_resumes_twice_over_two_epochs(workers, stops):
    def train(saved, stop):
        sampler, served = eb.BatchSampler(SIZES, 400), []
        loader = StatefulDataLoader(range(600), batch_sampler=sampler, collate_fn=list, num_workers=workers)
        if saved:
            loader.load_state_dict(saved["loader"])
        for epoch in range(saved["epoch"] if saved else 0, 3):
            sampler.set_epoch(epoch)
            for batch in loader:
                served.append(batch)
                if stop >= 0 and len(served) == stop + 1:
                    return served, {"epoch": epoch, "loader": loader.state_dict()}
            if stop == -1:
                return served, {"epoch": epoch + 1, "loader": loader.state_dict()}
        return served, None

    served, saved = [], None
    for stop in (*stops, -2):
        more, saved = train(saved, stop)
        served += more
    assert served == train(None, -2)[0]
