"""A task of two sources, whose losses are 2 and 5 a target."""

import numpy as np
import torch

from evenbatch.training import Settings, Task, fit


class TwoSources(Task):
    layout = "packed"

    def __init__(self):
        self.model, self.sizes, self.sources = torch.nn.Linear(1, 1), np.arange(80) % 9 + 1, {"a": 50, "b": 30}

    def batch(self, indices, rng):
        return torch.tensor(
            [[(2.0 if index < 50 else 5.0) * self.sizes[index], self.sizes[index]] for index in indices]
        )

    def loss(self, batch):
        self.sample_losses = batch
        return batch[:, 0].sum() + 0 * self.model(torch.ones(1)).sum(), batch[:, 1].sum()


def train(out, steps):
    return fit(TwoSources(), Settings(out=out, budget=32, accumulate=2, steps=steps, weights={"a": 1, "b": 3}))
