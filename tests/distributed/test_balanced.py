import copy

import pytest
import torch
import transformers

from evenbatch.distributed import Balanced

from support import balanced_jobs
from support.launch import on_ranks


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_outputs_and_gradients_are_the_unwrapped_ones_and_the_work_is_level(ranks):
    outcomes = on_ranks(ranks, balanced_jobs.all_cases)
    assert all(isinstance(outcome, dict) for outcome in outcomes), outcomes
    seen = {case: [outcome[case] for outcome in outcomes] for case in outcomes[0]}
    assert max(seen["rows"]) == {2: 5, 3: 4, 4: 3}[ranks]
    assert (seen["even"], seen["one item"], seen["no items"]) == ([3] * ranks, [1] * ranks, [0] * ranks)
    assert max(seen["many"]) <= 1.02 * 300 / ranks
    assert 1 < seen["list"][1] < 10
    assert seen["subgroup"] == [[3, 3], [3, 3, 0], [3, 3, 2, 2]][ranks - 2]


def test_all_ranks_send_and_reduce_in_one_order_whichever_parameters_they_use():
    busy, idle = on_ranks(2, balanced_jobs.order_of_calls)
    assert isinstance(busy, dict), busy
    assert busy == idle
    assert all(calls[:3] == ["send", "send", "bucket 0"] for steps in busy.values() for calls in steps)


@pytest.fixture(scope="module")
def oddities():
    return on_ranks(3, balanced_jobs.oddities)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("dtype", "cannot be exchanged"),
        ("width", "as a list"),
        ("no tensor", "Rank 1's items"),
        ("cost", "cannot be balanced"),
        ("flat", "cannot be split by item"),
        ("fails", "ZeroDivisionError"),
        ("mask", "moves nothing"),
    ],
)
def test_every_rank_is_told_and_none_hangs(oddities, case, words):
    assert all(words in outcome[case] for outcome in oddities)


def test_a_rank_with_an_empty_list_need_not_call_backward_and_unused_outputs_give_no_gradient(oddities):
    lengths, used, unused = zip(*(outcome["list"] for outcome in oddities), strict=True)
    assert (lengths, used[1], sorted(used[::2]), unused) == ((6, 0, 1), None, [6, 8], (None,) * 3)


def test_an_output_in_the_users_own_containers_comes_back_in_them():
    kinds = [balanced_jobs.Features, transformers.BatchFeature, balanced_jobs.Layers]
    busy, idle = on_ranks(2, balanced_jobs.own_containers)
    assert (busy, idle) == ((kinds, [0, 2, 4, 6, 8, 10], [0, 3, 6, 9, 12, 15]), (kinds, [], []))


def test_without_a_group_it_is_the_encoder_with_the_same_names():
    encoder = balanced_jobs.Encoder()
    plain, wrapped = torch.nn.Sequential(encoder), copy.deepcopy(torch.nn.Sequential(Balanced(balanced_jobs.Encoder())))
    assert list(wrapped.state_dict()) == list(plain.state_dict()) == [name for name, _ in wrapped.named_parameters()]
    wrapped.load_state_dict(plain.state_dict())
    rows = torch.ones(2, 3, dtype=torch.float64)
    torch.testing.assert_close(wrapped.double().eval()[0](rows, scale=3), encoder.double()(rows, scale=3))
    assert (wrapped[0].seen, wrapped[0].first.training, wrapped[0].training) == ([2], False, False)
