"""Mixtures and streams under transformers, Accelerate and Lightning. Each job returns what it trained on."""

import datasets
import lightning
import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainingArguments

from evenbatch.integrations import accelerate as for_accelerate
from evenbatch.integrations import lightning as for_lightning
from evenbatch.integrations.transformers import attach

from support.loader_jobs import Recorder
from support.stream_jobs import size_of

COUNT, STEPS, STOP = 120, 16, 3
SIZES = {"a": [size_of(number) for number in range(80)], "b": [size_of(number) for number in range(80, COUNT)]}
WEIGHTS = {"a": 1, "b": 3}


class Numbers(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return ({"numbers": number} for number in self.numbers)


def collate(rows):
    return torch.tensor([row["numbers"] for row in rows])


def _case(kind):
    rows = [{"numbers": number} for number in range(COUNT)]
    if kind == "mixture":
        return rows, {"sizes": SIZES, "weights": WEIGHTS, "steps": STEPS}
    dataset = Numbers(range(COUNT)) if kind == "plain" else datasets.Dataset.from_list(rows).to_iterable_dataset(2)
    return dataset, {"size": lambda row: size_of(row["numbers"]), "window": 4}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, numbers):
        if self.training:
            self.seen.append(numbers.tolist())
        return {"loss": self.weight.sum()}


def _trainer(kind, folder, resume):
    (dataset, options), model = _case(kind), Model()
    usual = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "gradient_accumulation_steps": 2}
    arguments = TrainingArguments(folder, max_steps=STEPS, save_steps=STOP, **usual)
    trainer = Trainer(model, arguments, train_dataset=dataset, data_collator=lambda rows: {"numbers": collate(rows)})
    attach(trainer, 64, seed=0, **options).train(resume_from_checkpoint=resume and str(folder / f"checkpoint-{STOP}"))
    return model.seen


def _accelerate(kind, folder, resume):
    (dataset, options), accelerator, seen = _case(kind), Accelerator(cpu=True, gradient_accumulation_steps=2), []
    plain = DataLoader(dataset, collate_fn=collate, num_workers=int(kind == "plain"))
    loader = for_accelerate.prepare(accelerator, plain, budget=64, empty="filler", **options)
    if resume:
        accelerator.load_state(folder)
    for batch in loader:
        seen.append(batch.tolist() * loader.real)
        if len(seen) == 2 * STOP and not resume:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
    return seen


def _lightning(kind, folder, resume):
    (dataset, options), module = _case(kind), Recorder()
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=STOP)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    usual = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2, **quiet}
    trainer = lightning.Trainer(max_steps=STEPS, callbacks=[saver], **usual)
    loader = for_lightning.prepare(trainer, DataLoader(dataset, collate_fn=collate), budget=64, **options)
    trainer.fit(module, loader, ckpt_path=resume and folder / f"step={STOP}.ckpt")
    return module.seen


def everywhere(folder):
    """For each library and kind of data, the whole run and the rest after a resume."""
    torch.multiprocessing.set_start_method("fork", force=True)
    found = {}
    for run in (_trainer, _accelerate, _lightning):
        for kind in ("mixture", "plain", "datasets"):
            name = f"{run.__name__[1:]}-{kind}"
            found[name] = [run(kind, folder / name, resume) for resume in (None, True)]

    accelerator = Accelerator(cpu=True)
    own = DataLoader(
        Numbers(range(accelerator.process_index * 60, 60 + accelerator.process_index * 9)), collate_fn=collate
    )
    options = {"budget": 64, "empty": "filler", **_case("plain")[1]}
    with pytest.raises(ValueError, match="sharded=True"):
        list(for_accelerate.prepare(accelerator, own, **options))
    loader = for_accelerate.prepare(accelerator, own, sharded=True, **options)
    return found | {"sharded": [number for batch in loader if loader.real for number in batch.tolist()]}
