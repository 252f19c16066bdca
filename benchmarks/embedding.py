"""`eb.map` beside `SentenceTransformer.encode`."""

from functools import cache, partial
from time import process_time
from timeit import timeit

import corpora
import numpy as np
import torch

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
    jobs = {f"encode, batches of {size}": partial(model().encode, texts, batch_size=size) for size in (32, 16, 8)}
    jobs |= {f"eb.map, budget {budget}": partial(embedded, texts, budget) for budget in (1024,)}
    difference = np.abs(embedded(texts[::8], 1024) - model().encode(texts[::8])).max()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    rounds = [[timeit(job, timer=process_time, number=1) for job in jobs.values()] for _ in range(3)]
    torch.set_num_threads(threads)
    times = np.quantile(rounds, (0.5, 0, 1), axis=0).T
    yield "method", "CPU seconds: median (range)", "speed ÷ the default's"
    for name, (median, least, most) in zip(jobs, times, strict=True):
        yield name, f"{median:.2f} ({least:.2f} to {most:.2f})", f"{times[0][0] / median:.2f}"
    yield "largest difference in a vector", f"{difference:.0e}", ""
