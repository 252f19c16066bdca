from pathlib import Path

import torch
from launch import torchrun

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_own_loop_learns_and_resumes(tmp_path):
    checkpoint = tmp_path / "checkpoint.pt"
    losses = [float(line.split()[-1]) for line in torchrun(2, EXAMPLES / "own_loop.py", checkpoint).stdout.splitlines()]
    assert losses[-1] < losses[0] / 2
    saved = torch.load(checkpoint, weights_only=True)
    nothing = {"served": "A" * 34 + "==", "next": "", "taken": 0, "step": 0}  # wind back to the start of the last epoch
    torch.save(saved | {"sampler": saved["sampler"] | nothing}, checkpoint)
    resumed = torchrun(2, EXAMPLES / "own_loop.py", checkpoint).stdout.splitlines()
    assert len(resumed) == len(losses) / 2
    assert float(resumed[0].split()[-1]) < losses[0] / 2


def test_the_vision_language_model_learns():
    losses = [float(line.split()[-1]) for line in torchrun(2, EXAMPLES / "vision_language.py").stdout.splitlines()]
    assert losses[-1] < losses[0] / 3
