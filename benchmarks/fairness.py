"""Whether planned steps change what a model learns. Each function yields a table's heading, then its rows."""

import gzip
import json
from collections import deque
from functools import partial

import corpora
import numpy as np
import torch
import transformers
from clock import spread
from quick import amount

import evenbatch as eb
from evenbatch import tensors

SEEDS, EPOCHS, LONGEST, HELD_OUT = amount(6, 2), 2, 768, amount(200, 20)
# Plans of as many steps come together, and share one shuffle.
PLANS = (
    {
        "packed, four batches of 1,024": {"budget": 1024, "accumulate": 4, "layout": "packed"},
    },
    {
        "padded, four batches of 1,024": {"budget": 1024, "accumulate": 4},
        "padded, four batches of 1,024, `fair=False`": {"budget": 1024, "accumulate": 4, "fair": False},
    },
)


def documents():
    """Instructions, sums and chat answers, as bytes. Their lengths go with their kind."""
    text, texts = corpora.folder().parent / "text", corpora.instructions()
    with gzip.open(text / "gsm8k-solutions.jsonl.gz") as lines:
        for record in map(json.loads, lines):
            answers = record["ground_truth"], record["175b_verification"]["solution"]
            texts += [f"{record['question']}\n{answer}" for answer in answers]
    with gzip.open(text / "preference-pairs.json.gz") as pairs:
        texts += [pair[side]["value"] for pair in json.load(pairs) for side in ("chosen", "rejected")]
    encoded = [torch.tensor(list(one.encode()[:LONGEST])) for one in texts if len(one) > 1]
    order = np.random.default_rng(0).permutation(len(encoded))
    return [encoded[at] for at in order[HELD_OUT : amount(None, 80)]], [encoded[at] for at in order[:HELD_OUT]]


def planned(sizes, targets, seed, epochs, **options):
    """Each step's samples, with the scale of their summed loss."""
    sampler, steps = eb.BatchSampler(sizes, seed=seed, rank=0, ranks=1, **options), []
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for step in sampler.steps(sampler):
            samples = np.concatenate([batch for batch, real in zip(step.batches, step.real, strict=True) if real])
            steps.append((samples, step.loss_scale(int(targets[samples].sum()))))
    return steps


def shuffled(targets, seed, epochs, steps):
    rng = np.random.default_rng(seed)
    parts = [part for _ in range(epochs) for part in np.array_split(rng.permutation(len(targets)), steps // epochs)]
    return _by_own_count(parts, targets)


def _by_own_count(steps, targets):
    return [(samples, 1 / targets[samples].sum()) for samples in steps]


def _mean_loss(model, rows):
    """A step's gradient does not depend on its batches, so each step runs as one flat row."""
    return model(**tensors.concat([{"input_ids": row, "labels": row} for row in rows])).loss


def _held_out_loss(train, held_out, steps, seed):
    torch.manual_seed(seed)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = tensors.padding_free(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **shape)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, len(steps), pct_start=0.1)
    for samples, scale in steps:
        rows = [train[index] for index in samples]
        (_mean_loss(model, rows) * sum(len(row) - 1 for row in rows) * scale).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return float(_mean_loss(model, held_out))


def language_model():
    yield "steps made by", "steps", "held-out loss", "above the shuffle's, by seed"
    train, held_out = documents()
    sizes, seeds = np.array([len(row) for row in train]), range(SEEDS)
    loss_after = partial(_held_out_loss, train, held_out)
    for plans in PLANS:
        runs = {name: [planned(sizes, sizes - 1, seed, EPOCHS, **own) for seed in seeds] for name, own in plans.items()}
        count = min(len(steps[0]) for steps in runs.values())
        plain = np.array([loss_after(shuffled(sizes - 1, seed, EPOCHS, count), seed) for seed in seeds])
        yield "a plain shuffle", count, spread(plain, ".3f"), ""
        for name, steps in runs.items():
            losses = np.array([loss_after(steps[seed], seed) for seed in seeds])
            yield name, len(steps[0]), spread(losses, ".3f"), spread(losses - plain, "+.3f")


def _learnt_share(labels, steps):
    """The model is one bias, since it cannot see the length."""
    bias = torch.zeros((), requires_grad=True)
    optimizer, late = torch.optim.Adam([bias], 0.02), deque(maxlen=len(steps) // 3)
    for samples, scale in steps:
        wanted = labels[samples]
        loss = torch.nn.functional.binary_cross_entropy_with_logits(bias.expand_as(wanted), wanted, reduction="sum")
        (loss * scale).backward()
        optimizer.step()
        optimizer.zero_grad()
        late.append(bias.sigmoid().item())
    return np.mean(late)


def classifier():
    yield "padded batches a step", "the true share", "learnt with each step's own mean", "learnt with `loss_scale`"
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(4.5, 0.8, amount(20_000, 2000)).clip(1, 2048).astype(int)
    labels = torch.tensor(rng.random(len(sizes)) < np.where(sizes > np.quantile(sizes, 0.8), 0.6, 0.1)).float()
    targets = np.ones_like(sizes)
    for slots in (1, 4, 8):
        runs = [planned(sizes, targets, seed, 3, budget=4096, accumulate=slots) for seed in range(5)]
        own = [_learnt_share(labels, _by_own_count([samples for samples, _ in steps], targets)) for steps in runs]
        scaled = [_learnt_share(labels, steps) for steps in runs]
        yield slots, f"{labels.mean():.3f}", spread(own, ".3f"), spread(scaled, ".3f")
