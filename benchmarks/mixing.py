"""Mixtures and streams beside `datasets.interleave_datasets`, Lhotse and Zephon."""

import json
import tempfile
import time
import tracemalloc
from collections import Counter
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path

import corpora
import numpy as np
from clock import spread, timed
from quick import amount

import evenbatch as eb

TEXTS = {"openchat": 2, "squad_bert384": 1, "wikipedia_1m": 7}
SPEECH = dict.fromkeys(corpora.DURATIONS, 1)
_RANKS, _STEPS, _STOP = amount(8, 2), amount(200, 101), 75


def _sizes(weights):
    """Each list is cut or repeated to one length, so that no source ends while a peer fills its buffer."""
    return {name: np.resize(corpora.load(name), 100_000) for name in weights}


def _chances(sizes, weights):
    """Weights by samples that give these shares by size, on average: the peers' best setting."""
    chances = np.array([weights[name] / sizes[name].mean() for name in sizes])
    return (chances / chances.sum()).tolist()


def _numbered(sizes):
    """Each source's samples, as their indices among all, and their sizes."""
    ends = np.cumsum([len(one) for one in sizes.values()]).tolist()
    return [
        list(zip(range(end - len(one), end), one.tolist(), strict=True))
        for one, end in zip(sizes.values(), ends, strict=True)
    ]


def _rows(sizes, rank):
    """A rank's part of each source, in order. Every method but the mixture, which plans from the sizes, reads these."""
    return [[{"id": index, "size": size} for index, size in one[rank::_RANKS]] for one in _numbered(sizes)]


def _tables(sizes, rank):
    from datasets import Dataset

    return [Dataset.from_list(rows).to_iterable_dataset() for rows in _rows(sizes, rank)]


class _Share:
    """A `datasets` stream that is already one rank's part, so that `Stream` does not divide it again."""

    def __init__(self, rows):
        self._rows = rows

    def __iter__(self):
        return iter(self._rows)


# Each method returns one rank's batches of indices, and a function that takes its state.


def _mixture(sizes, weights, budget, layout, rank, state):
    sampler = eb.MixtureSampler(sizes, budget, weights=weights, steps=10**6, layout=layout, rank=rank, ranks=_RANKS)
    if state:
        sampler.load_state_dict(state)
    return iter(sampler), sampler.state_dict


def _stream(sizes, weights, budget, layout, rank, state):
    shares = {name: _Share(rows) for name, rows in zip(sizes, _tables(sizes, rank), strict=True)}
    options = {"size": itemgetter("size"), "weights": weights, "layout": layout, "rank": rank, "ranks": _RANKS}
    stream = eb.Stream(shares, budget, **options)
    if state:
        stream.load_state_dict(state)
    return ([row["id"] for row in batch] for batch in stream), stream.state_dict


def _interleaved(sizes, weights, budget, layout, rank, state):
    """It has no batching by size, so batches hold the count that fills the budget on average."""
    from datasets import interleave_datasets

    chances = _chances(sizes, weights)
    count = round(budget / np.dot(chances, [one.mean() for one in sizes.values()]))
    mixed = interleave_datasets(_tables(sizes, rank), chances, seed=rank)
    if state:
        mixed.load_state_dict(state)
    rows = iter(mixed)
    return iter(lambda: [row["id"] for row in islice(rows, count)], []), mixed.state_dict


def _lhotse(sizes, weights, budget, layout, rank, state):
    from lhotse import CutSet, MonoCut
    from lhotse.dataset.sampling import DynamicBucketingSampler

    parts = [CutSet([MonoCut(str(row["id"]), 0, row["size"], 0) for row in rows]) for rows in _rows(sizes, rank)]
    cuts = CutSet.mux(*parts, weights=_chances(sizes, weights), seed=rank)
    sampler = DynamicBucketingSampler(cuts, max_duration=budget, num_buckets=30, shuffle=True, world_size=1, rank=0)
    if state:
        sampler.load_state_dict(state)
    return ([int(cut.id) for cut in batch] for batch in sampler), sampler.state_dict


def _zephon(sizes, weights, budget, layout, rank, state):
    """With its token-aware mixing."""
    from zephon import Dataset, InMemoryShard, Pipeline, StaticMixtureWorkSource
    from zephon.work import TokenEstimation

    def size_of(record):
        return record.payload["size"]

    shards = zip(sizes, map(InMemoryShard, _rows(sizes, rank)), strict=True)
    parts = [Dataset.from_dict(name, {0: shard}) for name, shard in shards]
    estimation = TokenEstimation(measure=itemgetter("size"))
    source = StaticMixtureWorkSource(parts, weights, chunk_size=1024, token_estimation=estimation)
    pipeline = Pipeline(source).ensure_mixture(weight_by=size_of).pack_sequences(budget, num_bins=16, length_fn=size_of)
    if state:
        pipeline.restore(state)
    return ([row["id"] for row in record.payload["packed_samples"]] for record in pipeline), pipeline.checkpoint


def mixtures():
    yield (
        "data",
        "method",
        "share error, points",
        "step efficiency",
        "fill",
        "largest ÷ budget",
        "samples a second",
        "lost by a resume",
    )
    ours = {"eb.MixtureSampler": _mixture, "eb.Stream": _stream, "interleave_datasets": _interleaved}
    for weights, budget, layout, peer in [
        (TEXTS, 8192, "packed", {"Zephon": _zephon}),
        (SPEECH, 200, "padded", {"Lhotse": _lhotse}),
    ]:
        sizes = _sizes(weights)
        flat, ends = np.concatenate(list(sizes.values())), np.cumsum([len(one) for one in sizes.values()])
        for name, method in (ours | peer).items():
            start, ranks, speeds = partial(method, sizes, weights, budget, layout), [], []
            for rank in range(_RANKS):
                batches, began = start(rank, None)[0], time.process_time()
                ranks.append(list(islice(batches, _STEPS)))
                speeds.append(sum(map(len, ranks[-1])) / (time.process_time() - began))
            held = np.sum(
                [[np.bincount(np.searchsorted(ends, b, "right"), flat[b], len(ends)) for b in one] for one in ranks], 0
            )
            wanted = np.array(list(weights.values())) / sum(weights.values())
            error = np.abs(held.cumsum(0) / held.sum(1).cumsum()[:, None] - wanted)[99:].max()
            paid = np.array(
                [[flat[b].sum() if layout == "packed" else len(b) * flat[b].max() for b in one] for one in ranks]
            )
            efficiency, fill = held.sum() / _RANKS / paid.max(0).sum(), held.sum() / paid.size / budget
            speed = spread(speeds, ",.0f")
            yield (
                layout,
                name,
                f"{100 * error:.2f}",
                f"{efficiency:.1%}",
                f"{fill:.1%}",
                f"{paid.max() / budget:.2f}",
                speed,
                _lost(start, ranks[0]),
            )


def _lost(start, whole):
    """The samples of a rank's unbroken run that one which is stopped and resumed has not served, twice as far on."""
    batches, state_of = start(0, None)
    served = list(islice(batches, _STOP))
    served += islice(start(0, state_of())[0], 2 * len(whole))
    return (Counter(np.concatenate(whole).tolist()) - Counter(np.concatenate(served).tolist())).total()


def _spread(job, unit=1.0):
    return spread(timed(job, rounds=5, clock=time.process_time)[0] * unit, ".3g")


def mixture_scale():
    """Wikipedia's sizes are repeated to a billion, in a file of 2 GB. Times are the CPU's."""
    yield "measure", "median (range)"
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "sizes").open("wb") as file:
            file.writelines([corpora.load("wikipedia_1m").astype(np.uint16).data] * 1000)
        sizes = {name: corpora.load(name) for name in TEXTS} | {
            "wikipedia_1m": np.memmap(Path(folder, "sizes"), np.uint16, "r")
        }
        build = partial(eb.MixtureSampler, budget=8192, layout="packed", weights=TEXTS, steps=2 * 10**6, rank=0)
        next(iter(build(_sizes(TEXTS), ranks=64)))  # loads the kernels
        tracemalloc.start()
        began, sampler = time.process_time(), build(sizes, ranks=64)
        yield "seconds to read a billion sizes, once", f"{time.process_time() - began:.1f}"
        yield "bytes of a state", f"{len(json.dumps(sampler.state_dict(1000))):,}"
        yield "MB allocated, at the peak", f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f}"
        tracemalloc.stop()
        samples = sum(one.samples for one in sampler.served(1080).values())  # twelve windows
        batches = iter(sampler)
        yield "seconds to plan 2 million of them", _spread(lambda: list(islice(batches, 1080)), 2e6 / samples)
    numbers = np.arange(16_000_000)
    yield "seconds for NumPy to shuffle 16 million", _spread(lambda: np.random.default_rng(0).shuffle(numbers))
    sampler = build(_sizes(TEXTS), ranks=1, budget=2048)
    for step, state in {step: sampler.state_dict(step) for step in (10, 10**6)}.items():
        yield f"ms to resume at step {step:,}", _spread(partial(sampler.load_state_dict, state), 1000)


def streams():
    """Each rank draws its own samples from the list. The budget is 32 × the mean, or 8,192 for packed openchat."""
    yield "sizes", "ranks", "fair=False: efficiency, unfairness", "default: efficiency, unfairness", "µs a sample"
    for name in (*corpora.DURATIONS, "openchat"):
        sizes, packed = corpora.load(name), name == "openchat"
        options = {"layout": "packed", "cost": corpora.LONG_COST} if packed else {}
        build = partial(
            eb.Stream, budget=8192 if packed else max(32 * sizes.mean(), sizes.max()), size=float, **options
        )
        for ranks in amount((8, 64), (2,)):
            cells, times = [], []
            for fair in (False, None):
                rows = []
                for rank in range(ranks):
                    share, began = np.random.default_rng(rank).choice(sizes, 20_000).tolist(), time.process_time()
                    batches = list(islice(build(share, rank=rank, ranks=ranks, fair=fair), 512))
                    times.append((time.process_time() - began) / sum(map(len, batches)) * 1e6)
                    costs = [sum(map(corpora.LONG_COST, one)) if packed else sum(one) for one in batches]
                    paid = costs if packed else [len(one) * max(one) for one in batches]
                    rows.append([costs, paid, list(map(sum, batches)), list(map(len, batches))])
                useful, paid, held, counts = np.transpose(rows, (1, 0, 2))
                unfairness = (held.sum(0) / counts.sum(0)).std() / sizes.std() * counts.sum(0).mean() ** 0.5
                cells.append(f"{useful.mean() / paid.max(0).mean():.1%}, {unfairness:.1f}")
            yield name, ranks, *cells, "{:.1f} ({:.1f} to {:.1f})".format(*np.quantile(times, (0.5, 0.25, 0.75)))
