"""Streams of files that come back on another number of real processes."""

import signal
from itertools import islice

import datasets
import pytest
from accelerate import Accelerator
from torch.utils.data import DataLoader

import evenbatch as eb
from evenbatch.integrations import _shares, accelerate
from evenbatch.sampler import Chunks

from support import shard_jobs
from support.launch import on_ranks
from support.mixed_jobs import collate
from support.shard_jobs import IN_PARQUET, IN_TARS, OPTIONS

LONG = ["accelerate", "lightning", "trainer"]


@pytest.mark.parametrize("kills", [[2], pytest.param([2, 4, 1], marks=pytest.mark.long)], ids=str)
def test_parquet_and_tar_shards_behind_workers_survive_kills(kills, tmp_path):
    shard_jobs.write_files(tmp_path)
    for ranks in kills:
        assert on_ranks(ranks, shard_jobs.killed, tmp_path, 9) == [-signal.SIGKILL] * ranks
    for served, (other_order, other_seed) in on_ranks(3, shard_jobs.killed, tmp_path, None):
        assert sorted(served) == IN_PARQUET + IN_TARS
        assert "differ in the first samples" in other_order and "differ in the seed" in other_seed


@pytest.mark.parametrize(
    "only", ["accelerate, weighted", *(pytest.param(only, marks=pytest.mark.long) for only in LONG)]
)
def test_every_library_resumes_files_on_other_ranks_and_refuses_a_stream_that_takes(only, tmp_path):
    shard_jobs.write_files(tmp_path)
    before = on_ranks(2, shard_jobs.in_libraries, tmp_path, False, only)[0]
    after = on_ranks(3, shard_jobs.in_libraries, tmp_path, True, only)[0]
    assert after
    for name, rest in after.items():
        if name.endswith("take"):
            assert "state was saved on 2 ranks" in rest
            continue
        served = sorted(before[name] + rest)
        if name.startswith("trainer"):  # it keeps the size of its steps, and takes as many again
            assert len(set(served)) == len(served), name
            assert len(rest) == pytest.approx(len(before[name]), rel=0.4), name
        else:
            assert served == IN_PARQUET + IN_TARS * name.endswith("weighted"), name


def prepared(dataset, collate=collate, **options):
    return accelerate.prepare(Accelerator(cpu=True), DataLoader(dataset, collate_fn=collate), **OPTIONS | options)


def rows():
    return datasets.Dataset.from_dict({"numbers": IN_PARQUET}).to_iterable_dataset(5)


def test_a_run_that_read_its_files_as_one_iterable_goes_on_that_way(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_shares, "shards_of_datasets_stream", lambda _: None)
        first = prepared(rows().shuffle(0, buffer_size=20))
    served, second = list(islice(first, 20)), prepared(rows().shuffle(0, buffer_size=20))
    second.load_state_dict(first.state_dict())
    assert sorted(number for batch in [*served, *second] for number in batch.tolist()) == IN_PARQUET


def test_files_that_are_not_shuffled_keep_their_order_in_the_first_epoch():
    plain = eb.Stream(rows(), collate=lambda batch: collate(batch).tolist(), **OPTIONS)
    assert [batch.tolist() for batch in prepared(rows())] == list(plain)


def test_chunks_of_files_resume_inside_a_document():
    def loader():
        documents = datasets.Dataset.from_dict({"input_ids": [list(range(n, n + 50)) for n in range(0, 980, 49)]})
        chunks = Chunks(documents.to_iterable_dataset(3).shuffle(0, buffer_size=4), 8)
        return prepared(chunks, list, size=lambda row: len(row["input_ids"]), budget=16, window=2)

    first, second = loader(), loader()
    served = list(islice(first, 9))
    second.load_state_dict(first.state_dict())
    assert "shards" in second.sampler.state_dict()["sources"][""]
    targets = [token for batch in [*served, *second] for row in batch for token in row["input_ids"][1:]]
    assert sorted(targets) == list(range(1, 981))
