import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import evenbatch as eb
from evenbatch.training import find_budget
from evenbatch.training.budget._find import _Search
from evenbatch.training.budget._ladders import WorstBatches
from evenbatch.training.budget._messages import bytes_in
from evenbatch.training.budget._meters import Alive, meter_for
from evenbatch.training.budget._optimizer import optimizer_memory

from support import memory_jobs
from support.launch import apart
from support.memory_jobs import SIZES, Attending, Tensors

# The bytes of a batch of n samples that occupies t, and whose samples' squared lengths add up to q.
NEEDS = {
    "linear": lambda n, t, q: 1000 * t,
    "quadratic": lambda n, t, q: 1000 * t + 5 * q,
    "a dense mask": lambda n, t, q: 1000 * t + t * t,
    "much for each sample": lambda n, t, q: 1000 * t + 30_000 * n,
    "a head in chunks": lambda n, t, q: 1000 * t + 9000 * min(t, 300),
    "a large gradient at the end": lambda n, t, q: max(1000 * t, 3e6 + 10 * t),
}


def searched(need, sizes, memory, layout="packed", max_samples=None, drops=False, device_holds=math.inf):
    """The budget for a model that takes 1 MB and `need`, the function that gives a peak, and the peaks tried."""
    tried = []

    def peak_of(indices):
        lengths = sizes[indices] if layout == "packed" else np.full(len(indices), sizes[indices].max())
        return 1e6 + need(len(indices), lengths.sum(), np.square(lengths).sum())

    def probe(indices):
        assert len(set(indices)) == len(indices) <= (max_samples or math.inf)
        tried.append(peak_of(indices))
        return tried[-1] if tried[-1] <= device_holds else math.inf

    trial = SimpleNamespace(peak_of=probe, idle=lambda: 1e6)
    search = _Search(trial, memory, lambda kept: WorstBatches(kept, layout == "padded", max_samples, 1), sizes * 1.0)
    return search.budgets(math.inf, drops)[1], peak_of, tried


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("need", NEEDS)
def test_no_planned_batch_is_over_the_memory_and_the_budget_is_near_the_largest(need, layout):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        sizes = rng.lognormal(4, rng.uniform(0.1, 1), 6000).astype(int).clip(8, 400)
        memory, max_samples = int(10 ** rng.uniform(7, 8)), [None, None, 150][seed % 3]
        budget, peak_of, tried = searched(NEEDS[need], sizes, memory, layout, max_samples)
        for epoch_seed, shuffle in [(0, True), (1, True), (0, False)]:
            options = {"layout": layout, "max_samples": max_samples, "seed": epoch_seed, "shuffle": shuffle}
            assert max(map(peak_of, eb.BatchSampler(sizes, budget, **options))) <= memory
        assert max(tried) <= memory and sum(peak - 1e6 for peak in tried) < 12 * memory
        assert max_samples or max(tried) > 0.75 * memory


def test_a_device_that_holds_less_than_was_said_gives_a_budget_that_it_holds():
    budget, _, _ = searched(NEEDS["linear"], SIZES, 20_000_000, device_holds=8e6)
    assert 0.85 * 7000 < budget <= 7000


def test_a_sample_that_does_not_fit_is_named_with_its_need_or_dropped():
    sizes = np.append(SIZES, [3000, 9])
    with pytest.raises(ValueError, match=r"sizes\[1500\] is 3,000, .* about 46.73 MiB.* is 19.07 MiB.*recompute"):
        searched(NEEDS["quadratic"], sizes, 20_000_000)
    assert 100 <= searched(NEEDS["quadratic"], sizes, 20_000_000, drops=True)[0] < 3000
    assert searched(NEEDS["quadratic"], sizes, 49_000_000)[0] == 3000


def test_too_many_short_samples_for_the_least_budget_ask_for_max_samples():
    sizes = np.append(np.ones(999, int), 500)
    with pytest.raises(ValueError, match=r"also holds 500 short ones.*max_samples=(\d+)") as refusal:
        searched(NEEDS["much for each sample"], sizes, 5_000_000)
    advised = int(str(refusal.value).split()[-1].rstrip(")."))
    assert searched(NEEDS["much for each sample"], sizes, 5_000_000, max_samples=advised)[0] >= 500


def test_an_epoch_fills_the_memory_and_never_passes_it():
    budget, share = apart(memory_jobs.own_loop, 8 << 20)
    assert isinstance(budget, int) and 0.8 < share <= 1


def test_on_a_gpu_an_epoch_stays_within_what_the_allocator_may_take(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    model = nn.Sequential(nn.Linear(8, 8192), nn.GELU(), nn.Linear(8192, 1024)).to(device)
    optimizer, memory = torch.optim.AdamW(model.parameters()), torch.cuda.memory_allocated() + 2**29

    def step(indices):
        model(torch.randn(SIZES[indices].sum(), 8, device=device)).sum().backward()

    budget = find_budget(step, SIZES, layout="packed", memory=memory, optimizer=optimizer)
    torch.cuda.reset_peak_memory_stats()
    for indices in eb.BatchSampler(SIZES, budget, layout="packed"):
        step(indices)
        optimizer.step()
    assert 0.8 * memory < torch.cuda.max_memory_allocated() <= memory
    assert find_budget(step, SIZES, layout="packed") > budget


def test_it_leaves_no_trace():
    model = Attending()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model.layerdrop, chances = 0.1, set()
    model(2, 3).backward()
    model.norm.weight.grad = None

    def step(indices):
        chances.add(model.layerdrop)
        random.random(), np.random.rand()  # noqa: NPY002
        model(len(indices), int(SIZES[indices].max())).backward()

    def traces():
        tensors = [*model.state_dict().values(), *(weight.grad for weight in model.parameters()), torch.get_rng_state()]
        draws = random.getstate(), np.random.get_state()[2]  # noqa: NPY002
        return [tensor is not None and tensor.tolist() for tensor in tensors], draws, schedule.state_dict()

    before = traces()
    assert find_budget(step, SIZES, memory="1TB", optimizer=optimizer, most=299.5) == 300
    assert traces() == before and not optimizer.state and (chances, model.layerdrop) == ({0}, 0.1)


def test_a_step_that_would_train_is_refused_before_its_update():
    model = nn.Linear(4, 1)
    optimizer, before = torch.optim.AdamW(model.parameters()), model.weight.tolist()

    def step(indices):
        model(torch.ones(len(indices), 4)).sum().backward()
        optimizer.step()

    with pytest.raises(ValueError, match="would train the model"):
        find_budget(step, SIZES, memory="1TB", optimizer=optimizer)
    assert model.weight.tolist() == before and not optimizer.state and model.weight.grad is None
    step([0])
    assert model.weight.tolist() != before


def test_an_optimisers_state_is_known_before_it_exists():
    meter = meter_for(torch.device("cpu"), Alive([], []))
    for kind, options in [
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.AdamW, {"foreach": True, "amsgrad": True}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.Adafactor, {}),
    ]:
        weights = [nn.Parameter(torch.ones(200, width)) for width in (100, 300, 50)]
        optimizer, nbytes = kind(weights, **options), sum(weight.nbytes for weight in weights)
        predicted = optimizer_memory(optimizer, meter)
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        before = meter.in_use()
        peak = meter.peak_of(optimizer.step)
        state = sum(tensor.nbytes for entries in optimizer.state.values() for tensor in entries.values())
        assert predicted.state == pytest.approx(state, abs=0.02 * nbytes)
        assert predicted.state + predicted.temporary == pytest.approx(peak - before, abs=0.15 * nbytes)
        assert optimizer_memory(optimizer, meter).state == 0


def test_a_workspace_that_the_first_update_makes_is_not_taken_for_state():
    workspaces = []

    class Multiplying(torch.optim.SGD):  # as Muon and Adafactor do, which makes cuBLAS allocate once
        def step(self):
            if not workspaces:
                workspaces.append(torch.empty(8_519_680, dtype=torch.uint8))
            super().step()

    weight = nn.Parameter(torch.ones(200, 300))
    predicted = optimizer_memory(Multiplying([weight], momentum=0.9), meter_for(torch.device("cpu"), Alive([], [])))
    assert predicted.state == weight.nbytes


@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_a_gpu_is_never_asked_for_more_than_it_can_give(device, monkeypatch, caplog):
    gib = 2**30
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (18 * gib, 24 * gib))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 2 * gib)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda.memory, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch._C, "_cuda_getMemoryFraction", lambda _: 1.0, raising=False)
    meter = meter_for(torch.device(device), Alive([], []))
    assert [meter.allowed(asked) / gib for asked in (None, 19 * gib, 24 * gib)] == [17.5, 19, 17.5]
    assert caplog.text.count("can give only 20.00 GiB") == 1


def test_a_model_that_does_not_fit_is_refused():
    model = nn.Linear(512, 512)
    memory = Tensors().at_start + 2.5 * model.weight.nbytes
    with pytest.raises(ValueError, match="With no batch at all"):
        step = lambda _: model(torch.ones(512)).sum().backward()  # noqa: E731
        find_budget(step, [1, 2], memory=memory, optimizer=torch.optim.AdamW(model.parameters()), accumulates=False)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "cpu"}, "A CPU has no memory of its own"),
        ({"sizes": [[1, 2]]}, "2 dimensions"),
        ({"sizes": [0, 0]}, "No size is above zero"),
        ({"layout": "flat"}, "layout is"),
    ],
)
def test_a_bad_argument_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        find_budget(print, **{"sizes": [1, 2]} | options)


def test_amounts_of_memory():
    amounts = ["20GiB", " 20 gb", "20G", "1.5MiB", "1e3", "512B", 2**30]
    assert list(map(bytes_in, amounts)) == [20 << 30, 20 * 10**9, 20 << 30, 3 << 19, 1000, 512, 2**30]
    for bad in ("", "lots", "-1GB", "0", "80%", 0.8):
        with pytest.raises(ValueError, match="memory is"):
            bytes_in(bad)


def _pictured(*groups):
    """Each group is a count of samples, their tokens, and those of them that stand for pictures."""
    table = np.concatenate([np.tile([size, media], (count, 1)) for count, size, media in groups])
    return table.T * 1.0


PICTURED = {
    "neither the longest nor the shortest": _pictured((900, 30, 4), (400, 66, 64), (300, 300, 4)),
    "rare": _pictured((2, 20, 16), (900, 15, 0), (300, 300, 0)),
    "rare, and the shortest": _pictured((2, 10, 10), (900, 15, 0), (300, 300, 0)),
    "a few denser than the many": _pictured((2, 100, 100), (500, 20, 15), (900, 12, 0), (300, 300, 0)),
}


def searched_with_pictures(sizes, media, memory, layout="packed", max_samples=None, drops=False):
    def peak_of(indices):
        tokens = sizes[indices].sum() if layout == "packed" else len(indices) * sizes[indices].max()
        return 1e6 + 1000 * tokens + 10_000 * media[indices].sum()

    trial = SimpleNamespace(peak_of=peak_of, idle=lambda: 1e6)
    search = _Search(trial, memory, lambda kept: WorstBatches(kept, layout == "padded", max_samples, 1, media), sizes)
    return search.budgets(math.inf, drops)[1], peak_of


@pytest.mark.parametrize("max_samples", [None, 24])
@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("data", PICTURED)
def test_the_batch_with_the_most_pictures_fits(data, layout, max_samples):
    (sizes, media), memory = PICTURED[data], 12e6
    budget, peak_of = searched_with_pictures(sizes, media, memory, layout, max_samples)
    options = {"layout": layout, "max_samples": max_samples, "shuffle": False}
    batches = [*eb.BatchSampler(sizes, budget, **options)]
    for size in np.unique(sizes):
        batches.append(np.flatnonzero(sizes == size)[: int(budget // size)][:max_samples])
    assert (0 if max_samples else 0.75) * memory < max(map(peak_of, batches)) <= memory


def test_pictures_that_do_not_fit_in_the_longest_samples_budget_are_explained():
    sizes, media = PICTURED["neither the longest nor the shortest"]
    with pytest.raises(ValueError, match="also holds 4 with many images or much audio"):
        searched_with_pictures(sizes, media, 3e6)
    budget, peak_of = searched_with_pictures(sizes, media, 3e6, drops=True)
    assert budget >= 132 and peak_of(np.flatnonzero(sizes == 66)[: int(budget // 66)]) <= 3e6
