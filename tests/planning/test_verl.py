"""The calls that docs/migrating.md gives for verl's, against verl's own functions."""

from importlib.util import find_spec

import numpy as np
import pytest
import verl_peer
from corpora import LONG_COST, step_sizes

import evenbatch as eb

pytestmark = pytest.mark.skipif(find_spec("verl") is None, reason="pip install --no-deps verl==0.9.1")


def peak(batches, values):
    return max(values[batch].sum() for batch in batches)


@pytest.mark.parametrize("equal_size", [False, True])
@pytest.mark.parametrize(("samples", "partitions"), [(64, 2), (256, 8), (512, 16)])
def test_partitions_are_as_level_as_get_seqlen_balanced_partitions(samples, partitions, equal_size):
    sizes = step_sizes(4096, samples)
    theirs = verl_peer.functions().get_seqlen_balanced_partitions(sizes.tolist(), partitions, equal_size)
    step = eb.plan_step(sizes, sizes.sum(), layout="packed", ranks=partitions, equal_counts=equal_size)
    ours = list(step.batches())
    assert len(ours) == len(theirs) == partitions
    assert sorted(np.concatenate(ours)) == list(range(samples))
    assert not equal_size or list(map(len, ours)) == list(map(len, theirs))
    assert peak(ours, sizes) <= 1.001 * peak(theirs, sizes)


@pytest.mark.parametrize(("least", "multiple"), [(1, 1), (20, 1), (1, 4), (13, 3)])
@pytest.mark.parametrize(("cap", "samples", "budget"), [(2048, 128, 8192), (4096, 64, 16_384)])
def test_micro_batches_are_as_few_and_as_level_as_rearrange_micro_batches(cap, samples, budget, least, multiple):
    sizes = step_sizes(cap, samples)
    theirs = verl_peer.micro_batches(sizes, budget, min_num_micro_batch=least, num_batches_divided_by=multiple)
    step = eb.plan_step(sizes, budget, layout="packed", cost=LONG_COST, min_batches=least, batches_multiple_of=multiple)
    ours = list(step.batches())
    assert sorted(np.concatenate(ours)) == list(range(samples))
    assert least <= len(ours) <= len(theirs)
    assert len(ours) % multiple == 0
    assert peak(ours, sizes) <= budget
    assert len(ours) < len(theirs) or peak(ours, LONG_COST(sizes)) <= 1.005 * peak(theirs, LONG_COST(sizes))
