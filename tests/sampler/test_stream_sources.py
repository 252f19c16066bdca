"""Sources that would lose or repeat samples: shuffle buffers, and ranks or workers that do not divide the data."""

from itertools import islice

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import evenbatch as eb
from evenbatch.sampler._internal import resumes_exactly

from support import stream_jobs
from support.launch import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
TABLE = datasets.Dataset.from_dict({"id": range(640)})


def shuffled(seed=1):
    return TABLE.to_iterable_dataset(8).shuffle(seed=seed, buffer_size=100)


def stream(source, size=lambda row: 64, **options):
    return eb.Stream(source, 512, size=size, window=8, collate=lambda rows: [row["id"] for row in rows], **options)


class Hiding:
    """A source whose state is lossy, in a way that cannot be seen from outside."""

    def __init__(self):
        self._rows = shuffled()
        self.state_dict, self.load_state_dict = self._rows.state_dict, self._rows.load_state_dict

    def __iter__(self):
        return iter(self._rows)


SOURCES = {
    "shuffled": shuffled,
    "mapped": lambda: shuffled().map(lambda row: {"twice": 2 * row["id"]}),
    "joined": lambda: datasets.concatenate_datasets([shuffled().take(300), shuffled().skip(300)]),
    "behind workers": lambda: StatefulDataLoader(shuffled(), batch_size=None, num_workers=2),
    "hidden": Hiding,
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("size", [lambda row: 64, lambda row: 40 + row["id"] % 50], ids=["equal", "uneven"])
def test_a_shuffle_buffer_loses_nothing_over_two_resumes(source, size):
    served, state = [], None
    for stop in (21, 19, None):
        current = stream(SOURCES[source](), size)
        if state:
            current.load_state_dict(state)
        served += islice(current, stop)
        state = current.state_dict()
    assert served == list(stream(SOURCES[source](), size))
    assert sorted(sample for batch in served for sample in batch) == list(range(640))


def test_only_a_shuffle_buffer_makes_a_datasets_state_unfit():
    plain = TABLE.to_iterable_dataset(8).map(lambda row: row).filter(bool)
    assert resumes_exactly(plain)
    assert not resumes_exactly(plain.shuffle(seed=0).map(lambda row: row))
    assert not resumes_exactly(datasets.interleave_datasets([plain, shuffled()]))


def test_other_samples_of_the_same_size_are_refused_and_augmented_ones_are_not():
    def resumed(source, **options):
        before, after = stream(source(0), **options), stream(source(1), **options)
        served = list(islice(before, 20))
        after.load_state_dict(before.state_dict())
        return sum(map(len, served + list(after)))

    with pytest.raises(ValueError, match=r"not repeatable.*check_samples=False"):
        resumed(shuffled)
    assert resumed(shuffled, check_samples=False) == 640
    assert resumed(lambda seed: [{"id": n, "noise": np.full(3, n + seed / 2)} for n in range(640)]) == 640


def test_set_epoch_reaches_what_is_behind_a_loader():
    rows, order = shuffled(), DistributedSampler(TABLE, 1, 0)
    stream(DataLoader(rows, batch_size=None)).set_epoch(3)
    stream(DataLoader(TABLE, batch_size=None, sampler=order)).set_epoch(4)
    assert (rows.epoch, order.epoch) == (3, 4)


class Undivided(IterableDataset):
    def __iter__(self):
        return ({"id": number} for number in range(100))


def test_workers_that_each_repeat_the_dataset_are_refused_before_the_first_batch():
    repeating = DataLoader(Undivided(), batch_size=None, num_workers=2)
    with pytest.raises(ValueError, match=r"2 workers of samples each give the same.*get_worker_info"):
        next(iter(eb.Stream(repeating, 1, size=lambda row: 1, window=1)))
    assert sum(map(len, stream(repeating, check_samples=False))) == 200
    assert sum(map(len, stream(DataLoader(stream_jobs.Numbers(range(100)), batch_size=None, num_workers=2)))) == 100


def test_ranks_with_the_same_samples_are_refused_and_those_with_their_own_are_not():
    first, second = on_ranks(2, stream_jobs.overlapping)
    assert first == second
    assert "the same seed on every rank" in first.pop("split after a shuffle each")
    refused = [name for name, error in first.items() if error]
    assert refused == list(first)[:5]
    assert all("Ranks 0 and 1 begin with the same" in first[name] for name in refused)


def test_tensors_from_workers_leave_no_files_open_in_a_window():
    rows = [{"ids": torch.arange(3), "views": (torch.ones(2), [torch.ones(1)])} for _ in range(20)]
    served = next(iter(eb.Stream(DataLoader(rows, batch_size=None, num_workers=1), 60, size=lambda row: 3)))
    tensors = [tensor for row in served for tensor in (row["ids"], row["views"][0], row["views"][1][0])]
    assert len(tensors) == 60 and not any(tensor.is_shared() for tensor in tensors)
