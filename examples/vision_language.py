"""Train a small LLaVA on a plan of two dimensions, with its vision tower balanced across ranks.

torchrun --nproc-per-node 2 examples/vision_language.py
"""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers import LlavaConfig, LlavaForConditionalGeneration

import evenbatch as eb
from evenbatch.integrations.transformers import balance_vision
from evenbatch.tensors import pad

IMAGE, PATCHES = 1, 4  # the token that stands for a patch, and the patches of an image


def sample(number):
    """Some images, or none, and then a count that depends on how many."""
    images, words = number % 7 // 2, list(range(2 + number % 7 // 2, 10 + number % 13))
    ids = [IMAGE] * PATCHES * images + words
    return {"input_ids": ids, "labels": [-100] * PATCHES * images + words}, torch.randn(images, 3, 8, 8)


def collate(samples):
    texts, images = zip(*samples, strict=True)
    return pad(texts) | ({"pixel_values": pixels} if len(pixels := torch.cat(images)) else {})


dist.init_process_group("gloo")
dataset = [sample(number) for number in range(400)]
sizes = [(len(text["input_ids"]), PATCHES * len(images)) for text, images in dataset]
sampler = eb.BatchSampler(sizes, budget=[256, 96], layout=["padded", "packed"])
small = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
vision, text = small | {"image_size": 8, "patch_size": 4}, small | {"vocab_size": 32}
model = LlavaForConditionalGeneration(LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE))
model = torch.nn.parallel.DistributedDataParallel(balance_vision(model), find_unused_parameters=True)
optimizer = torch.optim.AdamW(model.parameters(), 5e-3)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for step in sampler.steps(DataLoader(dataset, batch_sampler=sampler, collate_fn=collate)):
        (batch,) = step.batches
        targets, loss = int((batch["labels"][:, 1:] != -100).sum()), model(**batch).loss
        (loss * targets * step.loss_scale(targets)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"epoch {epoch} loss {loss.item():.3f}", flush=True)
dist.destroy_process_group()
