"""Check that an update in bf16, sharded or through an adapter, is that of a whole model in float32."""

from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from evenbatch.check._outcome import expect
from evenbatch.check._planner import uneven_sizes
from evenbatch.check._training import Counting
from evenbatch.distributed._internal import rank_and_ranks
from evenbatch.tensors import log_probs
from evenbatch.training import Settings, fit

_ALLOWED = 0.25  # of a weight's update. Rounding to bf16 gives under a third of that, and a lost gradient 100%


class _Scored(Counting):
    """It scores as `lm train` does, so that the output layer's first trial falls inside autocast."""

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> Any:
        return self.samples(indices)

    def loss(self, batch: Any) -> tuple[Tensor, int]:
        scores = torch.cat(log_probs(self.model, batch))
        return -scores.sum(), len(scores)


def in_bf16(device: str, shard: bool) -> str:
    kinds = {"all the weights": False} | ({"a LoRA adapter": True} if find_spec("peft") else {})
    largest = 0.0
    for kind, lora in kinds.items():
        expected = _update(device, lora, precision="fp32")
        for name, update in _update(device, lora, precision="bf16", shard=shard).items():
            error = float((update - expected[name]).norm() / expected[name].norm())
            expect(error < _ALLOWED, f"training {kind}, the update of {name} is {error:.0%} off that in float32")
            largest = max(largest, error)
    return f"training {' or '.join(kinds)}, each weight's update is within {largest:.1%} of that in float32"


def _update(device: str, lora: bool, **settings: Any) -> dict[str, Tensor]:
    """What one step of plain gradient descent adds to each trained weight."""
    task = _Scored(uneven_sizes(20 * rank_and_ranks()[1], 64), 64, 2)
    if lora:
        import peft

        adapter = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        task.model = peft.get_peft_model(task.model, adapter)
    before = _trained_weights(task.model)
    descent = torch.optim.SGD([weight for weight in task.model.parameters() if weight.requires_grad], lr=10.0)
    fit(task, Settings(budget=128, steps=1, device=device, **settings), optimizer=descent)
    return {name: weight - before[name] for name, weight in _trained_weights(task.model).items()}


def _trained_weights(model: torch.nn.Module) -> dict[str, Tensor]:
    return {
        name: (weight.full_tensor() if isinstance(weight, DTensor) else weight).detach().to("cpu", copy=True)
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
