"""Whether planned steps change what a model learns. It yields a table's heading, then its rows."""

import gzip
import json

import corpora
import numpy as np
import torch
import transformers
from measures import steps_of

import evenbatch as eb
from evenbatch import tensors

SEEDS, EPOCHS, SLOTS, BUDGET, LONGEST, HELD_OUT = 8, 2, 4, 1024, 768, 120
PLANS = {
    "packed": [{}],
    "padded": [{}, {"fair": True}, {"fair": False}],
}


def documents():
    """Instructions, sums and chat answers, as bytes. Their lengths go with their kind."""
    text = corpora.folder().parent / "text"
    with gzip.open(text / "gsm8k-solutions.jsonl.gz") as sums, gzip.open(text / "preference-pairs.json.gz") as chats:
        others = [f"{one['question']}\n{one['ground_truth']}" for one in map(json.loads, sums)]
        others += [one["chosen"]["value"] for one in json.load(chats)]
    encoded = [torch.tensor(list(one.encode()[:LONGEST])) for one in corpora.instructions() + others if len(one) > 1]
    order = np.random.default_rng(0).permutation(len(encoded))
    return [encoded[at] for at in order[HELD_OUT:]], [encoded[at] for at in order[:HELD_OUT]]


def _loss(model, rows):
    """A step's gradient does not depend on its batches, so each step runs as one flat row."""
    return model(**tensors.concat([{"input_ids": row, "labels": row} for row in rows])).loss


def held_out_loss(steps, train, held_out, seed):
    torch.manual_seed(seed)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 1}
    model = tensors.padding_free(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **shape)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, len(steps))
    for step in steps:
        _loss(model, [train[index] for index in step]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return float(_loss(model, held_out))


def planned(sizes, seed, **options):
    plans = [eb.plan(sizes, BUDGET, ranks=SLOTS, seed=seed, epoch=epoch, **options) for epoch in range(EPOCHS)]
    return [np.concatenate(step) for plan in plans for step in steps_of(plan)], plans[0].stats()


def shuffled(samples, steps, seed):
    rng = np.random.default_rng(seed)
    return [step for _ in range(EPOCHS) for step in np.array_split(rng.permutation(samples), steps)]


def learning_trial():
    yield "steps made by", "steps", "step efficiency", "unfairness", "held-out loss", "above the shuffle's, by seed"
    train, held_out = documents()
    sizes, seeds = [len(row) for row in train], range(SEEDS)
    for layout, choices in PLANS.items():
        steps = planned(sizes, 0, layout=layout)[1].steps
        plain = np.array([held_out_loss(shuffled(len(train), steps, seed), train, held_out, seed) for seed in seeds])
        yield "a plain shuffle", EPOCHS * steps, "", "", f"{plain.mean():.3f}", ""
        for options in choices:
            runs = [planned(sizes, seed, layout=layout, **options) for seed in seeds]
            losses = np.array([held_out_loss(run, train, held_out, seed) for seed, (run, _) in enumerate(runs)])
            stats, gaps = runs[0][1], losses - plain
            yield (
                layout + "".join(f", `{name}={value}`" for name, value in options.items()),
                EPOCHS * steps,
                f"{stats.step_efficiency:.1%}",
                f"{stats.unfairness:.1f}",
                f"{losses.mean():.3f}",
                f"{gaps.mean():+.3f} ({gaps.min():+.3f} to {gaps.max():+.3f})",
            )
