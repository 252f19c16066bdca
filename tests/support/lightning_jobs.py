"""Runs under Lightning that are stopped and resumed. A sample is its own number."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

import datasets
import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import Callback
from torch.utils.data import DataLoader, IterableDataset

from evenbatch.integrations.lightning import prepare

COUNT = 24
SIZES = np.random.default_rng(0).integers(1, 30, COUNT)
QUIET = {"accelerator": "cpu"} | dict.fromkeys(
    ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
)


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(COUNT))


def numbers_of(rows):
    return torch.tensor([row["number"] for row in rows])


def loader_of(kind, trainer, budget=60):
    if kind == "epoch":
        return prepare(trainer, DataLoader(range(COUNT)), SIZES, budget)
    if kind == "mixture":
        return prepare(trainer, DataLoader(range(COUNT)), {"a": SIZES[:9], "b": SIZES[9:]}, budget, window=3)
    if kind == "stream":
        return prepare(trainer, DataLoader(Numbers()), SIZES.__getitem__, budget, window=4)
    rows = datasets.Dataset.from_dict({"number": range(COUNT)}).to_iterable_dataset(4).shuffle(0, buffer_size=5)
    return prepare(trainer, DataLoader(rows, collate_fn=numbers_of), lambda _: 20, budget, window=2)


@dataclass(frozen=True)
class Case:
    kind: str
    settings: dict = field(default_factory=dict)
    validates: bool = False
    estimates: bool = False  # its steps, for a schedule


class Module(lightning.LightningModule):
    """It learns the mean of the numbers, so its weight depends on every batch, on their order and on their weights."""

    def __init__(self, case):
        super().__init__()
        self.case, self.weight, self.seen = case, torch.nn.Parameter(torch.zeros(())), []

    def train_dataloader(self):
        return loader_of(self.case.kind, self.trainer)

    def training_step(self, batch):
        self.seen.append((self.current_epoch, self.global_step, batch.tolist()))
        return ((batch - self.weight) ** 2).mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        if self.case.estimates:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.5)


class SaveEverywhere(Callback):
    """At every hook at which Lightning's own callbacks save, and inside steps too, as after an exception."""

    def __init__(self, folder):
        self.folder, self.saved = Path(folder), []

    def save(self, trainer, *_):
        if not trainer.sanity_checking:
            self.saved.append((path := self.folder / f"{len(self.saved)}.ckpt", trainer.global_step))
            trainer.save_checkpoint(path)

    on_train_batch_start = on_train_batch_end = on_validation_end = on_train_epoch_end = on_train_end = save


def fit(case, folder, checkpoint=None):
    """What was trained on, the last weight, and each checkpoint with its step."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    module, saver = Module(case), SaveEverywhere(folder)
    trainer = lightning.Trainer(callbacks=[saver], **QUIET | {"num_sanity_val_steps": 1} | case.settings)
    trainer.fit(module, val_dataloaders=DataLoader([0, 1]) if case.validates else None, ckpt_path=checkpoint)
    return module.seen, module.weight.item(), saver.saved


def check_chains(case, folder, chains, seed=0):
    """Each chain resumes three times, each time from any checkpoint of the run before, which `max_steps` may stop."""
    rng = np.random.default_rng(seed)
    whole, weight, from_whole = fit(case, folder / "whole")
    last_step = whole[-1][1] + 1
    starts = from_whole if chains is None else [from_whole[n] for n in rng.choice(len(from_whole), chains)]
    for chain, (checkpoint, step) in enumerate(starts):
        for link in range(3):
            stop = int(rng.integers(step + 1, last_step + 1)) if link < 2 and step < last_step else last_step
            stops = stop < last_step and rng.random() < 0.5
            shorter = replace(case, settings=case.settings | {"max_steps": stop})
            seen, last_weight, saved = fit(shorter if stops else case, folder / f"{chain}-{link}", checkpoint)
            expected = [batch for batch in whole if step <= batch[1] < (stop if stops else last_step)]
            assert seen == expected, (case, checkpoint, seen, expected)
            assert stops or last_weight == weight, (case, checkpoint)
            if not saved:
                break
            checkpoint, step = saved[-1 - rng.integers(2)] if stops else saved[rng.integers(min(len(saved), 12))]
    return whole


def cases():
    for kind in ("epoch", "mixture", "stream", "shuffled"):
        for length in ({"max_epochs": 3}, {"max_steps": 11}):
            for limit in ({}, {"limit_train_batches": 4}, {"limit_train_batches": 3}):
                for accumulate in (1, 2):
                    if kind != "mixture" or "max_steps" in length:
                        yield Case(kind, length | limit | {"accumulate_grad_batches": accumulate})


def with_extras(case, rng):
    extras = {"reload_dataloaders_every_n_epochs": int(rng.random() < 0.3)}
    if (validates := rng.random() < 0.5) and rng.random() < 0.5:
        extras["val_check_interval"] = 3
    return Case(case.kind, case.settings | extras, validates, estimates=rng.random() < 0.3)


def chains_on_two_ranks(folder, chosen, chains):
    on_two = {"devices": 2, "strategy": "ddp"}
    return [
        check_chains(replace(case, settings=case.settings | on_two), folder / str(number), chains, number)
        for number, case in enumerate(chosen)
    ]
