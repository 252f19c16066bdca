"""Language-model training and random windows. Each function yields a table's heading, then its rows."""

import json
import tempfile
from functools import partial
from pathlib import Path

import corpora
import numpy as np
import torch
import transformers
from clock import spread, timed
from in_step import train_in_turns, usual_batches
from quick import amount

from evenbatch.tasks import lm
from evenbatch.training import Settings, evaluate

MODEL = "distilbert/distilgpt2"
BATCH_SIZE, CONTEXT, LR = 4, 1024, 1e-4


def fine_tuning():
    """One epoch on every second instruction. Every token is a target, for every method."""
    yield "batches", "steps", "useful tokens a second", "evenbatch ÷ this", "held-out loss"
    texts = corpora.instructions()
    with tempfile.TemporaryDirectory() as folder:
        train, held_out = (
            _tokens(texts[:: amount(2, 12)], Path(folder, "train")),
            _tokens(texts[1 :: amount(12, 48)], Path(folder, "held")),
        )
        task = lm.LanguageTask(train, *lm.load(MODEL), context=CONTEXT)
        samples = [task.batch([index], None) for index in range(len(task.sizes))]
        samples = [
            [*sample["inputs"]["input_ids"][0].tolist(), int(sample["targets"][-1])][:CONTEXT] for sample in samples
        ]

        def held_out_loss(model):
            return f"{evaluate(lm.LanguageTask(held_out, model, context=CONTEXT), CONTEXT)['loss']:.3f}"

        yield "before training", "", "", "", held_out_loss(task.model)
        new = partial(transformers.AutoModelForCausalLM.from_pretrained, MODEL)
        peers = {name: (new(), batches) for name, batches in _usual_batches(samples).items()}
        # A budget of four mean documents is less than the longest, which a peer's batch may hold too.
        settings = Settings(budget=1.01 * BATCH_SIZE * task.sizes.mean(), oversize="alone", lr=LR)
        runs = train_in_turns(task, settings, peers, use_cache=False)
        for name, (steps, seconds) in runs.items():
            ratio = f"{seconds / runs['evenbatch'][1]:.2f} ×" if name in peers else ""
            model = peers[name][0] if name in peers else task.model
            yield name, steps, f"{task.sizes.sum() / seconds:.0f}", ratio, held_out_loss(model)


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

    def collated(batches, collate):
        return [collate([samples[index] for index in batch]) for batch in batches]

    shuffled, grouped = usual_batches([*map(len, samples)], BATCH_SIZE)
    return {
        "shuffled, padded": collated(shuffled, padded),
        "length-grouped": collated(grouped, padded),
        "`DataCollatorWithFlattening`": collated(shuffled, flattened),
    }


def windows():
    yield "64 × 256 from a 1 GB memory map", "µs a batch", "÷ `get_batch`"
    with tempfile.TemporaryDirectory() as folder:
        np.random.default_rng(0).integers(50_000, size=1 << amount(29, 20), dtype=np.uint16).tofile(
            Path(folder, "tokens")
        )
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

        ours, theirs = timed(
            partial(many, partial(lm.get_batch, tokens, 64, 256, "cpu")), partial(many, sliced), rounds=5
        )
    yield "`get_batch`", spread(1000 * ours, ".0f"), ""
    yield "a loop that slices and stacks", spread(1000 * theirs, ".0f"), spread(theirs / ours, ".1f")
