"""What all tasks do to get a model's weights: draw them from a seed, or take them from a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from evenbatch.training._internal import MARKS, is_unfinished

ADAPTER = MARKS[1]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw new weights from `seed`, and leave the caller's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**63)
        yield


def check_finished(folder: Path) -> None:
    if is_unfinished(folder):
        raise ValueError(f"{folder} is a run that has not finished. Run its train command again to finish it.")
