"""Other trainers with and without a plan, and how well a cost predicts. Each function yields a heading, then rows.

Run as a script, by torchrun, it trains each way.
"""

import json
import sys
import tempfile
from functools import partial

import corpora
import datasets
import numpy as np
import torch
import transformers
import trl
from clock import timed
from quick import amount
from racing import HEADING, arguments, epoch_of, in_parts, race, rows_of
from ranks import on_two_ranks

import evenbatch as eb
from evenbatch.integrations.transformers import attach
from evenbatch.tensors import concat, pad, padding_free
from evenbatch.training import calibrate

TOKENIZER, BATCH_SIZE, CONTEXT, VOCABULARY = "distilbert/distilgpt2", 8, 1024, 2048


def _dataset():
    rows = transformers.AutoTokenizer.from_pretrained(TOKENIZER)(corpora.instructions())["input_ids"]
    return [{"input_ids": (ids := [token % VOCABULARY for token in row[:CONTEXT]]), "labels": ids} for row in rows]


def _model():
    shape = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 3, "num_attention_heads": 3}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **shape))


def calibration():
    yield "distilgpt2, forward and backward", "median error", "largest error", "the clock's own"
    dataset = _dataset()
    model = padding_free(amount(partial(transformers.AutoModelForCausalLM.from_pretrained, TOKENIZER), _model)())
    sizes = np.array([len(sample["input_ids"]) for sample in dataset])
    for layout, collate in (("padded", pad), ("packed", concat)):

        def step(indices, collate=collate):
            model(**collate([dataset[index] for index in indices])).loss.backward()

        plan = eb.plan(sizes, CONTEXT, layout=layout)
        batches = [plan.batch(number, 0) for number in range(min(8, len(plan)))]
        jobs = [partial(step, batch) for batch in batches]
        before, cost = timed(*jobs, rounds=2).min(axis=1), calibrate(step, sizes, CONTEXT)
        after = timed(*jobs, rounds=2).min(axis=1)  # a cost predicts a machine at rest
        seconds, noise = np.minimum(before, after), abs(before / after - 1).max()
        padded = [len(batch) * cost(sizes[batch].max()) for batch in batches]
        errors = abs((padded if layout == "padded" else [cost(sizes[batch]).sum() for batch in batches]) / seconds - 1)
        yield layout, f"{np.median(errors):.1%}", f"{errors.max():.1%}", f"{noise:.1%}"


def trainer():
    yield HEADING
    yield from rows_of(json.loads(on_two_ranks(__file__, "trainer").splitlines()[-1]))


def sft():
    yield HEADING
    yield from rows_of(json.loads(on_two_ranks(__file__, "sft").splitlines()[-1]))


def _trainer_ways(dataset, folder, packed):
    def way(prepare=None, collate=pad, **options):
        config = transformers.TrainingArguments(**arguments(folder, BATCH_SIZE, **options))
        return epoch_of(transformers.Trainer(_model(), config, collate, dataset), prepare)

    return {
        "`attach`, packed": partial(way, packed),
        "`attach`, padded": partial(way, partial(packed, layout="padded")),
        "default": way,
        "`DataCollatorWithFlattening`": partial(way, collate=transformers.DataCollatorWithFlattening()),
        **in_parts(way, BATCH_SIZE, [8], "group_by_length"),
        **in_parts(way, BATCH_SIZE, [2, 4, 8], "batch_rebalance"),
    }


def _sft_ways(dataset, folder, packed):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER, pad_token="!", eos_token='"')

    def way(prepare=None, rows=BATCH_SIZE, **options):
        config = trl.SFTConfig(**arguments(folder, rows, max_length=CONTEXT, **options))
        return epoch_of(
            trl.SFTTrainer(_model(), config, None, datasets.Dataset.from_list(dataset), None, tokenizer), prepare
        )

    return {
        "`attach`, packed": partial(way, packed),
        "default": way,
        "`packing=True`": partial(way, rows=1, packing=True),
        **in_parts(way, BATCH_SIZE, [4], "batch_rebalance"),
    }


def _race(table):
    dataset = _dataset()
    budget = max(CONTEXT, round(BATCH_SIZE * np.mean([len(sample["input_ids"]) for sample in dataset])))
    with tempfile.TemporaryDirectory() as folder:
        ways = {"trainer": _trainer_ways, "sft": _sft_ways}[table]
        results = race(ways(dataset, folder, partial(attach, budget=budget, layout="packed")))
    if torch.distributed.get_rank() == 0:
        print(json.dumps(results))


if __name__ == "__main__":
    _race(sys.argv[1])
