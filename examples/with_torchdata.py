"""torchdata's StatefulDataLoader over a plan, with workers. Run it again, and it resumes.

torchrun --nproc-per-node 2 examples/with_torchdata.py checkpoint.pt
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from counting import dataset, new_model, sizes
from torchdata.stateful_dataloader import StatefulDataLoader

import evenbatch as eb
from evenbatch.tensors import pad


def main(checkpoint):
    sampler, model = eb.BatchSampler(sizes, budget=256), torch.nn.parallel.DistributedDataParallel(new_model())
    loader = StatefulDataLoader(dataset, batch_sampler=sampler, collate_fn=pad, num_workers=2)
    parts = {"model": model, "optimizer": (optimizer := torch.optim.AdamW(model.parameters(), 1e-2)), "loader": loader}
    saved = torch.load(checkpoint, weights_only=True) if checkpoint.exists() else {"epoch": 0}
    for name in parts.keys() & saved.keys():
        parts[name].load_state_dict(saved[name])

    for epoch in range(saved["epoch"], 2):
        sampler.set_epoch(epoch)
        for step in sampler.steps(loader):
            (batch,) = step.batches
            mean, targets = model(**batch).loss, (batch["labels"][:, 1:] != -100).sum()
            (mean * targets * step.loss_scale(targets)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**state, "epoch": epoch}, checkpoint.with_suffix(".part"))
                checkpoint.with_suffix(".part").replace(checkpoint)
    print(f"loss {model.module(**pad(dataset)).loss.item():.3f}")


if __name__ == "__main__":  # a worker may import this file
    dist.init_process_group("gloo")
    main(Path(sys.argv[1]))
    dist.destroy_process_group()
