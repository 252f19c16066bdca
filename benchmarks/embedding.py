"""`eb.map` beside `SentenceTransformer.encode`."""

from functools import cache, partial
from time import process_time

import corpora
import numpy as np
import torch
from clock import spread, timed
from in_step import one_thread

import evenbatch as eb
from evenbatch.tensors import pad


@cache
def model():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").eval()


@torch.inference_mode()
def embedded(texts, budget):
    def embed(batch):
        return model()(dict(pad([{"input_ids": ids} for ids in batch])))["sentence_embedding"]

    tokens = model().tokenizer(texts, truncation=True, max_length=model().max_seq_length)["input_ids"]
    return torch.stack(list(eb.map(embed, tokens, budget))).numpy()


def embeddings():
    texts = corpora.instructions()
    jobs = {f"encode, batches of {size}": partial(model().encode, texts, batch_size=size) for size in (32, 16, 8, 4)}
    jobs |= {f"eb.map, budget {budget}": partial(embedded, texts, budget) for budget in (1024,)}
    difference = np.abs(embedded(texts[::8], 1024) - model().encode(texts[::8])).max()
    with one_thread():
        times = timed(*jobs.values(), clock=process_time)
    yield "method", "CPU seconds: median (range)", "speed ÷ the default's"
    for name, own in zip(jobs, times, strict=True):
        yield name, spread(own), spread(times[0] / own)
    yield "largest difference in a vector", f"{difference:.0e}", ""
