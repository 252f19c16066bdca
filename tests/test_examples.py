import re
from pathlib import Path

import pytest
import torch

from support.launch import on_ranks, script, torchrun, training_script

EXAMPLES = Path(__file__).parents[1] / "examples"


def losses_of_the_own_loop(checkpoint):
    printed = torchrun(2, EXAMPLES / "own_loop.py", checkpoint).stdout  # an older Gloo prints too
    return list(map(float, re.findall(r"loss ([\d.]+)", printed)))


def test_the_own_loop_learns_and_resumes(tmp_path):
    checkpoint = tmp_path / "checkpoint.pt"
    losses = losses_of_the_own_loop(checkpoint)
    assert losses[-1] < losses[0] / 2
    saved = torch.load(checkpoint, weights_only=True)
    nothing = {"served": "A" * 34 + "==", "next": "", "taken": 0, "step": 0}  # wind back to the start of the last epoch
    torch.save(
        saved | {"sampler": {key: value for key, value in saved["sampler"].items() if key != "checksum"} | nothing},
        checkpoint,
    )
    resumed = on_ranks(2, script, EXAMPLES / "own_loop.py", checkpoint)[0].splitlines()
    assert len(resumed) == len(losses) / 2
    assert float(resumed[0].split()[-1]) < losses[0] / 2


def test_the_vision_language_model_learns():
    losses = [float(line.split()[-1]) for line in on_ranks(2, script, EXAMPLES / "vision_language.py")[0].splitlines()]
    assert losses[-1] < losses[0] / 3


@pytest.mark.parametrize("method", ["dpo", "grpo"])
@pytest.mark.long
def test_the_post_training_examples_learn(method, tmp_path):
    for printed in on_ranks(2, script, EXAMPLES / f"with_{method}.py", tmp_path):
        first, last = (float(line.split()[-1]) for line in printed.splitlines()[-2:])
        assert last > first + 0.2


@pytest.mark.parametrize("library", ["trainer", "accelerate", "lightning", "torchdata"])
def test_each_librarys_example_learns_and_resumes(library, tmp_path):
    first, again = (on_ranks(2, training_script, EXAMPLES / f"with_{library}.py", tmp_path / "run") for _ in range(2))
    for (steps, printed), (steps_again, printed_again) in zip(first, again, strict=True):
        assert steps_again < 5 < steps / 2  # the last checkpoint is under five steps from the end, and an epoch is more
        assert float(printed.split()[-1]) < 2.5  # it starts at 5.5
        assert float(printed_again.split()[-1]) < 2.5


def test_the_mixture_takes_its_new_weights():
    assert "step 300: code has 40.0%" in on_ranks(1, script, EXAMPLES / "mixture.py")[0]


def test_the_streams_ranks_end_together_and_learn():
    first, second = (printed.strip().split(", ") for printed in on_ranks(2, script, EXAMPLES / "stream.py"))
    assert first[0] == second[0]
    assert [first[1:], second[1:]] == [["1000 samples", "weight 3.00"], ["1700 samples", "weight 3.00"]]


def test_inference_in_batches_agrees_with_one_text_at_a_time():
    assert on_ranks(1, script, EXAMPLES / "inference.py") == ["200 of 200 agree\n"]
