"""Hybrids and vision-language models under TRL's trainers. Each function yields a heading, and then rows.

Run as a script, by torchrun, it trains the vision-language model each way.
"""

import copy
import gzip
import json
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import corpora
import datasets
import numpy as np
import tokenizers
import torch
import transformers
import trl
from clock import spread, timed
from on_device import tokenizer_of_ids
from pictures import QWEN_TOKENS, picture, qwen_processor
from quick import amount
from racing import HEADING, arguments, epoch_of, in_parts, race, rows_of
from ranks import on_two_ranks

from evenbatch.integrations.transformers import attach, measure
from evenbatch.integrations.transformers._flatten import Flattened
from evenbatch.tensors import pad, padding_free, unpad
from evenbatch.training.budget._meters import Alive, meter_for

VOCABULARY, CONTEXT, BATCH_SIZE, PAIRS = 2048, 1024, 8, 4
_TEXT = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "use_cache": False}
_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "partial_rotary_factor": 1.0}


@cache
def _tokenizer():
    core = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<end>", *QWEN_TOKENS.values()]
    core.train_from_iterator(corpora.instructions(), VOCABULARY, special_tokens=special, show_progress=False)
    names = {"pad_token": "<pad>", "eos_token": "<end>", "extra_special_tokens": QWEN_TOKENS}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(core.to_str()), **names)


def _hybrid():
    """Three gated delta nets and one attention layer, as in every four layers of Qwen3.5."""
    delta = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32}
    config = transformers.Qwen3_5TextConfig(**_TEXT, **delta, linear_value_head_dim=32, rope_parameters=dict(_ROTARY))
    return transformers.Qwen3_5ForCausalLM(config)


def _vision_language():
    tower = {"depth": 2, "hidden_size": 64, "intermediate_size": 192, "num_heads": 2, "patch_size": 14}
    tower |= {"out_hidden_size": _TEXT["hidden_size"], "deepstack_visual_indexes": [0]}
    tokens = {f"{name}_id": _tokenizer().convert_tokens_to_ids(token) for name, token in QWEN_TOKENS.items()}
    text = _TEXT | {"rope_parameters": dict(_ROTARY)}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=tower, **tokens)
    return transformers.Qwen3VLForConditionalGeneration(config)


def _preference_pairs(count):
    """With as many tokens as GPT-2 gives them. A small tokenizer would give so many that TRL cut two in five."""
    records = json.loads(gzip.decompress((corpora.folder().parent / "text/preference-pairs.json.gz").read_bytes()))
    prompts = ["\n".join(turn["value"] for turn in record["conversations"]) + "\n" for record in records]
    answers = {name: [record[name]["value"] for record in records] for name in ("chosen", "rejected")}
    gpt2 = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")

    def written_out(texts):
        rows = gpt2(texts[:count], verbose=False)["input_ids"]
        return ["".join(f"{2 + token % (VOCABULARY - 2)} " for token in row) for row in rows]

    return datasets.Dataset.from_dict(
        {name: written_out(texts) for name, texts in {"prompt": prompts, **answers}.items()}
    )


def hybrid_sft():
    yield HEADING
    rows = [ids[:CONTEXT] for ids in _tokenizer()(corpora.instructions()[::4])["input_ids"]]
    texts = datasets.Dataset.from_dict({"input_ids": rows})
    budget = max(CONTEXT, round(BATCH_SIZE * np.mean(list(map(len, rows)))))
    with tempfile.TemporaryDirectory() as folder:

        def sft(prepare=None, **options):
            config = trl.SFTConfig(**arguments(folder, BATCH_SIZE, max_length=CONTEXT, **options))
            return epoch_of(trl.SFTTrainer(_hybrid(), config, None, texts, None, _tokenizer()), prepare)

        ways = {
            "`attach`": partial(sft, partial(attach, budget=budget, layout="packed")),
            "default": sft,
            "`group_by_length`": partial(sft, train_sampling_strategy="group_by_length"),
            **in_parts(sft, BATCH_SIZE, [4], "batch_rebalance"),
        }
        yield from rows_of(race(ways))


def hybrid_dpo():
    yield HEADING
    pairs = _preference_pairs(amount(24, 4))
    with tempfile.TemporaryDirectory() as folder:

        def dpo(prepare=lambda model: model, parts=1):
            config = trl.DPOConfig(**arguments(folder, PAIRS, parts, max_length=CONTEXT))
            models = prepare(_hybrid()), prepare(_hybrid())
            return epoch_of(trl.DPOTrainer(*models, config, train_dataset=pairs, processing_class=tokenizer_of_ids()))

        yield from rows_of(race({"`unpad`": partial(dpo, unpad), "default": dpo, **in_parts(dpo, PAIRS, [4])}))


def _conversations(folder, count, sides):
    """Real instructions. Of every four, one has no picture, two have one, and one has two."""
    rng, records = np.random.default_rng(0), []
    for number, text in enumerate((corpora.instructions() * 8)[: 3 * count : 3]):
        question, answer = text[:3000].split("\n\n", 1)
        paths = [f"{folder}/{number}-{image}.jpg" for image in range((0, 1, 1, 2)[number % 4])]
        for path in paths:
            picture(*sides(rng), seed=number).save(path, quality=90)
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        records.append({"messages": turns, "images": paths})
    return records


def vision_language():
    yield HEADING
    with tempfile.TemporaryDirectory() as folder:
        on_two_ranks(__file__, folder)
        yield from rows_of(json.loads(Path(folder, "results.json").read_text()))


def _train_on_pictures(folder):
    folder = tempfile.mkdtemp(dir=(results := Path(folder, "results.json")).parent)
    records = _conversations(
        folder, amount(128, 32), lambda rng: rng.lognormal(np.log(224), 0.5, 2).clip(56, 896).astype(int)
    )
    processor = qwen_processor(_tokenizer(), 2**20)
    sizes = measure(records, processor)
    table = datasets.Dataset.from_list(records).add_column("length", sizes)
    table, budget = table.cast_column("images", datasets.List(datasets.Image())), round(BATCH_SIZE * sizes.mean())

    def sft(prepare=None, **options):
        config = trl.SFTConfig(**arguments(folder, BATCH_SIZE, max_length=None, remove_unused_columns=False, **options))
        return epoch_of(trl.SFTTrainer(_vision_language(), config, None, table, None, processor), prepare)

    loader = cache(partial(_odb_loader, table, processor, budget))  # made once a trainer has joined the ranks
    ways = {
        "`attach`": partial(sft, partial(attach, budget=budget, layout="packed")),
        "default": sft,
        "length-grouped, given `measure`'s lengths": partial(sft, train_sampling_strategy="group_by_length"),
        **in_parts(sft, BATCH_SIZE, [2, 4], "batch_rebalance"),
        "online-dynamic-batching": lambda: _bare_epoch(loader()),
    }
    measured = race(ways)
    if torch.distributed.get_rank() == 0:
        results.write_text(json.dumps(measured))


def _collate_processed(samples):
    text = ("input_ids", "labels", "mm_token_type_ids")
    pixels = {
        name: [sample[name] for sample in samples if name in sample] for name in ("pixel_values", "image_grid_thw")
    }
    batch = pad([{name: sample[name] for name in text} for sample in samples])
    return batch | {name: torch.cat(parts) for name, parts in pixels.items() if parts}


def _odb_loader(table, processor, budget):
    """With the one worker that it needs. All rounds share it, since a second loader can stall in making its group."""
    import odb

    collate = trl.trainer.sft_trainer.DataCollatorForVisionLanguageModeling(processor)

    class Processed(torch.utils.data.Dataset):
        def __len__(self):
            return len(table)

        def __getitem__(self, index):
            batch = collate([table[index]])
            return {name: value if "pixel" in name or "grid" in name else value[0] for name, value in batch.items()}

    sampler = torch.utils.data.DistributedSampler(table)
    options = {"num_workers": 1, "prefetch_factor": 64, "collate_fn": _collate_processed, "loss_scaling": "exact"}
    return odb.ODBDataLoader(Processed(), token_budget=budget, batch_size=1, sampler=sampler, **options)


def _bare_epoch(loader):
    import odb

    model = torch.nn.parallel.DistributedDataParallel(_vision_language(), find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    steps, start = 0, time.perf_counter()
    with model.join():
        for batch in loader:
            scale = odb.pop_step_info(batch, loss_scaling="exact").loss_scale
            (model(**batch).loss * scale).backward()
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
    return steps, time.perf_counter() - start


def measuring():
    yield "records", "photographs", "`measure`, seconds", "the processor, seconds", "ratio"
    processor = qwen_processor(_tokenizer(), 2**22)
    collate = trl.trainer.sft_trainer.DataCollatorForVisionLanguageModeling(processor)
    with tempfile.TemporaryDirectory() as folder:
        records = _conversations(folder, 24, lambda rng: (side := int(rng.integers(800, 1300)), 10**6 // side)) * 12

        def process():
            return [collate([copy.deepcopy(record)])["input_ids"].shape[1] for record in records[:24]]

        assert measure(records, processor)[:24].tolist() == process()
        ours, theirs = timed(partial(measure, records, processor), process, clock=time.process_time)
        theirs *= len(records) / 24  # it takes the same time for each repeat of a record
        yield len(records), len(records), spread(ours), spread(theirs, ".1f"), spread(theirs / ours, ".0f")


def long_tail_memory():
    yield "recomputation", "one long sample and 100 short ones, MiB", "101 equal samples, MiB", "ratio"
    processor = qwen_processor(_tokenizer(), 2**20)
    collate = Flattened(trl.trainer.sft_trainer.DataCollatorForVisionLanguageModeling(processor), causal=True)

    def peak(model, lengths):
        turns = [[{"role": "user", "content": " the" * length}] for length in lengths]
        batch = collate([{"messages": messages, "images": [picture(56, 56)]} for messages in turns])
        meter = meter_for(torch.device("cpu"), Alive.now())
        before = meter.in_use()
        return (meter.peak_of(lambda: model(**batch).loss.backward()) - before) / 2**20

    for recompute in (False, True):
        peaks = []
        for lengths in ([2020] + [0] * 100, [20] * 101):
            model = padding_free(_vision_language())  # a new one, so that its first call's trial counts too
            if recompute:
                model.activation_checkpointing_enable()
            peaks.append(peak(model, lengths))
        yield "on" if recompute else "off", *(f"{value:.0f}" for value in peaks), f"{peaks[0] / peaks[1]:.2f}"


if __name__ == "__main__":
    _train_on_pictures(sys.argv[1])
