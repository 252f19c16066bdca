from pathlib import Path

from support.launch import on_ranks, script


def test_the_example_of_an_rl_loop_learns():
    printed = on_ranks(2, script, Path(__file__).parents[2] / "examples/rl_loop.py")[0]
    rewards = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("reward")]
    assert rewards[-1] > rewards[0] + 0.2
