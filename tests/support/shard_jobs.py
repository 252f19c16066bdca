"""Real processes that serve Parquet and tar files, are killed, and come back on other ranks."""

import io
import os
import signal
import tarfile
from functools import partial

import datasets
import lightning
import pyarrow.parquet
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import evenbatch as eb
from evenbatch.integrations import accelerate as for_accelerate
from evenbatch.integrations import lightning as for_lightning
from evenbatch.integrations.transformers import attach
from evenbatch.sampler import Shards

from support.loader_jobs import Recorder
from support.mixed_jobs import Model, collate
from support.stream_jobs import size_of

BOUNDS = [0, 90, 100, 210, 260, 400]
IN_PARQUET, IN_TARS = list(range(400)), list(range(1000, 1150))
OPTIONS = {"budget": 64, "size": lambda row: size_of(row["numbers"]), "window": 8}
STOP = 6


def write_files(folder):
    for number in range(5):
        rows = datasets.Dataset.from_dict({"numbers": range(BOUNDS[number], BOUNDS[number + 1])})
        rows.to_parquet(folder / f"{number}.parquet", batch_size=32)
    for number in range(2):
        with tarfile.open(folder / f"{number}.tar", "w") as archive:
            for sample in IN_TARS[number::2]:
                member = tarfile.TarInfo(f"{sample}.txt")
                member.size = 4
                archive.addfile(member, io.BytesIO(str(sample).encode()))


def _parquet(folder, number):
    return pyarrow.parquet.read_table(folder / f"{number}.parquet").to_pylist()


def _tar(folder, number):
    with tarfile.open(folder / f"{number}.tar") as archive:
        yield from ({"numbers": int(archive.extractfile(member).read())} for member in archive)


def _shards(folder):
    return {"parquet": Shards(partial(_parquet, folder), 5), "tar": Shards(partial(_tar, folder), 2)}


def _files(folder):
    files = sorted(map(str, folder.glob("*.parquet")))
    return datasets.IterableDataset.from_parquet(files, cache_dir=str(folder / "cache"))


def _gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def killed(folder, kill_at):
    """All ranks' samples, those before a resume included. The checkpoint before the kill is two steps old."""
    dist.init_process_group("gloo")
    os.setpgid(0, 0)
    workers = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork"}
    sources = {name: DataLoader(shards, **workers) for name, shards in _shards(folder).items()}
    stream, served = eb.Stream(sources, weights={"parquet": 2, "tar": 1}, **OPTIONS), []
    if (path := folder / "checkpoint.pt").exists():
        served, states = torch.load(path, weights_only=True)
        stream.load_state_dict(states)
    for number, step in enumerate(stream.steps()):
        batches = _gathered([row["numbers"] for row in step.batches[0]] * step.real[0])
        served += [sample for batch in batches for sample in batch]
        if number + 2 == kill_at and (states := _gathered(stream.state_dict())) and stream.rank == 0:
            torch.save((served, states), path)
        if number == kill_at:
            os.killpg(0, signal.SIGKILL)  # this process and its loaders' workers
    errors = []
    for samples, seed in [
        (Shards(lambda number: _parquet(folder, (number + stream.rank) % 5), 5), 0),
        (sources, stream.rank),
    ]:
        try:
            next(eb.Stream(samples, seed=seed, **OPTIONS).steps())
        except ValueError as error:
            errors.append(str(error))
    return served, errors


def _accelerate(dataset, options, folder, resume):
    accelerator, seen = Accelerator(cpu=True), []
    plain = DataLoader(dataset, collate_fn=collate, num_workers=int(resume))
    loader = for_accelerate.prepare(accelerator, plain, **options)
    if resume:
        accelerator.load_state(folder)
    for batch in loader:
        seen.append(batch.tolist() * loader.real)
        if len(seen) == STOP and not resume:
            accelerator.save_state(folder)
            break
    return seen


class _RealOnly(Recorder):
    def training_step(self, batch):
        return super().training_step(batch if self.trainer.train_dataloader.real else batch[:0])


def _lightning(dataset, options, folder, resume):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    ranks = {"accelerator": "cpu", "devices": dist.get_world_size(), "strategy": "ddp"}
    trainer, module = lightning.Trainer(max_epochs=1, max_steps=-1 if resume else STOP, **ranks, **quiet), _RealOnly()
    loader = for_lightning.prepare(trainer, DataLoader(dataset, collate_fn=collate), **options)
    trainer.fit(module, loader, ckpt_path=folder / "last.ckpt" if resume else None)
    trainer.save_checkpoint(folder / "last.ckpt")
    return module.seen


def _trainer(dataset, options, folder, resume):
    """A trainer shows no fillers, and runs on into the next epoch. So this stops well before the end."""
    usual, model = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_steps": STOP}, Model()
    arguments = TrainingArguments(folder, max_steps=STOP * (1 + resume), **usual)
    trainer = Trainer(model, arguments, train_dataset=dataset, data_collator=lambda rows: {"numbers": collate(rows)})
    attach(trainer, **options).train(resume_from_checkpoint=resume and str(folder / f"checkpoint-{STOP}"))
    return model.seen


def in_libraries(folder, resume, only):
    """For each case whose name has `only`, all ranks' samples until the checkpoint, or after it. Or else its error."""
    torch.multiprocessing.set_start_method("fork", force=True)
    Accelerator(cpu=True)
    files = _files(folder).map(dict).filter(lambda row: row["numbers"] >= 0).shuffle(0, buffer_size=30)
    weighted = OPTIONS | {"weights": {"parquet": 2, "tar": 1}}
    cases = {
        "accelerate, files": (_accelerate, files, OPTIONS),
        "accelerate, weighted": (_accelerate, _shards(folder) | {"parquet": _files(folder)}, weighted),
        "accelerate, take": (_accelerate, _files(folder).take(300), OPTIONS),
        "lightning, weighted": (_lightning, _shards(folder), weighted),
        "trainer, files": (_trainer, files, OPTIONS),
        "trainer, shards": (_trainer, _shards(folder)["parquet"], OPTIONS),
    }
    outcomes = {}
    for name, (run, dataset, options) in cases.items():
        if only not in name:
            continue
        try:
            batches = run(dataset, options, folder / name, resume)
            outcomes[name] = [sample for of_rank in _gathered(batches) for batch in of_rank for sample in batch]
        except ValueError as error:
            outcomes[name] = str(error)
    return outcomes
