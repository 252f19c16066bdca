"""Real processes, under torchrun on Gloo."""

import json

import pytest

import evenbatch as eb

from support import sampler_script
from support.launch import torchrun
from support.oracle import batches_of
from support.sampler_script import SIZES


def results(ranks, job, folder, **settings):
    torchrun(ranks, sampler_script.__file__, job, folder, json.dumps(settings))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def test_each_sample_is_served_once_an_epoch_across_stops_and_changes(tmp_path):
    runs = [
        results(2, "train", tmp_path, stop=11, budget=400, accumulate=2),
        results(2, "train", tmp_path, stop=6, budget=400, accumulate=2),
        results(3, "train", tmp_path, stop=9, budget=700, layout="packed"),
        results(2, "train", tmp_path, stop=None, budget=250),
    ]
    assert all(rank["state"] == run[0]["state"] for run in runs for rank in run)
    for epoch in (0, 1):
        steps = [batches for run in runs for rank in run for number, batches in rank["served"] if number == epoch]
        assert sorted(sample for batches in steps for batch in batches for sample in batch) == list(range(len(SIZES)))
    unbroken = batches_of(eb.plan(SIZES, 400, ranks=4))[1 : 4 * 17 : 2]
    assert [batch for run in runs[:2] for _, batches in run[1]["served"] for batch in batches] == unbroken


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return results(4, "mistakes", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("early", "after init_process_group"),
        ("own seed", "same plan"),
        ("own epoch", "Ranks 0 and 3 do not hold the same epoch"),
        ("own position", "same position"),
        ("one rank", "its own rank"),
    ],
)
def test_a_set_up_that_would_lose_samples_raises_on_every_rank(outcomes, case, words):
    assert all(words in outcome[case] for outcome in outcomes)


@pytest.mark.parametrize("case", ["group", "named ranks"])
def test_tensor_parallel_peers_get_the_same_batches(outcomes, case):
    batches = batches_of(eb.plan(SIZES, 400, ranks=2))
    assert [outcome[case] for outcome in outcomes] == [batches[0::2]] * 2 + [batches[1::2]] * 2
