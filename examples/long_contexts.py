"""Train a small Llama on samples of up to twice the budget. Only those that need it are split between the ranks.

torchrun --nproc-per-node 2 examples/long_contexts.py
"""

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import evenbatch as eb
from evenbatch.distributed import context_parallel
from evenbatch.tensors import concat

dist.init_process_group("gloo")
sizes = np.random.default_rng(0).lognormal(3.5, 1.1, 200).clip(2, 250).astype(int)
counts = [(start + np.arange(size)) % 32 for start, size in enumerate(sizes)]
dataset = [{"input_ids": ids, "labels": ids} for ids in counts]

sampler = eb.BatchSampler(sizes, budget=128, layout="packed", cost=eb.Cost(quadratic=1 / 384), context_parallel="all")
loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=concat)
shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
model = context_parallel(LlamaForCausalLM(LlamaConfig(vocab_size=32, **shape)), sampler)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

for step in sampler.steps(loader):
    (batch,), (real,) = step.batches, step.real
    targets = int((batch["labels"][:, 1:] != -100).sum()) * real  # a filler has none
    loss = model(**batch).loss  # of this rank's own samples, wherever they were computed
    (loss * targets * step.loss_scale(targets)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"loss {loss.item():.3f}", flush=True)
dist.destroy_process_group()
