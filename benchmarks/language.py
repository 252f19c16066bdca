"""Language-model training and random windows. Each function yields a table's heading, then its rows."""

import json
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import corpora
import numpy as np
import torch
import transformers
from clock import spread, timed
from in_step import collated, rows_of_rounds, train_in_turns, usual_steps
from quick import ROUNDS, amount

from evenbatch.tasks import lm
from evenbatch.training import Settings, evaluate

MODEL = "distilbert/distilgpt2"
BATCH_SIZE, CONTEXT, LR = 4, 1024, 1e-4


def fine_tuning():
    """Each round goes on with another sixth of the instructions. Every token is a target, for every method."""
    yield "batches", "steps", "useful tokens a second", "evenbatch ÷ this", "held-out loss"
    texts, (ours, tokenizer), rounds = corpora.instructions(), lm.load(MODEL), []
    models = defaultdict(partial(transformers.AutoModelForCausalLM.from_pretrained, MODEL), evenbatch=ours)
    with tempfile.TemporaryDirectory() as folder:
        held_out = _tokens(texts[1 :: amount(12, 200)], Path(folder, "held"))

        def held_out_loss(model):
            return f"{evaluate(lm.LanguageTask(held_out, model, context=CONTEXT), CONTEXT)['loss']:.3f}"

        yield "before training", "", "", "", held_out_loss(ours)
        for turn in range(ROUNDS):
            train = _tokens(texts[2 * turn :: amount(6, 60)], Path(folder, f"train{turn}"))
            task = lm.LanguageTask(train, ours, tokenizer, context=CONTEXT)
            peers = {name: (models[name], steps) for name, steps in _usual_steps(task).items()}
            # A budget of four mean documents is less than the longest, which a peer's batch may hold too.
            settings = Settings(budget=1.01 * BATCH_SIZE * task.sizes.mean(), oversize="alone", lr=LR)
            rounds.append((task.sizes.sum(), train_in_turns(task, settings, peers, use_cache=False)))
        for row in rows_of_rounds(rounds, ".0f"):
            yield *row, held_out_loss(models[row[0]])


def _tokens(texts, path):
    path.with_suffix(".jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    lm.prepare(path.with_suffix(".jsonl"), MODEL, path)
    return path


def _usual_steps(task):
    def padded(rows):
        pad = partial(torch.nn.utils.rnn.pad_sequence, [torch.tensor(row) for row in rows], batch_first=True)
        return {"input_ids": pad(), "labels": (labels := pad(padding_value=-100)), "attention_mask": labels != -100}

    def flattened(rows):
        return transformers.DataCollatorWithFlattening()([{"input_ids": row} for row in rows])

    batches = [task.batch([index], None) for index in range(len(task.sizes))]
    samples = [[*one["inputs"]["input_ids"][0].tolist(), int(one["targets"][-1])][:CONTEXT] for one in batches]
    shuffled, grouped, alone = usual_steps([*map(len, samples)], BATCH_SIZE)
    return {
        "shuffled, padded": collated(shuffled, samples, padded),
        "length-grouped": collated(grouped, samples, padded),
        "`DataCollatorWithFlattening`": collated(shuffled, samples, flattened),
        f"{BATCH_SIZE} batches of 1": collated(alone, samples, padded),
    }


def windows():
    yield "64 × 256 from a 1 GB memory map", "µs a batch", "÷ `get_batch`"
    with tempfile.TemporaryDirectory() as folder:
        np.random.default_rng(0).integers(50_000, size=1 << amount(29, 20), dtype=np.uint16).tofile(
            Path(folder, "tokens")
        )
        tokens = np.memmap(Path(folder, "tokens"), np.uint16, mode="r")
        tokens.max()  # so that neither pays for mapping the pages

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
