"""Trainers, DPO and `unpad` beside their peers, on any device: `on_device.py [--device D] [TABLE...]`.

It needs no download and no data. A GPU trains a Llama of 1.2 billion random weights under bf16 autocast, and a CPU a
tiny one. Each way goes through the same samples four times, of which the first is not timed.
"""

import argparse
import copy
import gc
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import datasets
import numpy as np
import tokenizers
import torch
import transformers
import trl
from clock import spread
from in_step import one_thread
from quick import amount
from racing import arguments, epoch_of, in_parts, now

from evenbatch._support.modes import without_cudnn_attention
from evenbatch.integrations.transformers import attach
from evenbatch.tensors import log_probs, pad, unpad
from evenbatch.training._internal import autocast, device_named

PASSES, STEPS = amount((4, 12), (2, 2))
DOCUMENTS, PAIRS, PROMPTS, ANSWERS = 8, 4, 2, 4  # in a peer's batch
HEADING = "job", "way", "steps", "tokens a second", "peak GiB", "evenbatch ÷ this"
_WORDS = 2048  # the samples use only the first tokens of the vocabulary, which changes no time
_SHAPES = {
    "cuda": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256},
    "cpu": {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": _WORDS},
}


@dataclass(frozen=True)
class Bench:
    """A device, with its model and the longest sample that it gets."""

    device: torch.device
    context: int
    weights: torch.nn.Module
    folder: str

    @classmethod
    def on(cls, device, folder):
        shape = _SHAPES[device.type]
        heads = {"num_attention_heads": shape["hidden_size"] // 64, "num_key_value_heads": shape["hidden_size"] // 256}
        config = transformers.LlamaConfig(**shape, **heads, tie_word_embeddings=True, use_cache=False, pad_token_id=0)
        torch.manual_seed(0)
        with device:
            return cls(device, 2048 if device.type == "cuda" else 512, transformers.LlamaForCausalLM(config), folder)

    def model(self, attention="sdpa"):
        model = copy.deepcopy(self.weights)
        model.set_attn_implementation(attention)
        return model

    def texts(self, count, median, longest, seed):
        """Random tokens, with log-normal lengths. `median` and `longest` are shares of the context."""
        rng = np.random.default_rng(seed)
        lengths = rng.lognormal(np.log(median * self.context), 0.9, count).clip(2, longest * self.context)
        return [rng.integers(2, _WORDS, int(length)).tolist() for length in lengths]

    def arguments(self, size, **options):
        on_gpu = self.device.type == "cuda"
        return arguments(self.folder, size, use_cpu=not on_gpu, bf16=on_gpu, **options)

    def rows(self, job, tokens, ways):
        """Each way makes one pass, and returns its steps and seconds. They take turns, and the first is evenbatch's."""
        rounds = [[self._measured(*way) for way in ways.items()] for _ in range(PASSES)][1:]
        speeds = np.array([[tokens / seconds for _, seconds, _ in results] for results in rounds]).T
        for number, (name, (steps, _, peak)) in enumerate(zip(ways, rounds[-1], strict=True)):
            ratio = spread(speeds[0] / speeds[number]) if number else ""
            yield job, name, steps, spread(speeds[number], ",.0f"), peak, ratio

    def _measured(self, name, way):
        gc.collect()
        resident = self._start_counting_memory()
        # cuDNN's attention plans anew for each shape. Only a library's default is left to pay for that.
        with nullcontext() if name == "default" else without_cudnn_attention():
            steps, seconds = way()
        peak = "" if resident is None else f"{(torch.cuda.max_memory_allocated() - resident) / 2**30:.1f}"
        return steps, seconds, peak

    def _start_counting_memory(self):
        if self.device.type != "cuda":
            return None
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()


def _trained(trainer, plan):
    measured = epoch_of(trainer, plan and partial(attach, **plan))
    trainer.accelerator.free_memory()
    return measured


def tokenizer_of_ids():
    """For ids that are written out, since TRL takes text."""
    words = ["<pad>", "<end>", *map(str, range(2, _WORDS))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: token for token, word in enumerate(words)}, "2"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")


def _flat_attention(bench):
    """The best that transformers has here for a row of several samples."""
    if bench.device.type == "cpu":
        return "sdpa"
    return "flash_attention_2" if transformers.utils.is_flash_attn_2_available() else "flex_attention"


def _documents(bench):
    """The samples, their tokens, and a budget of as many mean samples as a peer's batch holds."""
    texts = bench.texts(STEPS * DOCUMENTS, 0.2, 1, seed=0)
    tokens = sum(map(len, texts))
    return [{"input_ids": ids, "labels": ids} for ids in texts], tokens, round(1.02 * tokens / STEPS)


def trainer(bench):
    samples, tokens, budget = _documents(bench)

    def way(plan=None, collate=pad, attention="sdpa", **options):
        config = transformers.TrainingArguments(**bench.arguments(DOCUMENTS, **options))
        return _trained(transformers.Trainer(bench.model(attention), config, collate, samples), plan)

    flattening, attention = transformers.DataCollatorWithFlattening(), _flat_attention(bench)
    ways = {
        "evenbatch": partial(way, {"budget": budget, "layout": "packed"}),
        "evenbatch, padded": partial(way, {"budget": budget}),
        "default": way,
        "length-grouped": partial(way, train_sampling_strategy="group_by_length"),
        **in_parts(way, DOCUMENTS, [2, 4], "batch_rebalance"),
        f"flattened, {attention}": partial(way, collate=flattening, attention=attention),
    }
    yield from bench.rows("`Trainer`", tokens, ways)


def sft(bench):
    samples, tokens, budget = _documents(bench)

    def way(plan=None, rows=DOCUMENTS, attention="sdpa", **options):
        config = trl.SFTConfig(**bench.arguments(rows, max_length=budget, **options))
        table = datasets.Dataset.from_list(samples)
        return _trained(trl.SFTTrainer(bench.model(attention), config, None, table, None, tokenizer_of_ids()), plan)

    attention = _flat_attention(bench)
    ways = {
        "evenbatch": partial(way, {"budget": budget, "layout": "packed"}),
        "default": way,
        f"`packing=True`, {attention}": partial(way, rows=1, attention=attention, packing=True),
    }
    yield from bench.rows("`SFTTrainer`", tokens, ways)


def dpo(bench):
    """A prompt counts once among the tokens."""
    parts = [bench.texts(STEPS * PAIRS, 0.1, 0.24, seed) for seed in (1, 2, 3)]
    pairs = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in zip(*parts, strict=True)]
    table = datasets.Dataset.from_list(
        [{name: "".join(f"{token} " for token in ids) for name, ids in pair.items()} for pair in pairs]
    )
    tokens = sum(len(ids) for part in parts for ids in part)

    def way(plan=None, grouped=False, parts=1):
        config = trl.DPOConfig(**bench.arguments(PAIRS, parts=parts, max_length=bench.context // 2))
        models = bench.model(), bench.model()
        trainer = trl.DPOTrainer(*models, config, train_dataset=table, processing_class=tokenizer_of_ids())
        if grouped:
            widths = [len(pair["prompt"]) + max(len(pair["chosen"]), len(pair["rejected"])) for pair in pairs]
            sampler = transformers.trainer_pt_utils.LengthGroupedSampler(PAIRS, lengths=widths)
            trainer._get_train_sampler = lambda *_: sampler
        return _trained(trainer, plan)

    ways = {
        "evenbatch": partial(way, {"budget": round(1.05 * tokens / STEPS), "layout": "packed"}),
        "default": way,
        "length-grouped": partial(way, grouped=True),
        **in_parts(way, PAIRS, [4]),
    }
    yield from bench.rows("`DPOTrainer`", tokens, ways)


def _one_pass(bench, model, loss, batches):
    """Time the forward and backward passes alone."""
    with autocast(bench.device):
        loss(model, batches[0])  # evenbatch tries a new model in its first call
    start = now()
    for batch in batches:
        with autocast(bench.device):
            value = loss(model, batch)
        value.backward()
        model.zero_grad()
    return len(batches), now() - start


def _padded_loss(model, samples):
    return model(**{name: values.to(model.device) for name, values in pad(samples).items()}).loss


def _flat_loss(model, samples):
    return -torch.cat(log_probs(model, samples)).mean()


def rollouts(bench):
    """What an RL update scores: a few prompts, each with several answers. A prompt counts once among the tokens."""
    prompts = bench.texts(STEPS * PROMPTS, 0.2, 0.4, seed=4)
    answers = bench.texts(STEPS * PROMPTS * ANSWERS, 0.06, 0.3, seed=5)
    samples = [
        {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
        for number, prompt in enumerate(prompts)
        for answer in answers[number * ANSWERS : (number + 1) * ANSWERS]
    ]
    batches = [samples[start : start + PROMPTS * ANSWERS] for start in range(0, len(samples), PROMPTS * ANSWERS)]
    ways = {
        "evenbatch, `log_probs`": lambda: _one_pass(bench, bench.model(), _flat_loss, batches),
        "evenbatch, `unpad`": lambda: _one_pass(bench, unpad(bench.model()), _padded_loss, batches),
        "default": lambda: _one_pass(bench, bench.model(), _padded_loss, batches),
    }
    yield from bench.rows("scoring rollouts", sum(map(len, prompts + answers)), ways)


def full_rows(bench):
    """What `unpad` costs where it has nothing to save."""
    rows = np.random.default_rng(6).integers(2, _WORDS, (STEPS, DOCUMENTS, bench.context // 4))
    batches = [[{"input_ids": ids, "labels": ids} for ids in batch] for batch in rows]
    ways = {
        "evenbatch, `unpad`": lambda: _one_pass(bench, unpad(bench.model()), _padded_loss, batches),
        "default": lambda: _one_pass(bench, bench.model(), _padded_loss, batches),
    }
    yield from bench.rows("rows with no padding", rows.size, ways)


TABLES = {table.__name__: table for table in (trainer, sft, dpo, rollouts, full_rows)}


def on_cpu():
    """The tables that no other benchmark has."""
    yield HEADING
    with one_thread(), tempfile.TemporaryDirectory() as folder:
        bench = Bench.on(torch.device("cpu"), folder)
        for table in (dpo, rollouts, full_rows):
            yield from table(bench)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda")
    parser.add_argument("tables", nargs="*", help=", ".join(TABLES))
    given = parser.parse_args()
    if unknown := set(given.tables) - set(TABLES):
        parser.error(f"There is no table {', '.join(unknown)}. Choose from {', '.join(TABLES)}.")
    device = device_named(given.device)
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(name, *(f"{package} {version(package)}" for package in ("torch", "transformers", "trl")), sep=", ")
    print(f"\n| {' | '.join(HEADING)} |\n|{' --- |' * len(HEADING)}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench.on(device, folder)
        for table in given.tables or TABLES:
            for row in TABLES[table](bench):
                print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
