"""The plainest loops: no `steps`, no `set_epoch`, no `consumed`, and peeks anywhere."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import evenbatch as eb

from support import stream_jobs
from support.launch import on_ranks
from support.oracle import batches_of

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
SIZES = np.random.default_rng(0).integers(1, 100, 200)
KINDS = {
    "epoch": lambda **options: eb.BatchSampler(SIZES, 400, **options),
    "mixture": lambda **options: eb.MixtureSampler({"a": SIZES}, 400, steps=25, **options),
}


def loader_over(sampler, workers=0, kind=DataLoader, **options):
    return kind(range(len(SIZES)), batch_sampler=sampler, collate_fn=list, num_workers=workers, **options)


def planned(epoch, ranks=1):
    return batches_of(eb.plan(SIZES, 400, epoch=epoch, ranks=ranks))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader, DataLoaderShard])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_inside_a_plain_loop_counts_only_what_the_loop_has_taken(kind, loader, workers):
    sampler, told = KINDS[kind](), KINDS[kind]()
    states = [sampler.state_dict() for _ in loader_over(sampler, workers, loader)]
    assert states == [told.state_dict(consumed=taken + 1) for taken in range(len(told))]
    assert sampler.state_dict() == states[-1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_after_a_loop_that_was_left_counts_only_what_it_took(kind):
    sampler = KINDS[kind]()
    list(islice(loader_over(sampler, 2), 7))
    assert sampler.state_dict() == pickle.loads(pickle.dumps(sampler)).state_dict() == KINDS[kind]().state_dict(7)


def test_a_count_that_cannot_be_known_is_asked_for():
    unordered, threaded = KINDS["epoch"](), KINDS["epoch"]()
    list(islice(loader_over(unordered, 2, in_order=False), 5))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: list(islice(threaded, 5))).result()
    for sampler in (unordered, threaded):
        with pytest.raises(RuntimeError, match="consumed="):
            sampler.state_dict()
    assert threaded.state_dict(consumed=3)["step"] == 3


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("stop", [4, None])
def test_each_loop_takes_a_new_shuffle_and_a_peek_does_not(options, stop):
    sampler = KINDS["epoch"]()
    loader = loader_over(sampler, **options)
    for epoch in range(3):
        assert next(iter(loader)) == planned(epoch)[0]
        served = [(batch, sampler.state_dict()) for batch in islice(loader, stop)]
        assert [batch for batch, _ in served] == planned(epoch)[:stop]
        assert [(state["epoch"], state["step"]) for _, state in served] == [(epoch, n + 1) for n in range(len(served))]


def test_a_program_that_only_ever_peeks_gets_new_batches_too():
    loader = loader_over(KINDS["epoch"]())
    assert len({sample for _ in range(100) for sample in next(iter(loader))}) > 150


def test_after_set_epoch_another_loop_is_the_same_and_warns():
    sampler = KINDS["epoch"]()
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            sampler.set_epoch(0)
            next(iter(sampler))
            assert list(sampler) == planned(0)
    with pytest.warns(UserWarning, match="set_epoch"):
        assert list(islice(sampler, 5)) == planned(0)[:5]


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_loop_after_a_resumed_one_is_a_whole_epoch(shuffle):
    sampler = KINDS["epoch"](shuffle=shuffle)
    sampler.load_state_dict(sampler.state_dict(consumed=9))
    assert [len(list(sampler)) for _ in range(3)] == [len(sampler) - 9, len(sampler), len(sampler)]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stop", [5, None])
def test_a_stateful_loader_resumes_without_set_epoch(workers, stop):
    first, second = (loader_over(KINDS["epoch"](), workers, StatefulDataLoader) for _ in range(2))
    list(first)
    served = list(islice(first, stop))
    second.load_state_dict(first.state_dict())
    served += [*second, *second]
    assert served == planned(1) + planned(2) + planned(3) * (stop is None)


@pytest.mark.parametrize("kind", [*KINDS, "pinned"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_peek_after_steps_leaves_the_saved_position(kind, workers):
    sampler = KINDS.get(kind, KINDS["epoch"])()
    if kind == "pinned":
        sampler.set_epoch(0)
    list(islice(sampler.steps(loader_over(sampler)), 20))
    state = sampler.state_dict()
    next(iter(loader_over(sampler, workers)))
    assert sampler.state_dict() == sampler.state_dict(consumed=20) == state and state["step"] == 20


def test_a_peek_inside_a_plain_loop_leaves_the_position():
    sampler = KINDS["epoch"]()
    for taken, _ in enumerate(islice(sampler, 12), 1):
        next(iter(sampler))
        assert (sampler.epoch, sampler.state_dict()["step"]) == (0, taken)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("samples", [199, 201])
def test_a_dataset_of_another_length_is_refused(kind, samples):
    sampler = KINDS[kind]()
    loader = DataLoader(range(samples), batch_sampler=sampler)
    for batches in (loader, sampler.steps(loader)):
        with pytest.raises(ValueError, match=f"200 sizes for the loader's {samples} samples"):
            next(iter(batches))


def test_loops_over_a_mixture_go_on_from_each_other_until_its_end():
    sampler = KINDS["mixture"](window=4)
    served = list(islice(loader_over(sampler, 1), 6))
    served += [step.batches[0] for step in islice(sampler.steps(sampler), 6)]
    next(iter(sampler))
    assert [*served, *sampler] == list(KINDS["mixture"](window=4))
    next(iter(sampler))
    for again in (sampler, sampler.steps(sampler)):
        with pytest.raises(RuntimeError, match="has no epochs"):
            list(again)
    assert sampler.state_dict()["step"] == 25


@pytest.mark.parametrize("kind", KINDS)
def test_on_several_ranks_a_loop_after_one_that_others_may_not_have_run_is_refused(kind):
    sampler = KINDS[kind](rank=0, ranks=2)
    list(islice(sampler, 5))
    with pytest.raises(RuntimeError, match="other ranks may not have run"):
        list(sampler)


def test_two_processes_take_the_same_new_shuffles_and_the_same_loss_scales():
    for rank, outcome in enumerate(on_ranks(2, stream_jobs.without_set_epoch, SIZES)):
        assert outcome["whole"] == [planned(epoch, 2)[rank::2] for epoch in range(3)]
        assert outcome["steps"] == [planned(epoch, 2)[rank::2][:5] for epoch in range(3)]
        assert "set_epoch" in outcome["part"]
        assert outcome["scales"] == [2 / 40, 2 / 30]
