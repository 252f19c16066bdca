"""Streams of `Shards`, on simulated ranks. A sample is its shard's number × 10,000, plus its offset."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pytest
from torch.utils.data import DataLoader

import evenbatch as eb
from evenbatch import Shards
from evenbatch.sampler._internal import shards_of_datasets_stream

from support.stream_jobs import size_of


class Files:
    """Shards of these lengths, which count how often each is opened."""

    def __init__(self, lengths, first=0):
        self.lengths, self.first, self.opened = list(lengths), first, Counter()

    def __call__(self, number):
        self.opened[number] += 1
        return self.samples_of(number)

    def samples_of(self, number):
        start = (self.first + number) * 10_000
        return range(start, start + self.lengths[number])

    def shards(self, **options):
        return Shards(self, len(self.lengths), **options)

    def samples(self):
        return [sample for number in range(len(self.lengths)) for sample in self.samples_of(number)]


def stream(samples, budget=64, **options):
    return eb.Stream(samples, budget, **{"size": size_of, "window": 8, **options})


def on_ranks(ranks, sources, states=None, **options):
    streams = [stream(sources(), rank=rank, ranks=ranks, **options) for rank in range(ranks)]
    for current in streams if states else ():
        current.load_state_dict(json.loads(json.dumps(states)))
    return streams


def real_samples(current, steps=None):
    batches = (pair for step in islice(current.steps(), steps) for pair in zip(step.batches, step.real, strict=True))
    return [sample for batch, real in batches if real for sample in batch]


def run(streams, steps=None):
    """A rank that ended with its own share, before the save, is in the next epoch already."""
    served = [sample for current in streams if not current.epoch for sample in real_samples(current, steps)]
    return served, [current.state_dict() for current in streams]


@pytest.mark.parametrize(("count", "ranks"), [(1, 1), (1, 4), (3, 4), (7, 3), (13, 3), (12, 9)])
def test_each_epoch_serves_each_sample_once_in_a_new_order(count, ranks):
    files = Files([180] * count)
    streams = on_ranks(ranks, files.shards)
    epochs = [[real_samples(current) for current in streams] for _ in range(2)]
    assert all(sorted(np.concatenate(shares)) == files.samples() for shares in epochs) and epochs[0] != epochs[1]
    if count < 4 * ranks:
        assert {len(share) for share in epochs[0]} == {180 * count // ranks}
    else:
        assert set(files.opened.values()) == {2} and set(epochs[0][0]) != set(epochs[1][0])


def test_a_few_shards_mix_unless_nothing_is_shuffled():
    files = Files([500] * 12)
    assert len({sample // 10_000 for sample in real_samples(stream(files.shards()), 8)}) == 4
    assert len({sample // 10_000 for sample in real_samples(stream(files.shards(interleave=9)), 8)}) == 9
    assert max(real_samples(stream(files.shards(), shuffle=False), 80)) < 10_000


def check_chain(seed, resumes, most_in_shard):
    rng = np.random.default_rng(seed)
    counts = rng.choice([1, 2, 5, 11, 40], rng.integers(1, 4))
    blend = {
        str(number): Files(rng.integers(0, 2 * most_in_shard // count + 2, count), first=100 * number)
        for number, count in enumerate(counts)
    }
    served, states, ranks = [], None, 1
    for done in range(resumes + 1):
        ranks = ranks if rng.random() < 0.3 else int(rng.integers(1, 10))
        options = {
            "budget": int(rng.choice([40, 64])),
            "layout": str(rng.choice(["packed", "padded"])),
            "window": int(rng.choice([1, 3, 8])),
            "accumulate": int(rng.integers(1, 3)),
            "weights": {name: int(rng.integers(1, 5)) for name in blend},
        }
        interleave = int(rng.integers(1, 6))
        sources = {name: files.shards(interleave=interleave) for name, files in blend.items()}
        more, states = run(
            on_ranks(ranks, sources.copy, states, **options), rng.integers(4) if done < resumes else None
        )
        served += more
    assert sorted(served) == [sample for files in blend.values() for sample in files.samples()]


@pytest.mark.parametrize("seed", range(10))
def test_a_chain_of_resumes_on_any_ranks_loses_and_repeats_nothing(seed):
    check_chain(seed, resumes=12, most_in_shard=250)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(100, 106))
def test_a_chain_of_200_resumes_on_1_to_9_ranks_loses_and_repeats_nothing(seed):
    check_chain(seed, resumes=200, most_in_shard=4000)


@pytest.mark.parametrize("lengths", [[70, 3, 0, 41, 9, 60, 1, 25, 33, 12, 50, 7], [150]])
def test_on_the_same_ranks_a_ranks_own_state_gives_the_identical_rest(lengths):
    def build():
        return stream(Files(lengths).shards(), rank=1, ranks=2, window=5, empty="filler")

    whole, state = list(build()), build().state_dict()
    for step in range(len(whole)):
        rest, moved = build(), build()
        rest.load_state_dict(state)
        assert list(rest) == whole[step:]
        moved.load_state_dict(state)
        next(iter(moved))
        state = moved.state_dict()


@pytest.mark.parametrize("ranks", [3, 2, 7])
@pytest.mark.parametrize("stop", [7, 15, 30])
def test_a_resume_opens_each_unfinished_shard_once_and_no_finished_one(ranks, stop):
    files = Files(np.random.default_rng(stop).integers(1, 25, 40))
    served, states = run(on_ranks(3, files.shards), stop)
    files.opened.clear()
    rest, _ = run(on_ranks(ranks, files.shards, states))
    assert sorted(served + rest) == files.samples()
    assert files.opened == Counter({sample // 10_000 for sample in rest})


@pytest.mark.parametrize("lossy", [False, True])
def test_a_shard_with_a_state_of_its_own_is_not_read_from_its_start_unless_that_state_is_wrong(lossy):
    class Counting:
        def __init__(self, number):
            self.at = 0

        def __iter__(self):
            while self.at < 5000:
                reads.append(self.at)
                self.at += 1
                yield self.at - 1

        def state_dict(self):
            return {"at": self.at + 9 * lossy}

        def load_state_dict(self, state):
            self.at = state["at"]

    reads, options = [], {"budget": 640, "layout": "packed"}
    served, states = run(on_ranks(2, lambda: Shards(Counting, 1), **options), 45)
    reads.clear()
    rest, _ = run(on_ranks(3, lambda: Shards(Counting, 1), states, **options))
    assert sorted(served + rest) == list(range(5000))
    assert min(reads) == 0 if lossy else min(rest) - 1400 < min(reads)


def rows_of(number):
    """A `datasets` stream, which would divide itself among a loader's workers if it saw them."""
    start = number * 10_000
    return datasets.Dataset.from_dict({"id": range(start, start + 20 + 9 * number)}).to_iterable_dataset()


def test_workers_decode_and_change_no_batch_and_their_number_may_change():
    def build(workers, **options):
        loader = DataLoader(Shards(rows_of, 7), batch_size=None, num_workers=workers, collate_fn=lambda row: row["id"])
        return stream(loader, **options)

    whole, first, second = list(build(0)), build(2), build(2)
    assert sorted(np.concatenate(whole)) == [row["id"] for row in Shards(rows_of, 7)]
    served = list(islice(first, 21))
    second.load_state_dict(first.state_dict())
    served += islice(second, 20)
    assert served == whole[:41]
    third = build(3)
    third.load_state_dict(second.state_dict())
    assert sorted(np.concatenate([*served, *third])) == sorted(np.concatenate(whole))
    assert len(list(DataLoader(Shards(rows_of, 7), num_workers=2))) == sum(map(len, whole))


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_stored_state_of_format_2_serves_the_rest(ranks):
    stored = json.loads((Path(__file__).parents[1] / "fixtures" / "stream-state-2-shards.json").read_text())
    files = Files(range(40, 101, 15))
    rest, _ = run(on_ranks(ranks, files.shards, stored["states"]))
    assert rest and sorted(stored["served"] + rest) == files.samples()


def test_a_failure_names_the_shard_and_loses_nothing():
    def read(number):
        for sample in files(number):
            if sample in failing:
                raise OSError(failing.pop())
            yield sample

    files, failing, served = Files([60] * 6), {30_041}, []
    current = stream(Shards(read, 6))
    with pytest.raises(OSError, match="shard 3 of samples"):
        served.extend(current)
    assert sorted(np.concatenate([*served, *current])) == files.samples()
    with pytest.raises(ValueError, match="samples, shard 2, sample 7: the size 99 is over"):
        list(stream(files.shards(), size=lambda sample: 99 if sample == 20_007 else 1))


def test_states_and_shards_that_do_not_belong_together_are_refused():
    files = Files([90] * 8)
    _, states = run(on_ranks(2, files.shards), 10)
    _, later = run(on_ranks(2, files.shards), 11)
    _, reseeded = run(on_ranks(2, files.shards, seed=1), 10)
    _, plain = run(on_ranks(2, lambda: range(900)), 10)
    for ranks, samples, given, message in [
        (3, files.shards(), states[0], "a list with the states of all 2"),
        (3, files.shards(), [states[0], states[0]], "a list with the states of all 2"),
        (3, files.shards(), [states[0], later[1]], "not from one step"),
        (3, files.shards(), [states[0], reseeded[1]], "not from one run"),
        (3, range(900), plain, "Only a stream of evenbatch.Shards"),
        (2, files.shards(), plain, "state is of a plain iterable"),
        (2, range(900), states, "state is of Shards"),
        (3, Files([90] * 9).shards(), states, "has 9 shards, and the state is of 8"),
        (3, Shards(lambda number: files(7 - number), 8), states, "has other samples at 0"),
        (2, Shards(lambda number: files(7 - number), 8), states, "has other samples at 0"),
        (3, Files([5] * 8).shards(), states, "has 5 samples, and had more"),
        (2, files.shards(), states[0] | {"source_states": {"": {}}}, "damaged"),
        (3, {"web": files.shards()}, states, "Keep each source's name"),
    ]:
        with pytest.raises(ValueError, match=message):
            other = stream(samples, rank=0, ranks=ranks)
            other.load_state_dict(given)
            list(other.steps())


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (lambda: Shards(["a.tar"], 1), "Pass a function"),
        (lambda: Shards(range, 0), "count is 0"),
        (lambda: Shards(str, 2), "Return an iterable"),
        (lambda: DataLoader(Shards(range, 2)), "batch_size=None"),
    ],
)
def test_a_mistake_is_refused(samples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(stream(samples()))


def test_a_shuffled_parquet_stream_does_not_sleep_at_the_end_of_each_file(tmp_path, monkeypatch):
    files = [str(tmp_path / f"{number}.parquet") for number in range(3)]
    for number, file in enumerate(files):
        datasets.Dataset.from_dict({"id": list(range(30 * number, 30 * number + 30))}).to_parquet(file)
    rows = datasets.IterableDataset.from_parquet(files, cache_dir=str(tmp_path)).shuffle(seed=0, buffer_size=8)
    monkeypatch.setattr("time.sleep", (slept := []).append)
    expected = [row for number in range(3) for row in rows.shard(3, number)]
    slept.clear()
    assert list(shards_of_datasets_stream(rows)) == expected
    assert not slept
