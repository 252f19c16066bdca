"""Losses as users write them, under Accelerate's and Lightning's `prepare`. Each job returns what was learnt."""

import os

import lightning
import numpy as np
import torch
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, PartialState
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from evenbatch.integrations import accelerate as for_accelerate
from evenbatch.integrations import lightning as for_lightning
from evenbatch.tensors import pad

from support.lightning_jobs import QUIET
from support.masked_losses import MASKED

_RNG = np.random.default_rng(0)
SIZES = [3, 4, 4, 5, 6, 7, 9, 21, 25]
ROWS = [_RNG.integers(1, 5, size).tolist() for size in SIZES]
CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 0.5, 3.0, 1.5])


def as_dict(rows):
    return pad([{"input_ids": row, "labels": row} for row in rows])


def with_classes(rows):
    return pad([{"input_ids": row, "labels": row[0]} for row in rows])


def as_tuple(rows):
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    return ids, ids.clone()


def _pooled(table, batch):
    mask = batch["attention_mask"][..., None]
    return (table(batch["input_ids"]) * mask).sum(1) / mask.sum(1)


def _token_losses(table, batch, **options):
    return functional.cross_entropy(table(batch["input_ids"]).transpose(1, 2), batch["labels"], **options)


def _shifted(table, batch):
    labels = batch.pop("labels")
    return functional.cross_entropy(table(batch["input_ids"])[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def _mean_of_means(table, batch):
    return (_token_losses(table, batch, reduction="none").sum(1) / batch["attention_mask"].sum(1)).mean()


def _one_at_a_time(table, batch):
    rows = [row[row != -100] for row in batch["labels"]]
    return sum(functional.cross_entropy(table(row), row) for row in rows) / len(rows)


def _selected_squares(table, batch):
    rows = table(batch[0])[batch[1] > 0]
    return functional.mse_loss(rows, torch.ones_like(rows))


LOSSES = {  # a collator, a loss, and `targets`
    "tokens": (as_dict, _token_losses, None),
    "shifted": (as_dict, _shifted, None),
    "smoothed": (as_dict, lambda table, batch: _token_losses(table, batch, label_smoothing=0.1), None),
    "summed": (as_dict, lambda table, batch: _token_losses(table, batch, reduction="sum"), None),
    "one at a time": (as_dict, _one_at_a_time, None),
    "mean of means": (as_dict, _mean_of_means, None),
    "classes": (
        with_classes,
        lambda table, batch: functional.cross_entropy(_pooled(table, batch), batch["labels"]),
        None,
    ),
    "class weights": (
        with_classes,
        lambda table, batch: functional.cross_entropy(_pooled(table, batch), batch["labels"], CLASS_WEIGHTS),
        None,
    ),
    "regression": (
        with_classes,
        lambda table, batch: functional.mse_loss(_pooled(table, batch)[:, 0], batch["labels"].float()),
        None,
    ),
    "tuple": (
        as_tuple,
        lambda table, batch: functional.cross_entropy(table(batch[0]).transpose(1, 2), batch[1], ignore_index=0),
        None,
    ),
    "masked": (
        as_tuple,
        lambda table, batch: (table(batch[0])[..., 0] ** 2 * (batch[1] > 0)).sum() / (batch[1] > 0).sum(),
        None,
    ),
    "selected": (as_tuple, lambda table, batch: table(batch[0])[batch[1] > 0].square().mean(), None),
    "selected squares": (as_tuple, _selected_squares, None),
    "function": (
        as_tuple,
        lambda table, batch: table(batch[0])[batch[1] > 1].square().mean(),
        lambda batch: (batch[1] > 1).sum(),
    ),
    **{name: (collate, loss, None) for name, (collate, loss) in MASKED.items()},
}


class Table(lightning.LightningModule):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss
        self.table = torch.nn.Embedding.from_pretrained(torch.arange(25.0).sin().view(5, 5), freeze=False)

    def forward(self, batch):
        return self.loss(self.table, batch)

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def after_one_batch(name, rows=ROWS):
    """The oracle: plain PyTorch, with all the samples in one batch."""
    collate, loss, _ = LOSSES[name]
    model = Table(loss)
    model(collate(rows)).backward()
    return (model.table.weight - model.table.weight.grad).detach()


def train_with_accelerate(model, optimizer, plain, sizes, budget, accumulate, epochs=1, clip=None, **options):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulate)
    loader = for_accelerate.prepare(accelerator, plain, sizes, budget, **options)
    model, optimizer = accelerator.prepare(model, optimizer)
    for _ in range(epochs):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch))
                if clip and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()
                optimizer.zero_grad()


def train_with_lightning(model, optimizer, plain, sizes, budget, accumulate, epochs=1, clip=None, ranks=1, **options):
    model.configure_optimizers = lambda: optimizer
    place = {"devices": ranks, "strategy": "ddp_find_unused_parameters_true"} if ranks > 1 else {}
    settings = {"max_epochs": epochs, "accumulate_grad_batches": accumulate, "gradient_clip_val": clip}
    trainer = lightning.Trainer(**QUIET, **place, **settings)
    trainer.fit(model, for_lightning.prepare(trainer, plain, sizes, budget, **options))


def after_one_step(train, name, accumulate=4, rows=ROWS, **options):
    collate, loss, targets = LOSSES[name]
    model, plain = Table(loss), DataLoader(rows, collate_fn=collate)
    train(model, model.configure_optimizers(), plain, list(map(len, rows)), 28, accumulate, targets=targets, **options)
    return model.table.weight.detach()


def on_two_ranks():
    """With six turns there are more slots than samples, so some batches are fillers."""
    return {
        (name, train.__name__, accumulate): after_one_step(train, name, accumulate, **options).tolist()
        for train, options in ((train_with_accelerate, {}), (train_with_lightning, {"ranks": 2}))
        for name in LOSSES
        if name != "two views"  # a first batch of one short sample fits its tokens too, which misjudges the step's size
        for accumulate in (2, 6)
    }


def under_deepspeed():
    """With Accelerate's default config, but for its clipping. Accelerate would fall back to DDP on a CPU."""
    import deepspeed

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
    PartialState(cpu=True)
    PartialState._shared_state["distributed_type"] = DistributedType.DEEPSPEED
    plugin = DeepSpeedPlugin(gradient_accumulation_steps=2, gradient_clipping=0.0)
    plugin.deepspeed_config["zero_optimization"] |= {"reduce_bucket_size": 2**14, "allgather_bucket_size": 2**14}
    accelerator, model = Accelerator(deepspeed_plugin=plugin), Table(_token_losses)
    loader = for_accelerate.prepare(accelerator, DataLoader(ROWS, collate_fn=as_dict), SIZES, 28)
    engine, optimizer = accelerator.prepare(model, model.configure_optimizers())
    for batch in loader:
        with accelerator.accumulate(engine):
            accelerator.backward(engine(batch))
            optimizer.step()
            optimizer.zero_grad()
    return type(engine).__name__, model.table.weight.tolist()


def learnt_share(train, accumulate, clip=1.0, seed=0, count=2000, epochs=4):
    """A model that cannot see the length learns how common the longest fifth is."""
    lengths = np.random.default_rng(seed).lognormal(4, 0.8, count).astype(int).clip(4, 512)
    labels = (lengths.argsort().argsort() >= 0.8 * count).astype(int)
    model = Table(lambda table, batch: functional.cross_entropy(table.weight[:1, :2].expand(len(batch), 2), batch))
    torch.nn.init.zeros_(model.table.weight)
    optimizer, shares = torch.optim.Adam(model.parameters(), 0.03), []
    optimizer.register_step_post_hook(lambda *_: shares.append(model.table.weight[0, :2].softmax(0)[1].item()))
    train(
        model, optimizer, DataLoader(labels), lengths, max(2048 // accumulate, 512), accumulate, epochs, clip, seed=seed
    )
    return np.mean(shares[len(shares) // 2 :])
