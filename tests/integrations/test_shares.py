from support.launch import on_ranks
from support.share_jobs import COUNT, served_and_resumed


def test_two_ranks_serve_each_sample_of_a_stream_once_or_refuse_it_before_the_first_batch():
    ranks = on_ranks(2, served_and_resumed)
    assert all(isinstance(outcomes, dict) for outcomes in ranks), ranks
    for name in ranks[0]:
        outcomes = [of_rank[name] for of_rank in ranks]
        if name.startswith("refused"):
            assert all(isinstance(error, str) and not batches for error, batches in outcomes), (name, outcomes)
            continue
        assert all(rest == whole[7:] for whole, rest in outcomes), (name, outcomes)
        assert sorted(number for whole, _ in outcomes for batch in whole for number in batch) == list(range(COUNT)), (
            name
        )
