"""Other trainers with and without a plan, and how well a cost predicts. Each function yields a heading, then rows.

Run as a script, by torchrun, it trains each way.
"""

import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import corpora
import numpy as np
import torch
import transformers
from clock import timed
from ranks import on_two_ranks
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import DistributedLengthGroupedSampler

import evenbatch as eb
from evenbatch.tensors import concat, pad, padding_free
from evenbatch.training import calibrate

EPOCHS = 2
TOKENIZER, BATCH_SIZE, CONTEXT, VOCABULARY = "distilbert/distilgpt2", 8, 1024, 2048


def _dataset():
    rows = transformers.AutoTokenizer.from_pretrained(TOKENIZER)(corpora.instructions())["input_ids"]
    return [{"input_ids": (ids := [token % VOCABULARY for token in row[:CONTEXT]]), "labels": ids} for row in rows]


def _model():
    shape = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 3, "num_attention_heads": 3}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **shape))


def calibration():
    yield "distilgpt2, forward and backward", "batches", "median error", "largest error", "the clock's own"
    dataset = _dataset()
    model = padding_free(transformers.AutoModelForCausalLM.from_pretrained(TOKENIZER))
    sizes = np.array([len(sample["input_ids"]) for sample in dataset])
    for layout, collate in (("padded", pad), ("packed", concat)):

        def step(indices, collate=collate):
            model(**collate([dataset[index] for index in indices])).loss.backward()

        plan = eb.plan(sizes, CONTEXT, layout=layout)
        batches = [plan.batch(number, 0) for number in range(8)]
        jobs = [partial(step, batch) for batch in batches]
        before, cost = timed(*jobs, rounds=2).min(axis=1), calibrate(step, sizes, CONTEXT)
        after = timed(*jobs, rounds=2).min(axis=1)  # a cost predicts a machine at rest
        seconds, noise = np.minimum(before, after), abs(before / after - 1).max()
        padded = [len(batch) * cost(sizes[batch].max()) for batch in batches]
        errors = abs((padded if layout == "padded" else [cost(sizes[batch]).sum() for batch in batches]) / seconds - 1)
        yield layout, len(batches), f"{np.median(errors):.1%}", f"{errors.max():.1%}", f"{noise:.1%}"


def libraries():
    yield "library", "batches", "steps", "useful tokens a second", "evenbatch ÷ this"
    with tempfile.TemporaryDirectory() as folder:
        on_two_ranks(__file__, folder)
        for library, rows in json.loads(Path(folder, "rows.json").read_text()).items():
            for name, (steps, speed) in rows.items():
                ratio = "" if name == "evenbatch" else f"{rows['evenbatch'][1] / speed:.2f} ×"
                yield library, name, steps, f"{speed:,.0f}", ratio


def _trainer(dataset, folder, plan=None, sft=False, **options):
    import datasets
    import trl

    from evenbatch.integrations.transformers import attach

    options |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "num_train_epochs": EPOCHS}
    options = {"per_device_train_batch_size": BATCH_SIZE, **options}
    if sft:
        config = trl.SFTConfig(folder, gradient_checkpointing=False, max_length=CONTEXT, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER, pad_token="!", eos_token='"')
        trainer = trl.SFTTrainer(_model(), config, None, datasets.Dataset.from_list(dataset), None, tokenizer)
    else:
        trainer = transformers.Trainer(_model(), transformers.TrainingArguments(folder, **options), pad, dataset)
    result = (attach(trainer, **plan) if plan else trainer).train()
    return result.global_step, result.metrics["train_runtime"]


def _loop(loader, model, sampler=None):
    optimizer, start = torch.optim.AdamW(model.parameters(), fused=True), time.perf_counter()
    for epoch in range(EPOCHS):
        if sampler is not None:
            sampler.set_epoch(epoch)
        for batch in loader:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return EPOCHS * len(loader), time.perf_counter() - start


def _accelerate(dataset, sizes, budget, how):
    from accelerate import Accelerator

    from evenbatch.integrations.accelerate import prepare

    accelerator = Accelerator(cpu=True)
    grouped = transformers.trainer_pt_utils.LengthGroupedSampler(BATCH_SIZE, lengths=sizes)
    loader = DataLoader(
        dataset, BATCH_SIZE, collate_fn=pad, **{"sampler": grouped} if how == "length-grouped" else {"shuffle": True}
    )
    loader = prepare(accelerator, loader, sizes, budget) if how == "evenbatch" else accelerator.prepare(loader)
    return _loop(loader, accelerator.prepare(_model()))


def _lightning(dataset, sizes, budget, how):
    import lightning

    from evenbatch.integrations.lightning import prepare

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    module, quiet = Module(), dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    module.model, trainer = (
        _model(),
        lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=EPOCHS, **quiet),
    )
    grouped = DistributedLengthGroupedSampler(BATCH_SIZE, lengths=sizes)
    loader = DataLoader(
        dataset, BATCH_SIZE, collate_fn=pad, **{"sampler": grouped} if how == "length-grouped" else {"shuffle": True}
    )
    start = time.perf_counter()
    trainer.fit(module, prepare(trainer, loader, sizes, budget) if how == "evenbatch" else loader)
    return trainer.global_step, time.perf_counter() - start


def _torchdata(dataset, sizes, budget, how):
    from torchdata.stateful_dataloader import StatefulDataLoader, sampler

    order = {
        "default": {"batch_size": BATCH_SIZE, "sampler": sampler.StatefulDistributedSampler(dataset)},
        "length-grouped": {
            "batch_size": BATCH_SIZE,
            "sampler": DistributedLengthGroupedSampler(BATCH_SIZE, lengths=sizes),
        },
        "evenbatch": {"batch_sampler": eb.BatchSampler(sizes, budget)},
    }
    loader, own = StatefulDataLoader(dataset, collate_fn=pad, **order[how]), [*order[how].values()][-1]
    return _loop(loader, torch.nn.parallel.DistributedDataParallel(_model()), own)


def _epochs(folder):
    dataset = _dataset()
    sizes = [len(sample["input_ids"]) for sample in dataset]
    budget, trainer = max(CONTEXT, round(BATCH_SIZE * np.mean(sizes))), partial(_trainer, dataset, folder)
    packed, usual = {"budget": budget, "layout": "packed"}, ("evenbatch", "default", "length-grouped")
    jobs = {
        "`Trainer`": {
            "evenbatch": partial(trainer, packed),
            "evenbatch, padded": partial(trainer, {"budget": budget}),
            "default": trainer,
            "length-grouped": partial(trainer, train_sampling_strategy="group_by_length"),
            "batch-rebalanced": partial(trainer, train_sampling_strategy="batch_rebalance"),
        },
        "`SFTTrainer`": {
            "evenbatch": partial(trainer, packed, sft=True),
            "default": partial(trainer, sft=True),
            "`packing=True`": partial(trainer, sft=True, packing=True, per_device_train_batch_size=1),
        },
        **{
            library: {how: partial(job, dataset, sizes, budget, how) for how in usual}
            for library, job in (("Accelerate", _accelerate), ("torchdata", _torchdata), ("Lightning", _lightning))
        },
    }
    trainer(packed, max_steps=3)  # so that the first to be timed does not pay for starting up
    rows = {library: {name: job() for name, job in ways.items()} for library, ways in jobs.items()}
    speeds = {
        library: {name: (steps, EPOCHS * sum(sizes) / seconds) for name, (steps, seconds) in ways.items()}
        for library, ways in rows.items()
    }
    if torch.distributed.get_rank() == 0:
        Path(folder, "rows.json").write_text(json.dumps(speeds))


if __name__ == "__main__":
    _epochs(sys.argv[1])
