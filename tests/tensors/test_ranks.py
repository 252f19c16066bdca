from support import sharded_jobs
from support.launch import on_ranks


def test_scores_and_unpadded_calls_have_the_right_gradients_under_ddp_and_fsdp2():
    assert on_ranks(2, sharded_jobs.scores) == [4, 4]
