"""Train on generators of unequal length. All ranks end on the same step.

torchrun --nproc-per-node 2 examples/stream.py
"""

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

import evenbatch as eb

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())  # each rank has signals of its own
signals = (torch.randn(10 + number % 90, 1) for number in range(1000 + 700 * dist.get_rank()))
stream = eb.Stream(signals, budget=800, collate=pad_sequence, window=32)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), 0.002)

steps = samples = 0
for step in stream.steps():
    (batch,), (real,) = step.batches, step.real
    loss = (model(batch) - 3 * batch).square().sum()
    (loss * real * step.loss_scale(batch.shape[1] * real)).backward()  # a filler weighs nothing
    optimizer.step()
    optimizer.zero_grad()
    steps, samples = steps + 1, samples + batch.shape[1] * real
print(f"{steps} steps, {samples} samples, weight {model.module.weight.item():.2f}")
dist.destroy_process_group()
