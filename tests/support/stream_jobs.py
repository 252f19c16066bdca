"""Jobs for real processes that serve mixtures and streams."""

import itertools
import os
import signal
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

import evenbatch as eb


def mixture(sizes, weights):
    dist.init_process_group("gloo")
    build = partial(eb.MixtureSampler, sizes, 128, layout="packed", steps=60)
    sampler, other = build(weights=weights), build(weights={0: weights, 50 + dist.get_rank(): weights})
    batches = [step.batches[0] for step in sampler.steps(sampler)]
    return batches, _failure(other.steps(other))


def without_set_epoch(sizes):
    """Each way of looping three times, with a peek on rank 0 before each loop. Then a step's loss scales."""
    dist.init_process_group("gloo")
    rank, outcomes = dist.get_rank(), {}
    loops = {
        "whole": lambda sampler, loader: list(loader),
        "steps": lambda sampler, loader: [step.batches[0] for step in itertools.islice(sampler.steps(loader), 5)],
        "part": lambda sampler, loader: list(itertools.islice(loader, 5)),
    }
    for name, loop in loops.items():
        sampler, outcomes[name] = eb.BatchSampler(sizes, 400), []
        loader = torch.utils.data.DataLoader(range(len(sizes)), batch_sampler=sampler, collate_fn=list)
        try:
            for _ in range(3):
                if rank == 0:
                    next(iter(loader))
                outcomes[name].append(loop(sampler, loader))
        except RuntimeError as error:
            outcomes[name] = str(error)
    sampler = eb.BatchSampler(sizes, 400)
    steps = zip(sampler.steps(sampler), [(10, 30), (0, 20)], strict=False)
    return outcomes | {"scales": [step.loss_scale(torch.tensor(targets[rank])) for step, targets in steps]}


def size_of(number):
    return 1 + number * 7 % 31


def _failure(iterable):
    try:
        list(iterable)
    except Exception as error:
        return str(error)


def _real(step):
    dist.all_reduce(torch.zeros(1))  # as a model would: a rank with another number of steps would hang
    return [sample for batch, real in zip(step.batches, step.real, strict=True) if real for sample in batch]


def uneven():
    """What this rank got from shares that end far apart, from nothing at all, and from a source that raises."""
    dist.init_process_group("gloo")
    rank, stream = dist.get_rank(), partial(eb.Stream, budget=64, size=size_of, window=8, accumulate=2)
    shares = [range(600), range(600, 650)]
    found = {"apart": [_real(step) for step in stream(shares[rank]).steps()]}
    steps = list(stream([range(100), []][rank]).steps())
    found["nothing"] = [(step.batches, step.real) for step in steps]
    found["no fillers"] = _failure(stream(shares[rank]))
    found["raises"] = _failure(
        stream(1000 // (200 * rank - number + 1000 * (1 - rank)) for number in range(600)).steps()
    )
    found["window"] = _failure(stream(shares[rank], window=8 + 2 * rank).steps())

    first, second = stream(shares[rank]), stream(shares[rank], budget=64 + 30 * rank)
    found["resumed"] = [_real(step) for step in itertools.islice(first.steps(), 6)]
    second.load_state_dict(first.state_dict())
    found["resumed"] += [_real(step) for step in second.steps()]
    return found


def _split(seed, rank):
    import datasets
    from datasets.distributed import split_dataset_by_node

    rows = datasets.Dataset.from_dict({"id": range(400)}).to_iterable_dataset(8)
    return split_dataset_by_node(rows.shuffle(seed=seed, buffer_size=50), rank, 2)


def overlapping():
    """The error, if any, from each way of giving two ranks their samples."""
    dist.init_process_group("gloo")
    rank, rng = dist.get_rank(), np.random.default_rng(dist.get_rank())
    rows = [{"id": number, "ids": torch.full((4,), number)} for number in range(400)]
    cases = {
        "the same list": rows,
        "the same three": rows[:3],
        "each its own shuffle": [rows[number] for number in rng.permutation(400)],
        "shuffled apart, then divided": [rows[number] for number in rng.permutation(400)[rank::2]],
        "one source whole": {"divided": rows[rank:300:2], "whole": rows[300:]},
        "divided": rows[rank::2],
        "divided, with duplicates": [rows[number // 5] for number in range(400)][rank::2],
        "all alike": [[0] * 4] * 100,
        "few kinds": rng.integers(0, 30, 300).tolist(),
        "no content": [object() for _ in range(100)],
    }
    stream = partial(eb.Stream, budget=64, size=lambda _: 4)
    errors = {name: _failure(stream(samples).steps()) for name, samples in cases.items()}
    for name, seed in (("split after a shuffle each", rank), ("split after one shuffle", 0)):
        errors[name] = _failure(stream(_split(seed, rank), window=1).steps())
    return errors | {"meant": _failure(stream(rows, check_samples=False).steps())}


class Numbers(torch.utils.data.IterableDataset):
    def __init__(self, numbers):
        self.numbers, self.at = numbers, 0

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for number in self.numbers[worker.id :: worker.num_workers][self.at :]:
            self.at += 1
            yield {"id": number}
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def _sources(folder, rank):
    import datasets
    import webdataset
    from datasets.distributed import split_dataset_by_node
    from torchdata.stateful_dataloader import StatefulDataLoader

    files, tars = (sorted(map(str, folder.glob(pattern))) for pattern in ("*.parquet", "*.tar"))
    table = datasets.IterableDataset.from_parquet(files, cache_dir=str(folder / "cache"))
    archive = webdataset.WebDataset(tars, shardshuffle=False, nodesplitter=webdataset.split_by_node)
    numbers = Numbers(range(2000 + rank, 2300, 2))
    return {
        "parquet": split_dataset_by_node(table, rank, 2),
        "tar": archive.map(lambda sample: {"id": int(sample["txt"])}),
        "workers": StatefulDataLoader(numbers, batch_size=None, num_workers=2, multiprocessing_context="fork"),
    }


def killed_and_resumed(folder, kill_at):
    """Keep each rank's samples with its state. The checkpoint before the kill is two steps old."""
    dist.init_process_group("gloo")
    os.setpgid(0, 0)
    path, served = folder / f"rank-{dist.get_rank()}.pt", []
    stream = eb.Stream(_sources(folder, dist.get_rank()), 64, size=lambda sample: size_of(sample["id"]), window=8)
    if path.exists():
        served, state = torch.load(path, weights_only=True)
        stream.load_state_dict(state)
    for number, step in enumerate(stream.steps()):
        served.append([sample["id"] for sample in _real(step)])
        if number + 2 == kill_at:
            torch.save((served, stream.state_dict()), path)
        if number == kill_at:
            os.killpg(0, signal.SIGKILL)  # this process and its loader's workers
    return served
