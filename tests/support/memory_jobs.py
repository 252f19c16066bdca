"""Count tensors' bytes in another way than `find_budget` does, and train at a budget that was found."""

import gc
import weakref

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import evenbatch as eb
from evenbatch.training import Settings, find_budget, fit

from support.training_jobs import Toy, weights

SIZES = np.random.default_rng(0).lognormal(3, 0.6, 1500).astype(int).clip(2, 100)


class Tensors(TorchDispatchMode):
    """Follows every storage that an operator returns. `peak` includes those that were alive at the start."""

    def __init__(self):
        super().__init__()
        gc.collect()
        self._storages = {}
        self.peak = 0
        for tensor in (item for item in gc.get_objects() if type(item) in (torch.Tensor, nn.Parameter)):
            self._follow(tensor)
        self.at_start = self.peak = self.now()

    def now(self):
        return sum(storage.nbytes() for reference in list(self._storages.values()) if (storage := reference()))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes here again, for the local tensors
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor:
                self._follow(tensor)
        self.peak = max(self.peak, self.now())
        return result

    def _follow(self, tensor):
        if tensor.is_cpu and tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            key = id(storage)
            self._storages[key] = weakref.ref(storage, lambda _: self._storages.pop(key, None))


class Attending(nn.Module):
    """Its attention's memory is quadratic. It has dropout, batch norm, and a counter that is replaced."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 128), nn.Dropout(0.1), nn.Linear(128, 128), nn.Tanh())
        self.norm = nn.BatchNorm1d(8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, count, length):
        self.calls = self.calls + 1
        rows = self.layers(self.norm(torch.randn(count * length, 8))).view(count, length, -1)
        return ((rows @ rows.mT).softmax(-1) @ rows).mean()


def own_loop(room):
    """Under DDP if there are several ranks. Return the budget, and an epoch's peak as a share of the memory."""
    model = Attending()
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step(indices):
        model(len(indices), int(SIZES[indices].max())).backward()

    tensors = Tensors()
    budget = find_budget(step, SIZES, memory=tensors.at_start + room, optimizer=optimizer)
    with tensors:
        for indices in eb.BatchSampler(SIZES, budget):
            step(indices)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return budget, (tensors.peak - tensors.at_start) / room


class Wide(Toy):
    """A token's activations take a few kB."""

    def __init__(self):
        super().__init__(samples=600, width=256, dropout=0.1)


def fitted(room, **settings):
    """The result, the weights, and the peak as a share of the `room` that was given."""
    task, tensors = Wide(), Tensors()
    with tensors:
        result = fit(task, Settings(budget="auto", memory=tensors.at_start + room, device="cpu", **settings))
    return result, weights(task), (tensors.peak - tensors.at_start) / room


def on_two_ranks(folder):
    dist.init_process_group("gloo")
    room = (1 + dist.get_rank()) << 20  # the rank with less decides
    shares = [fitted(room, out=folder / str(shard), shard=shard, steps=6)[2] for shard in (False, True)]
    return own_loop(8 * room), shares
