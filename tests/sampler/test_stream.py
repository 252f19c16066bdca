import io
import itertools
import json
import signal
import tarfile
import weakref
from pathlib import Path

import corpora
import datasets
import numpy as np
import pytest

import evenbatch as eb

from support import stream_jobs
from support.launch import on_ranks
from support.stream_jobs import size_of

FIXTURE = Path(__file__).parents[1] / "fixtures" / "stream-state-1.json"


def stream(samples, budget=64, **options):
    return eb.Stream(samples, budget, **{"size": size_of, "window": 8, **options})


def flat(batches):
    return [sample for batch in batches for sample in batch]


def real_batches(steps):
    return [batch for step in steps for batch, real in zip(step.batches, step.real, strict=True) if real]


class Counter:
    """A source with a state, which counts what is read from it."""

    def __init__(self, start, stop):
        self.at, self.stop, self.reads = start, stop, 0

    def __iter__(self):
        while self.at < self.stop:
            self.at, self.reads = self.at + 1, self.reads + 1
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("seed", range(40))
def test_any_chain_of_resumes_serves_each_sample_once_within_the_budget(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, rng.choice([2, 12, 70]), 600).tolist()
    ends = [0, *sorted(rng.integers(0, 600, rng.integers(3)).tolist()), 600]
    kinds, served, state, options = rng.choice([Counter, range], 3), [], None, None
    while True:
        if not options or rng.random() < 0.5:
            options = {
                "budget": int(rng.integers(60, 200)),
                "layout": str(rng.choice(["packed", "padded"])),
                "window": int(rng.choice([1, 3, 16])),
                "accumulate": int(rng.integers(1, 4)),
                "by": str(rng.choice(["size", "samples"])),
                "fair": rng.choice([None, True, False]),
                "max_samples": rng.choice([None, 5]),
                "weights": {str(number): int(rng.integers(1, 9)) for number in range(len(ends) - 1)},
            }
        sources = {str(number): kinds[number](*span) for number, span in enumerate(itertools.pairwise(ends))}
        current = stream(sources, size=sizes.__getitem__, oversize="alone", **options)
        if state:
            current.load_state_dict(json.loads(json.dumps(state)))
        if current.epoch or not (batches := real_batches(itertools.islice(current.steps(), int(rng.integers(1, 20))))):
            break
        for held in ([sizes[sample] for sample in batch] for batch in batches):
            occupied = sum(held) if options["layout"] == "packed" else len(held) * max(held)
            assert len(held) == 1 or (occupied <= options["budget"] and len(held) <= (options["max_samples"] or 600))
        served, state = served + flat(batches), current.state_dict()
    assert sorted(served) == list(range(600))


@pytest.mark.parametrize("kind", [Counter, range])
def test_the_rest_is_identical_after_a_resume_at_any_step(kind):
    def build():
        weights = {0: {"a": 3, "b": 1}, 11: {"a": 1, "b": 1}}
        return stream({"a": kind(0, 150), "b": kind(150, 200)}, weights=weights, accumulate=2, layout="packed")

    whole, state = list(build().steps()), build().state_dict()
    for step in range(len(whole) + 1):
        rest, moved = build(), build()
        rest.load_state_dict(state)
        assert list(rest.steps()) == whole[step:]
        moved.load_state_dict(state)
        next(moved.steps(), None)
        state = moved.state_dict()


def test_a_source_with_a_state_is_read_again_for_at_most_four_windows():
    first, source = stream(Counter(0, 10**9)), Counter(0, 10**9)
    a_window = len(flat(itertools.islice(first, 803))) / 100
    second = stream(source)
    second.load_state_dict(first.state_dict())
    assert next(iter(second)) == next(iter(first))
    assert source.reads <= 4 * a_window


def test_at_most_two_windows_are_held_and_no_sample_waits_longer():
    class Sample:
        def __init__(self, number):
            self.number = number
            alive.add(self)

    alive, most, newest = weakref.WeakSet(), 0, 0
    samples = map(Sample, itertools.count())
    for batch in itertools.islice(
        stream(samples, size=lambda one: size_of(one.number), window=32, layout="packed"), 640
    ):
        most, newest = max(most, len(alive)), max(newest, *(one.number for one in batch))
        assert newest - min(one.number for one in batch) <= 32 * 4 * 2
    assert most <= 32 * 4 * 2  # a batch holds four


@pytest.mark.parametrize("by", ["size", "samples"])
def test_sources_are_drawn_by_weight_until_one_ends(by, caplog):
    sources = {"short": itertools.repeat(2), "long": itertools.repeat(20), "few": [7] * 9, "off": itertools.repeat(1)}
    weights = {"short": 1, "long": 3, "few": 1, "off": 0}
    counts = np.bincount(flat(itertools.islice(stream(sources, size=int, weights=weights, by=by), 800)))
    amounts = counts * np.arange(21) if by == "size" else counts
    assert (counts[7], counts[1]) == (9, 0)
    assert amounts[20] / amounts[2] == pytest.approx(3, rel=0.01)
    assert caplog.text.count("samples['few'] has ended after 9") == 1


def test_a_later_stage_is_reached_when_the_sources_of_this_one_end():
    weights = {0: {"a": 1, "b": 0}, 500: {"a": 0, "b": 1}}
    served = flat(stream({"a": range(50), "b": range(50, 90)}, weights=weights))
    assert [sorted(served[:50]), sorted(served[50:])] == [list(range(50)), list(range(50, 90))]


def test_a_loop_goes_on_where_the_last_stopped_and_then_begins_an_epoch():
    numbers = stream(range(200))
    first = [next(iter(numbers)), *numbers]
    second = list(numbers)
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(200))
    assert first != second and numbers.epoch == 1
    once = stream(iter(range(200)))
    assert list(once) == first
    with pytest.raises(ValueError, match="is an iterator, and has been read"):
        list(once)


def test_the_epoch_after_a_resumed_one_is_whole():
    def build():
        return stream(
            datasets.Dataset.from_dict({"id": range(300)}).to_iterable_dataset(3), size=lambda row: size_of(row["id"])
        )

    first, second = build(), build()
    served = flat(itertools.islice(first, 50))
    second.load_state_dict(first.state_dict())
    assert sorted(row["id"] for row in served + flat(second)) == list(range(300))
    assert len(flat(second)) == 300

    served, third = flat(itertools.islice(second, 2)), build()  # early in a later epoch
    third.load_state_dict(second.state_dict())
    with pytest.raises(ValueError, match="served again"):
        third.set_epoch(1)
    assert sorted(row["id"] for row in served + flat(third)) == list(range(300))


def test_a_state_from_after_the_end_begins_the_next_epoch_as_the_stream_does():
    first, second, third = (stream(range(200)) for _ in range(3))
    list(first)
    second.load_state_dict(first.state_dict())
    third.load_state_dict(second.state_dict())
    following = list(first)
    assert (second.epoch, list(second)) == (1, following)
    third.set_epoch(0)  # by a loop that saved its own count of epochs
    assert list(third) == []
    third.set_epoch(1)
    assert list(third) == following


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize("window", [1, 2, 4, 7, 256])
@pytest.mark.parametrize(("size", "budget", "count"), [(20, 4000, 200), (7, 100, 14), (0.5, 5.2, 10)])
def test_equal_sizes_fill_whole_batches_at_any_window(layout, window, size, budget, count):
    for samples in ([size] * 30 * count, {"a": [size] * 20 * count, "b": [size] * 10 * count}):
        batches = stream(samples, budget, size=float, window=window, layout=layout)
        assert list(map(len, batches)) == [count] * 30


def test_a_resume_at_a_windows_end_may_accumulate_more():
    first, second = (stream([10] * 200, 100, size=int, window=4, accumulate=count) for count in (1, 2))
    list(itertools.islice(first.steps(), 4))
    second.load_state_dict(first.state_dict())
    assert len(list(second.steps())) == 8


def test_a_padded_blend_fills_its_batches_at_the_smallest_window():
    sources = {"short": itertools.repeat(4), "long": itertools.repeat(256)}
    batches = list(itertools.islice(stream(sources, 1024, size=int, window=1), 256))
    assert sum(flat(batches)) > 0.97 * 256 * 1024


def test_many_sources_hold_one_sample_each_beyond_the_window():
    sources = {str(number): Counter(number, 10**6) for number in range(500)}
    served = flat(itertools.islice(stream(sources, layout="packed"), 8))
    assert sum(source.reads for source in sources.values()) <= 500 + 1.5 * len(served)


def test_a_source_that_does_not_start_again_is_refused_in_the_next_epoch():
    numbers = stream(Counter(0, 50))
    list(numbers)
    with pytest.raises(ValueError, match="has been read"):
        list(numbers)


def test_a_state_that_cannot_be_followed_is_refused():
    first = stream(range(900))
    list(itertools.islice(first, 30))
    state = first.state_dict()
    for other, given, message in [
        (stream(range(1, 900)), state, "samples is not repeatable"),
        (stream(range(20)), state, "samples is not repeatable"),
        (stream(range(900), rank=0, ranks=2), state, "saved on 1 ranks"),
        (stream(range(900), rank=0, ranks=2), stream([], rank=1, ranks=2).state_dict(), "rank 1's"),
        (stream({"web": range(900)}), state, "Keep each source's name"),
        (stream(range(900)), state | {"done": 0}, "damaged"),
        (stream(range(900)), state | {"source_states": {}}, "damaged: source_states"),
        (stream(range(900)), state | {"source_states": None}, "damaged: source_states"),
        (stream(Counter(0, 900)), state | {"source_states": {"": {}}}, "entry in source_states"),
        (stream(range(900)), state | {"format": 3}, "Upgrade"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(given)
            next(iter(other))


def test_a_stored_state_of_format_1_serves_the_rest():
    stored, rest = json.loads(FIXTURE.read_text()), stream({"a": Counter(0, 300), "b": range(300, 400)})
    rest.load_state_dict(stored["state"])
    assert sorted(stored["served"] + flat(rest)) == list(range(400))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (-1, "the size is -1"),
        (float("nan"), "the size is nan"),
        (None, "the size is None"),
        ("7", "the size is '7'"),
        ((1, 2), ""),
        (65, "the size 65 is over the budget of 64"),
    ],
)
def test_a_bad_size_is_named_by_its_source_and_position(bad, message):
    with pytest.raises((TypeError, ValueError), match=rf"samples\['b'\]\[77\]: {message}"):
        list(stream({"a": [3] * 200, "b": [5] * 77 + [bad, 5]}, size=lambda size: size))


@pytest.mark.parametrize("kind", [Counter, range])
@pytest.mark.parametrize("position", [5, 150])
def test_a_failure_names_the_position_and_loses_nothing(kind, position):
    failing = {position}

    def size(number):
        if number in failing:
            raise OSError(failing.pop())
        return size_of(number)

    numbers, served = stream(kind(0, 300), size=size), []
    with pytest.raises(OSError, match=rf"samples\[{position}\]"):
        served.extend(numbers)
    assert sorted(flat(served) + flat(numbers)) == list(range(300))


def test_dropped_samples_are_logged(caplog):
    assert sorted(flat(stream([3, 99, 4, 99], size=int, oversize="drop"))) == [3, 4]
    assert "samples[1]" in caplog.text and "2 so far" in caplog.text


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ("text", {}, "Pass an iterable"),
        ([1], {"weights": {"a": 1}}, "single iterable"),
        ([1], {"budget": None}, "nothing limits a batch"),
        ([1], {"size": "duration"}, "Pass a function"),
        ([1], {"window": 0}, "window is 0"),
        ([{"input_ids": [1]}], {"size": len}, "number of keys"),
        ([1], {"accumulate": 2}, 'empty="filler"'),
    ],
)
def test_a_mistake_is_refused(samples, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(stream(samples, **options))


def test_two_processes_end_together_however_their_shares_do():
    first, second = on_ranks(2, stream_jobs.uneven)
    for case in ("apart", "resumed"):
        assert len(first[case]) == len(second[case])
        assert [sorted(flat(one[case])) for one in (first, second)] == [list(range(600)), list(range(600, 650))]
    assert len(first["nothing"]) == len(second["nothing"])
    assert all(real == [False, False] and all(batches) for batches, real in second["nothing"])
    assert "too few samples" in first["no fillers"] and first["no fillers"] == second["no fillers"]
    assert "rank 1 failed" in first["raises"] and "by zero" in second["raises"]
    assert "same window" in first["window"] and first["window"] == second["window"]


def test_real_sources_on_two_processes_survive_a_kill(tmp_path):
    for number, (start, stop) in enumerate([(0, 400), (400, 500), (500, 800), (800, 900)]):
        datasets.Dataset.from_dict({"id": range(start, stop)}).to_parquet(tmp_path / f"{number}.parquet", batch_size=64)
        with tarfile.open(tmp_path / f"{number}.tar", "w") as archive:
            for sample in range(1000 + 70 * number, 1070 + 70 * number):
                member = tarfile.TarInfo(f"{sample}.txt")
                member.size = 4
                archive.addfile(member, io.BytesIO(str(sample).encode()))
    assert on_ranks(2, stream_jobs.killed_and_resumed, tmp_path, 45) == [-signal.SIGKILL] * 2
    first, second = on_ranks(2, stream_jobs.killed_and_resumed, tmp_path, None)
    assert len(first) == len(second)
    assert sorted(flat(first + second)) == [*range(900), *range(1000, 1280), *range(2000, 2300)]


@pytest.mark.parametrize("ranks", [8, pytest.param(64, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", [*corpora.DURATIONS, "openchat"])
def test_ranks_that_never_communicate_are_level(real, name, ranks):
    sizes, packed = real(name), name == "openchat"
    options = {"layout": "packed", "cost": corpora.LONG_COST} if packed else {}
    budget, found = 8192 if packed else max(32 * sizes.mean(), sizes.max()), {}
    for fair in (False, None):
        shares = (np.random.default_rng(rank).choice(sizes, 20_000).tolist() for rank in range(ranks))
        streams = [
            eb.Stream(one, budget, size=float, rank=r, ranks=ranks, fair=fair, **options)
            for r, one in enumerate(shares)
        ]
        steps = [[np.array(batch) for batch in step] for step in itertools.islice(zip(*streams, strict=True), 512)]
        useful = [[corpora.LONG_COST(batch).sum() if packed else batch.sum() for batch in step] for step in steps]
        paid = useful if packed else [[len(batch) * batch.max() for batch in step] for step in steps]
        found[fair] = np.mean(useful) / np.max(paid, axis=1).mean(), np.std([np.concatenate(s).mean() for s in steps])
    assert found[False][0] >= (0.99 if packed else 0.97)
    assert found[None][0] >= found[False][0] - 0.03
    assert found[None][1] < 0.7 * found[False][1]


def test_a_filler_is_no_empty_sample():
    stream = eb.Stream([[], [1, 2], [3, 4, 5]], 8, layout="packed", accumulate=4)
    (step,) = stream.steps()
    assert [batch for batch, real in zip(step.batches, step.real, strict=True) if not real] == [[[1, 2]]]
