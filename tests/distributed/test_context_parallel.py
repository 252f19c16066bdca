import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import evenbatch as eb
from evenbatch.distributed import context_parallel
from evenbatch.tensors import concat

from support import split_jobs
from support.launch import on_ranks, script
from support.tiny_models import made

_SLOW = ["other_families", "compiled", "reentrant_recomputation", "the_check_passes"]
_QUICK = [name for name in split_jobs.CASES if name not in _SLOW]
_ON_FOUR = ["blocks_within_the_ranks_and_within_a_group", "a_rank_with_nothing_to_compute"]
_LONG = [(3, _QUICK), (4, _QUICK), *((ranks, [name]) for ranks in (2, 3, 4) for name in _SLOW)]


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [(2, _QUICK), (4, _ON_FOUR), *(pytest.param(*one, marks=pytest.mark.long) for one in _LONG)],
    ids=lambda value: value if isinstance(value, int) else value[0] if len(value) == 1 else f"{len(value)} cases",
)
def test_split_samples_train_as_whole_ones_do(ranks, cases):
    for rank, failures in enumerate(on_ranks(ranks, split_jobs.run, cases)):
        for name, failure in failures.items():
            assert failure is None, f"{name}, on rank {rank}: {failure}"


def test_on_one_rank_the_model_is_only_made_padding_free():
    model = made("llama")
    assert context_parallel(model, eb.BatchSampler([3, 4], 8, layout="packed", context_parallel="all")) is model
    assert model(**concat(split_jobs.samples_of([3, 4]))).logits.shape == (1, 7, 99)
    with pytest.raises(TypeError, match="BatchSampler"):
        context_parallel(model, [[0, 1]])


def test_a_run_resumes_on_other_ranks_unless_they_are_too_few():
    sizes = np.random.default_rng(0).lognormal(3, 1.3, 400).clip(1, 250).astype(int)

    def samplers(ranks):
        options = {"layout": "packed", "ranks": ranks, "cost": eb.Cost(quadratic=0.02), "context_parallel": "all"}
        return [eb.BatchSampler(sizes, 64, rank=rank, **options) for rank in range(ranks)]

    def served(sampler, steps=None):
        return [index for step in islice(sampler.steps(sampler), steps) if step.real[0] for index in step.batches[0]]

    first, second = samplers(8), samplers(5)
    indices = [index for sampler in first for index in served(sampler, 7)]
    for sampler in second:
        sampler.load_state_dict(json.loads(json.dumps(first[0].state_dict())))
        indices += served(sampler)
    assert sorted(indices) == list(range(len(sizes)))
    with pytest.raises(ValueError, match="the largest needs a block of 4 ranks"):
        samplers(3)


def test_the_example_learns():
    printed = on_ranks(2, script, Path(__file__).parents[2] / "examples/long_contexts.py")[0]
    losses = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("loss")]
    assert losses[-1] < losses[0] / 3
