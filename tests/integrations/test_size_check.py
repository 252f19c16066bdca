from functools import partial

import numpy as np
import pytest
import torch

import evenbatch as eb
from evenbatch.integrations._size_check import SizeCheck
from evenbatch.tensors import concat, pad


def lengths_of(seed, count=600):
    return np.random.default_rng(seed).lognormal(3.5, 0.7, count).astype(int).clip(4, 250)


def serve(lengths, sizes, budget, layout="padded", collate=None, **options):
    dataset = [{"input_ids": torch.ones(length, dtype=torch.int64)} for length in lengths]
    collate = collate or (pad if layout == "padded" else concat)
    check = SizeCheck(collate, budget, layout)
    kind = eb.MixtureSampler if isinstance(sizes, dict) else eb.BatchSampler
    batches = list(kind(sizes, budget, layout=layout, **options))
    for indices in batches:
        check.check(collate([dataset[index] for index in indices]), indices, dataset, sizes)
    return batches


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("seed", range(3))
def test_sizes_in_any_unit_pass_and_in_another_order_do_not(layout, seed):
    lengths, rng = lengths_of(seed), np.random.default_rng(seed + 9)
    words = np.ceil(lengths * rng.uniform(0.65, 0.85, len(lengths)))
    for sizes, budget in [(lengths - 2, 512), (lengths / 50, 10), (4 * lengths, 2048), (words, 400)]:
        assert serve(lengths, sizes, budget, layout)
    assert serve(lengths, np.ones(len(lengths)), 16, layout)
    assert serve(lengths, np.stack([rng.permutation(lengths), lengths], 1), (512, 512), layout)
    for sizes in (rng.permutation(lengths), np.sort(lengths)):
        with pytest.raises(ValueError, match=r"Sample \d+ .* not in the dataset's order"):
            serve(lengths, sizes, 512, layout)


def test_swapped_sources_are_refused_even_where_no_batch_overflows():
    first, second = lengths_of(0, 300), lengths_of(1, 300)
    with pytest.raises(ValueError, match="as they lie in the dataset"):
        serve([*first, *second], {"second": second, "first": first}, 2048, "packed", steps=5)


def test_one_wrong_size_is_named():
    lengths = lengths_of(0)
    with pytest.raises(ValueError, match=f"Sample 77 has 900 input_ids, but its size is {lengths[77]}"):
        serve(np.where(np.arange(600) == 77, 900, lengths), lengths, 512)


def test_a_collator_that_pads_to_a_fixed_length_needs_multiple_of():
    lengths, collate = lengths_of(0), partial(pad, multiple_of=256)
    with pytest.raises(ValueError, match=r"pads beyond the longest sample.*multiple_of"):
        serve(lengths, lengths, 512, collate=collate)
    assert max(map(len, serve(lengths, lengths, 512, collate=collate, multiple_of=256))) == 2


def test_a_batch_that_matches_reads_no_sample():
    SizeCheck(pad, 8, "padded").check(pad([{"input_ids": [1, 2, 3]}]), [1], None, [9, 3])
