"""Preference tuning and RL, with and without padding and repeated prompts. Each table yields a heading, then rows.

Run as a script, it prints the peak resident memory of one way to score a batch, in bytes. Linux only.
"""

import gzip
import json
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import corpora
import numpy as np
import tokenizers
import torch
import transformers
from clock import timed
from memory import resident
from trainers import CONTEXT, TOKENIZER, VOCABULARY

from evenbatch.tensors import log_probs, pad, unpad

PAIRS, GROUPS, PARTS = 4, 2, 3  # a step's pairs, a step's questions, and the separate runs
STEPS = 51
HEADING = "job", "against", "evenbatch's speed ÷ this", "least", "most"
_QUIET = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "report_to": "none"}


def _model(vocabulary=VOCABULARY):
    """With the usual vocabulary, the output layer is 23% of the weights that a token meets."""
    torch.manual_seed(0)
    shape = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 3, "num_attention_heads": 3}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, use_cache=False, **shape))


@cache
def _gpt2():
    return transformers.AutoTokenizer.from_pretrained(TOKENIZER, model_max_length=10**6)


def _ids(text):
    return [2 + token % (VOCABULARY - 2) for token in _gpt2()(text)["input_ids"]]


def _numbers():
    """A tokenizer for ids that are written out, since TRL takes text."""
    words = ["<pad>", "<end>", *map(str, range(2, VOCABULARY))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: token for token, word in enumerate(words)}, "2"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")


@cache
def _pairs():
    records = json.loads(gzip.decompress((corpora.folder().parent / "text/preference-pairs.json.gz").read_bytes()))
    return [
        {
            "prompt": _ids("\n".join(turn["value"] for turn in record["conversations"])),
            **{side: _ids(record[side]["value"]) for side in ("chosen", "rejected")},
        }
        for record in records
    ]


def _row(job, peer, ratios):
    return job, peer, *(f"{pick(ratios):.2f} ×" for pick in (np.median, min, max))


def _ratios(theirs, ours, batches):
    """For each part of the batches. The two take turns, so that a slow spell of the machine falls on both."""
    theirs(batches[0]), ours(batches[0])
    times = np.array([timed(partial(theirs, batch), partial(ours, batch), rounds=1)[:, 0] for batch in batches])
    return [np.divide(*times[part::PARTS].sum(axis=0)) for part in range(PARTS)]


def _dpo_epoch(pairs, folder, way):
    import datasets
    import trl

    from evenbatch.integrations._pairs import pair_sizes
    from evenbatch.integrations.transformers import attach

    rows = [{name: "".join(f"{token} " for token in ids) for name, ids in pair.items()} for pair in pairs]
    config = trl.DPOConfig(folder, per_device_train_batch_size=PAIRS, num_train_epochs=1, max_length=CONTEXT, **_QUIET)
    table = datasets.Dataset.from_list(rows)
    trainer = trl.DPOTrainer(_model(), _model(), config, train_dataset=table, processing_class=_numbers())
    trainer.remove_callback(transformers.PrinterCallback)
    sizes = pair_sizes(trainer, trainer.get_train_dataloader(), packed=way == "evenbatch")
    if way == "evenbatch":
        attach(trainer, budget=max(int(PAIRS * sizes.mean()) + 32, sizes.max()), layout="packed")
    elif way == "length-grouped":
        grouped = transformers.trainer_pt_utils.LengthGroupedSampler(PAIRS, lengths=sizes.tolist())
        trainer._get_train_sampler = lambda *_: grouped
    return trainer.train().metrics["train_runtime"], trainer.state.global_step


def preferences():
    yield *HEADING, "steps, theirs and ours"
    ways = ("evenbatch", "default", "length-grouped")
    with tempfile.TemporaryDirectory() as folder:
        _dpo_epoch(_pairs()[:PAIRS], folder, "evenbatch")  # so that the first to be timed does not pay for starting up
        runs = np.array([[_dpo_epoch(_pairs()[part::PARTS], folder, way) for way in ways] for part in range(PARTS)])
    for number, way in enumerate(ways[1:], start=1):
        steps = f"{runs[:, number, 1].sum():.0f}, {runs[:, 0, 1].sum():.0f}"
        yield *_row("`DPOTrainer` with `attach`", way, runs[:, number, 0] / runs[:, 0, 0]), steps


def _rollouts(system):
    """What `GRPOTrainer` holds once it has generated, with the recorded answers in place of its own."""
    lines = gzip.decompress((corpora.folder().parent / "text/gsm8k-solutions.jsonl.gz").read_bytes()).splitlines()
    for start in range(0, STEPS * GROUPS, GROUPS):
        rows = [
            (system + _ids(record["question"]), _ids(answer["solution"]), answer["is_correct"] - 0.5)
            for record in map(json.loads, lines[start : start + GROUPS])
            for answer in record.values()
            if isinstance(answer, dict)
        ]
        prompts, answers, advantages = zip(*rows, strict=True)
        batch = {"advantages": torch.tensor(advantages), "num_items_in_batch": torch.tensor(sum(map(len, answers)))}
        for name, held, side in (("prompt", prompts, "left"), ("completion", answers, "right")):
            batch[f"{name}_ids"], batch[f"{name}_mask"] = pad([{"ids": ids} for ids in held], side=side).values()
        yield batch


def _grpo_update(folder, prepare):
    import datasets
    import trl

    config, table = trl.GRPOConfig(folder, num_generations=4, **_QUIET), datasets.Dataset.from_list([{"prompt": "2"}])
    trainer = trl.GRPOTrainer(_model(), lambda **_: [], config, train_dataset=table, processing_class=_numbers())
    model, optimizer = prepare(trainer.model).train(), trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1

    def update(batch):
        trainer.compute_loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return update


def _samples(pairs):
    rows = [(pair["prompt"], pair[side]) for pair in pairs for side in ("chosen", "rejected")]
    return [
        {"input_ids": (prompt + answer)[:CONTEXT], "labels": ([-100] * len(prompt) + answer)[:CONTEXT]}
        for prompt, answer in rows
    ]


def _score_padded(model, samples):
    batch = pad(samples)
    targets = torch.nn.functional.pad(batch.pop("labels")[:, 1:], (0, 1), value=-100)
    logits = model(**batch).logits.flatten(0, 1)
    torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="none").sum().backward()


def _score_flat(model, samples):
    torch.cat(log_probs(model, samples)).sum().backward()


def rollouts():
    yield HEADING
    with tempfile.TemporaryDirectory() as folder:
        updates = [_grpo_update(folder, prepare) for prepare in (lambda model: model, unpad)]
        yield _row("`GRPOTrainer`'s update with `unpad`", "default", _ratios(*updates, list(_rollouts([]))))
        system = _ids("\n".join(corpora.instructions()[:20]))[:600]
        yield _row("the same, behind 600 shared tokens", "default", _ratios(*updates, list(_rollouts(system))))

    steps = [
        lambda ids, model=model: model(ids, torch.ones_like(ids), labels=ids).loss.backward()
        for model in (_model(), unpad(_model()))
    ]
    yield _row(
        "`unpad`, with nothing to save", "the plain model", _ratios(*steps, torch.randint(VOCABULARY, (STEPS, 8, 128)))
    )


def scoring():
    yield HEADING
    batches = [_samples(_pairs()[start : start + PAIRS]) for start in range(0, len(_pairs()), PAIRS)]
    ratios = _ratios(partial(_score_padded, _model()), partial(_score_flat, _model()), batches)
    yield _row("`log_probs`, forward and backward", "padded scoring", ratios)
    with tempfile.TemporaryDirectory() as folder:
        usual = sorted(batches, key=lambda batch: max(len(sample["labels"]) for sample in batch))[len(batches) // 2]
        (path := Path(folder, "batch.json")).write_text(json.dumps(usual))
        theirs, ours = (
            int(subprocess.check_output([sys.executable, __file__, way, path])) for way in ("padded", "flat")
        )
    yield "its peak memory, for a vocabulary of 50,000", f"{theirs / 1e6:,.0f} MB", f"{ours / 1e6:,.0f} MB", "", ""


if __name__ == "__main__":
    score = partial(_score_padded if sys.argv[1] == "padded" else _score_flat, _model(50_000))
    before = resident("VmRSS")
    score(json.loads(Path(sys.argv[2]).read_text()))
    print(resident("VmHWM") - before)
