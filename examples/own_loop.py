"""Your own loop on a plan. Run it again, on any number of processes, and it resumes.

torchrun --nproc-per-node 2 examples/own_loop.py checkpoint.pt
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

import evenbatch as eb
from evenbatch.tensors import concat, padding_free

checkpoint = Path(sys.argv[1])
dist.init_process_group("gloo")
texts = [list(" ".join(map(str, range(n % 7, n % 31 + 8))).encode()) for n in range(200)]
dataset = [{"input_ids": ids, "labels": ids} for ids in texts]
sampler = eb.BatchSampler([len(ids) for ids in texts], budget=256, layout="packed", accumulate=2)
loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=concat)
config = GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = torch.nn.parallel.DistributedDataParallel(padding_free(GPT2LMHeadModel(config)))
parts = {"model": model, "optimizer": (optimizer := torch.optim.AdamW(model.parameters(), 1e-2)), "sampler": sampler}
if checkpoint.exists():
    for name, state in torch.load(checkpoint, weights_only=True).items():
        parts[name].load_state_dict(state)

for epoch in range(sampler.epoch, 2):
    sampler.set_epoch(epoch)
    for step in sampler.steps(loader):
        labels = [batch.pop("labels")[0, 1:] for batch in step.batches]
        scale = step.loss_scale(sum(int((row != -100).sum()) for row in labels))
        for batch, row in zip(step.batches, labels, strict=True):
            loss = cross_entropy(model(**batch).logits[0, :-1], row, reduction="sum")
            (loss * scale).backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"epoch {epoch} loss {loss.item() / (row != -100).sum():.3f}", flush=True)
            torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint.with_suffix(".part"))
            checkpoint.with_suffix(".part").replace(checkpoint)
dist.destroy_process_group()
