"""Language-model training and random windows. Each function yields a table's heading, then its rows."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path

import corpora
import numpy as np
import torch
import transformers
from clock import best_times
from transformers.trainer_pt_utils import get_length_grouped_indices

from evenbatch.tasks import lm
from evenbatch.training import Settings, evaluate, fit

MODEL = "distilbert/distilgpt2"
BATCH_SIZE, CONTEXT, LR = 8, 1024, 1e-4


def fine_tuning():
    """One epoch on every third instruction. Every token is a target, for every method."""
    yield "batches", "steps", "useful tokens a second", "evenbatch ÷ this", "held-out loss"
    texts = corpora.instructions()
    with tempfile.TemporaryDirectory() as folder:
        train, held_out = _tokens(texts[::3], Path(folder, "train")), _tokens(texts[1::12], Path(folder, "held"))
        task = lm.LanguageTask(train, *lm.load(MODEL), context=CONTEXT)
        samples = [task.batch([index], None) for index in range(len(task.sizes))]
        samples = [
            [*sample["inputs"]["input_ids"][0].tolist(), int(sample["targets"][-1])][:CONTEXT] for sample in samples
        ]

        def held_out_loss(model):
            return f"{evaluate(lm.LanguageTask(held_out, model, context=CONTEXT), CONTEXT)['loss']:.3f}"

        yield "before training", "", "", "", held_out_loss(task.model)
        result = fit(task, Settings(budget=max(CONTEXT, 1.01 * BATCH_SIZE * task.sizes.mean()), lr=LR))
        ours = task.sizes.sum() / result.seconds
        yield "evenbatch", result.steps, f"{ours:.0f}", "", held_out_loss(task.model)
        for name, batches in _usual_batches(samples).items():
            model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
            speed = task.sizes.sum() / plain_epoch(model, batches, LR, use_cache=False)
            yield name, len(batches), f"{speed:.0f}", f"{ours / speed:.2f} ×", held_out_loss(model)


def _tokens(texts, path):
    path.with_suffix(".jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    lm.prepare(path.with_suffix(".jsonl"), MODEL, path)
    return path


def _usual_batches(samples):
    def padded(rows):
        pad = partial(torch.nn.utils.rnn.pad_sequence, [torch.tensor(row) for row in rows], batch_first=True)
        return {"input_ids": pad(), "labels": (labels := pad(padding_value=-100)), "attention_mask": labels != -100}

    def flattened(rows):
        return transformers.DataCollatorWithFlattening()([{"input_ids": row} for row in rows])

    def cut(order, collate):
        return [collate([samples[n] for n in order[at : at + BATCH_SIZE]]) for at in range(0, len(order), BATCH_SIZE)]

    generator = torch.Generator().manual_seed(0)
    shuffled = torch.randperm(len(samples), generator=generator).tolist()
    grouped = get_length_grouped_indices([*map(len, samples)], BATCH_SIZE, mega_batch_mult=50, generator=generator)
    return {
        "shuffled, padded": cut(shuffled, padded),
        "length-grouped": cut(grouped, padded),
        "`DataCollatorWithFlattening`": cut(shuffled, flattened),
    }


def plain_epoch(model, batches, lr, **options):
    """The seconds of a plain loop, with the optimiser, clipping and schedule that `fit` has."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr, fused=True)
    schedule = transformers.optimization.get_cosine_with_min_lr_schedule_with_warmup(
        optimizer, len(batches) // 20, len(batches), min_lr_rate=0.1
    )
    start = time.perf_counter()
    for batch in batches:
        model(**batch, **options).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return time.perf_counter() - start


def windows():
    yield "64 × 256 from a 1 GB memory map", "time a batch", "÷ `get_batch`"
    with tempfile.TemporaryDirectory() as folder:
        np.random.default_rng(0).integers(50_000, size=1 << 29, dtype=np.uint16).tofile(Path(folder, "tokens"))
        tokens = np.memmap(Path(folder, "tokens"), np.uint16, mode="r")

        def sliced():
            starts = torch.randint(len(tokens) - 256, (64,)).tolist()
            return [
                torch.stack([torch.from_numpy(tokens[at + shift : at + shift + 256].astype(np.int64)) for at in starts])
                for shift in (0, 1)
            ]

        def many(job):
            for _ in range(1000):
                job()

        ours, theirs = best_times(partial(many, partial(lm.get_batch, tokens, 64, 256, "cpu")), partial(many, sliced))
    yield "`get_batch`", f"{1000 * ours:.0f} µs", ""
    yield "a loop that slices and stacks", f"{1000 * theirs:.0f} µs", f"{theirs / ours:.1f} ×"
