"""Training under Accelerate, Lightning and torchdata. A sample is its own number."""

import lightning
import numpy as np
import pytest
import torch
from accelerate import Accelerator, ParallelismConfig
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import evenbatch as eb
from evenbatch.integrations import accelerate as for_accelerate
from evenbatch.integrations import lightning as for_lightning

COUNT = 61
SIZES = np.random.default_rng(0).integers(1, 30, COUNT)


def plain(count=COUNT, **options):
    return DataLoader(range(count), batch_size=4, shuffle=True, drop_last=True, **options)


def accelerated(folder):
    """The batches of two epochs, then those after resuming from the fifth, under the same budget and another."""

    def run(budget, resume):
        accelerator, seen = Accelerator(cpu=True, gradient_accumulation_steps=2), []
        loader = for_accelerate.prepare(
            accelerator, plain(num_workers=1, multiprocessing_context="fork"), SIZES, budget
        )
        model, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
        if resume:
            accelerator.load_state(folder)
        for _ in range(loader.epoch, 2):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch[:, None].float()).sum())
                seen.append(batch.tolist())
                assert accelerator.sync_gradients == (len(seen) % 2 == 0)
                if len(seen) == 5 and not resume:
                    accelerator.save_state(folder)
                    accelerator.wait_for_everyone()
        return seen, len(loader)

    (whole, length), same, other = run(60, False), run(60, True)[0], run(40, True)[0]
    return {"whole": whole, "length": length, "served": 4, "same": same, "other": other}


def sharded_twice():
    accelerator = Accelerator(cpu=True)
    accelerator.even_batches = False  # an older Accelerate raises first, and asks for this
    with pytest.raises(RuntimeError, match=r"integrations\.accelerate\.prepare"):
        list(accelerator.prepare(DataLoader(range(COUNT), batch_sampler=eb.BatchSampler(SIZES, 60))))
    loader = for_accelerate.prepare(accelerator, plain(1), [5], 60)
    return [(batch.tolist(), loader.real) for batch in loader]


def accelerated_on_a_mesh():
    """Accelerate builds no mesh on CPUs, so it is given a real one."""
    accelerator = Accelerator(cpu=True)
    accelerator.state.parallelism_config = ParallelismConfig(dp_shard_size=2, tp_size=2)
    accelerator.state.device_mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", "tp"))
    return [batch.tolist() for batch in for_accelerate.prepare(accelerator, plain(), SIZES, 60)]


class Recorder(lightning.LightningModule):
    def __init__(self, fails_at=None):
        super().__init__()
        self.weight, self.seen, self.fails_at = torch.nn.Parameter(torch.zeros(1)), [], fails_at

    def training_step(self, batch):
        if len(self.seen) == self.fails_at:
            raise KeyError
        self.seen.append(batch.tolist())
        return -self.weight.sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)

    def configure_model(self):
        pass


def lit(budget=60, count=COUNT, checkpoint=None, fails_at=None, validate=False, **options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    usual = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 2, "accumulate_grad_batches": 2}
    trainer = lightning.Trainer(**usual | quiet | {"enable_checkpointing": "callbacks" in options} | options)
    loader, module = for_lightning.prepare(trainer, plain(count), SIZES[:count], budget), Recorder(fails_at)
    trainer.fit(module, loader, DataLoader([0, 1]) if validate else None, ckpt_path=checkpoint)
    return module, trainer


def lightning_runs(folder):
    def saver(**options):
        return [lightning.pytorch.callbacks.ModelCheckpoint(folder, save_top_k=-1, **options)]

    module, trainer = lit(callbacks=saver(filename="{step}", every_n_train_steps=1))
    whole, length = module.seen, trainer.num_training_batches
    assert trainer.estimated_stepping_batches == trainer.global_step == length

    def rest(name, **options):
        return lit(checkpoint=folder / f"{name}.ckpt", **options)[0].seen

    assert rest(f"step={length // 2}") == whole[length:]
    assert rest(f"step={length // 2 + 1}") == whole[length + 2 :]
    assert rest("step=2", max_steps=length) == whole[4:]
    assert rest(f"step={length // 2}", max_steps=length) == whole[length:]
    lit(callbacks=saver(filename="end-{epoch}"))
    assert rest("end-epoch=0") == whole[length:]
    lit(callbacks=saver(filename="val-{step}"), validate=True, val_check_interval=4)
    assert rest("val-step=2", validate=True, val_check_interval=4) == whole[4:]
    with pytest.raises(KeyError):
        lit(fails_at=5, callbacks=[lightning.pytorch.callbacks.OnExceptionCheckpoint(folder, "failed")])
    assert rest("failed") == whole[4:]
    assert lit(count=3)[0].weight.item() == pytest.approx(2)  # the filler adds nothing to either epoch's mean
    return {"whole": whole, "length": length, "served": 4, "same": rest("step=2"), "other": rest("step=2", budget=40)}


def lightning_on_a_mesh():
    strategy = lightning.pytorch.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
    return lit(devices=4, strategy=strategy, max_epochs=1)[0].seen


def stateful():
    def run(budget, saved):
        sampler, seen = eb.BatchSampler(SIZES, budget), []
        loader = StatefulDataLoader(range(COUNT), batch_sampler=sampler, num_workers=2, multiprocessing_context="fork")
        if saved:
            loader.load_state_dict(saved)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            for batch in loader:
                seen.append(batch.tolist())
                saved = saved or (loader.state_dict() if len(seen) == 3 else None)
        return seen, len(loader), saved

    whole, length, saved = run(60, None)
    return {"whole": whole, "length": length, "served": 3, "same": run(60, saved)[0], "other": run(40, saved)[0]}
