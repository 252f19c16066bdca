from itertools import islice

import numpy as np
import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from torch.utils import data

import evenbatch as eb
from evenbatch.integrations import accelerate, lightning

from support import loader_jobs
from support.launch import on_ranks
from support.lightning_jobs import Numbers

EVERY = list(range(loader_jobs.COUNT))


def served(*shares):
    return sorted(number for share in shares for batch in share for number in batch)


@pytest.mark.parametrize("job", [loader_jobs.accelerated, loader_jobs.lightning_runs, loader_jobs.stateful])
def test_two_ranks_serve_each_sample_once_an_epoch_and_resume_inside_one(job, tmp_path):
    ranks = on_ranks(2, job, *[tmp_path] * (job is not loader_jobs.stateful))
    assert all(isinstance(rank, dict) for rank in ranks), ranks
    length, done = ranks[0]["length"], ranks[0]["served"]
    for rank in ranks:
        assert len(rank["whole"]) == 2 * length
        assert rank["whole"][:length] != rank["whole"][length:]
        assert rank["same"] == rank["whole"][done:]
    assert (
        served(*(rank["whole"][:length] for rank in ranks))
        == served(*(rank["whole"][length:] for rank in ranks))
        == EVERY
    )
    assert served(*(rank["whole"][:done] + rank["other"] for rank in ranks)) == sorted(EVERY * 2)


@pytest.mark.parametrize("job", [loader_jobs.accelerated_on_a_mesh, loader_jobs.lightning_on_a_mesh])
def test_tensor_parallel_peers_get_the_same_batches(job):
    first, its_peer, second, other_peer = on_ranks(4, job)
    assert (first, second) == (its_peer, other_peer)
    assert served(first, second) == EVERY


def test_sharding_twice_raises_and_a_filler_is_marked():
    assert sorted(on_ranks(2, loader_jobs.sharded_twice)) == [[([0], False)], [([0], True)]]


@pytest.mark.parametrize(
    ("loader", "options", "words"),
    [
        (data.DataLoader(EVERY, sampler=data.WeightedRandomSampler(loader_jobs.SIZES, 9)), {}, "WeightedRandomSampler"),
        (data.DataLoader(EVERY, sampler=data.RandomSampler(EVERY, num_samples=9)), {}, "RandomSampler"),
        (data.DataLoader(EVERY, batch_size=None), {}, "its own way"),
        (data.DataLoader(data.ChainDataset([])), {}, "no list of sizes"),
        (data.DataLoader(EVERY[1:]), {}, "61 sizes for 60 samples"),
        (data.DataLoader(EVERY), {"accumulate": 2}, "the accelerator's is 1"),
        (data.DataLoader(EVERY), {"context_parallel": 2, "layout": "packed"}, "changes the model too"),
        (data.DataLoader(EVERY), {"max_passes": 2}, "max_passes needs the sources"),
        (EVERY, {}, "plain DataLoader"),
    ],
)
def test_a_set_up_that_would_lose_or_repeat_data_is_refused(loader, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        accelerate.prepare(Accelerator(cpu=True), loader, loader_jobs.SIZES, 60, **options)


def test_skipping_batches_after_a_load_is_refused():
    with pytest.raises(RuntimeError, match="Remove skip_first_batches"):
        skip_first_batches(accelerate.prepare(Accelerator(cpu=True), loader_jobs.plain(), loader_jobs.SIZES, 60), 2)


@pytest.mark.filterwarnings("ignore")
def test_lightning_sets_a_plain_samplers_epoch_and_its_checkpoint_cannot_resume_a_plan(tmp_path):
    saver = loader_jobs.lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1
    )
    trainer = loader_jobs.lightning.Trainer(accelerator="cpu", max_epochs=2, logger=False, callbacks=[saver])
    trainer.fit(
        module := loader_jobs.Recorder(), data.DataLoader(EVERY, batch_sampler=eb.BatchSampler(loader_jobs.SIZES, 60))
    )
    assert module.seen == [batch for epoch in (0, 1) for batch in eb.BatchSampler(loader_jobs.SIZES, 60, epoch=epoch)]
    with pytest.raises(ValueError, match="followed no plan"):
        loader_jobs.lit(checkpoint=tmp_path / "step=2.ckpt", devices=1, strategy="auto")


@pytest.mark.filterwarnings("ignore")
def test_lightning_takes_the_loader_from_its_hook_and_refuses_it_beside_another(tmp_path):
    class Hooked(loader_jobs.Recorder):
        def train_dataloader(self):
            return lightning.prepare(self.trainer, loader_jobs.plain(), loader_jobs.SIZES, 60)

    options = {"accelerator": "cpu", "max_epochs": 2, "logger": False, "enable_checkpointing": False}
    trainer = loader_jobs.lightning.Trainer(reload_dataloaders_every_n_epochs=1, **options)
    trainer.fit(module := Hooked())
    assert module.seen == [batch for epoch in (0, 1) for batch in eb.BatchSampler(loader_jobs.SIZES, 60, epoch=epoch)]
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert (
        torch.load(tmp_path / "a.ckpt", weights_only=True)["loops"]["fit_loop"]["state_dict"]["combined_loader"][0][
            "epoch"
        ]
        == 1
    )
    trainer = loader_jobs.lightning.Trainer(**options)
    with pytest.raises(ValueError, match="ConcatDataset"):
        trainer.fit(
            loader_jobs.Recorder(),
            [lightning.prepare(trainer, loader_jobs.plain(), loader_jobs.SIZES, 60), loader_jobs.plain()],
        )


def loader_of(kind):
    accelerator = Accelerator(cpu=True)
    if kind == "stream":
        return accelerate.prepare(accelerator, data.DataLoader(Numbers()), lambda _: 20, 60)
    if kind == "mixture":
        return accelerate.prepare(accelerator, loader_jobs.plain(), {"all": loader_jobs.SIZES}, 60, steps=9)
    return accelerate.prepare(accelerator, loader_jobs.plain(), loader_jobs.SIZES, 60)


def taken(loader, count=None):
    return [batch.tolist() for batch in islice(loader, count)]


@pytest.mark.parametrize("kind", ["epoch", "mixture", "stream"])
def test_a_peek_moves_nothing_and_a_loop_that_is_left_early_is_not_served_again(kind):
    whole, loader, resumed = taken(loader_of(kind)), loader_of(kind), loader_of(kind)
    assert taken(loader, 1) == taken(loader, 1) == whole[:1]
    assert taken(loader, 3) == whole[:3]
    resumed.load_state_dict(loader.state_dict())
    assert taken(resumed) == whole[3:]
    assert taken(loader) == (list(eb.BatchSampler(loader_jobs.SIZES, 60, epoch=1)) if kind == "epoch" else whole[3:])


def test_a_batch_that_fails_to_load_is_read_again_by_the_next_loop():
    def collate(numbers):
        if len(seen) == 2 and failures:
            raise failures.pop()
        return torch.tensor(numbers)

    failures, seen = [OSError("The disk is busy.")], []
    loader = accelerate.prepare(Accelerator(cpu=True), loader_jobs.plain(collate_fn=collate), loader_jobs.SIZES, 60)
    with pytest.raises(OSError, match="busy"):
        seen.extend(batch.tolist() for batch in loader)
    assert served(seen, taken(loader)) == EVERY


@pytest.mark.filterwarnings("ignore")
def test_a_step_budget_sets_each_librarys_accumulation():
    options = {"step_budget": 150, "layout": "packed"}
    planned = list(eb.BatchSampler(loader_jobs.SIZES, 60, **options))
    accelerator, module = Accelerator(cpu=True), loader_jobs.Recorder()
    assert taken(accelerate.prepare(accelerator, loader_jobs.plain(), loader_jobs.SIZES, 60, **options)) == planned
    assert accelerator.gradient_accumulation_steps == 3
    accelerator.gradient_accumulation_steps = 1  # all accelerators of a process share it

    trainer = loader_jobs.lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(module, lightning.prepare(trainer, loader_jobs.plain(), loader_jobs.SIZES, 60, **options))
    assert module.seen == planned
    assert trainer.global_step == trainer.estimated_stepping_batches == len(planned) / 3


def test_buckets_reach_the_plan_and_a_mixture_or_a_stream_refuses_them():
    def prepared(loader, sizes, **options):
        return accelerate.prepare(Accelerator(cpu=True), loader, sizes, 60, buckets=np.arange(61) % 3, **options)

    batches = taken(prepared(loader_jobs.plain(), loader_jobs.SIZES))
    assert served(batches) == EVERY and {len({number % 3 for number in batch}) for batch in batches} == {1}
    with pytest.raises(ValueError, match="buckets is for one dataset"):
        prepared(loader_jobs.plain(), {"all": loader_jobs.SIZES}, steps=9)
    with pytest.raises(ValueError, match="buckets needs the sizes beforehand"):
        prepared(data.DataLoader(Numbers()), lambda _: 20)
