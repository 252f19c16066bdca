"""A loop on Accelerate that follows a plan. Run it again, and it resumes.

torchrun --nproc-per-node 2 examples/with_accelerate.py run
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from counting import dataset, new_model, sizes
from torch.utils.data import DataLoader

from evenbatch.integrations.accelerate import prepare
from evenbatch.tensors import pad

out, accelerator, model = Path(sys.argv[1]), Accelerator(cpu=not torch.cuda.is_available()), new_model()
loader = prepare(accelerator, DataLoader(dataset, collate_fn=pad), sizes, budget=256)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2))
if out.exists():
    accelerator.load_state(out)

for _ in range(loader.epoch, 2):
    for number, batch in enumerate(loader):
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        if number % 5 == 0:
            accelerator.save_state(out)
with torch.no_grad():
    print(f"loss {model(**next(iter(loader))).loss.item():.3f}")
accelerator.end_training()
