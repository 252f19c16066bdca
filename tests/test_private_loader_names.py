"""Each private name of a loader's or a training loop's library that evenbatch uses is still there, with its meaning."""

import sys

import datasets
import lightning
import pytest
import torch
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from evenbatch._support import private_accelerate, private_dataloader, private_datasets, private_lightning

from support.loader_jobs import Recorder


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_loaders_iterator_tells_its_dataset_and_what_its_workers_hold(kind):
    loader = kind(range(9), batch_sampler=[[number] for number in range(9)], num_workers=1, prefetch_factor=3)
    next(iterator := iter(loader))
    prefetching = private_dataloader.Prefetching(iterator)
    assert private_dataloader.is_loader_iterator(iterator) and (prefetching.batches, prefetching.is_countable) == (
        3,
        True,
    )
    assert private_dataloader.dataset_indexed_by(iterator, loader.batch_sampler) == range(9)


def test_accelerate_tells_what_it_has_prepared():
    class Batches:
        batch_size = 1

        def __iter__(self):
            return iter([[private_accelerate.shards_taken_by(sys._getframe(1))]] * 2)

    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), DataLoader([0]))
    assert private_accelerate.prepared_models(accelerator) == [model]
    assert private_accelerate.prepared_optimizers(accelerator) == [optimizer]
    assert private_accelerate.is_prepared(loader)
    assert next(iter(BatchSamplerShard(Batches(), num_processes=2))) == [2]


def test_a_datasets_stream_tells_its_split_and_its_shuffles():
    rows = datasets.Dataset.from_dict({"id": range(8)}).to_iterable_dataset(2)
    split = split_dataset_by_node(rows, 1, 2)
    assert [private_datasets.split_of(stream) for stream in (rows, split)] == [None, (1, 2)]
    assert list(private_datasets.first_before_split(split, 2)) == [{"id": 0}, {"id": 1}]
    states = [private_datasets.shuffle_states(rows.shuffle(seed).map(dict)) for seed in (0, 0, 1)]
    assert states[0] == states[1] != states[2] and not private_datasets.shuffle_states(rows)


def test_a_datasets_stream_tells_whether_its_files_can_be_read_apart():
    table = datasets.Dataset.from_dict({"id": range(8), "other": range(8)})
    rows = table.to_iterable_dataset(2)
    apart = [rows, rows.map(dict).filter(bool).shuffle(0).select_columns("id").with_format("torch")]
    together = [rows.take(3), rows.skip(3), datasets.interleave_datasets([rows, rows]), rows.repeat(2)]
    together += [rows.map(lambda row, index: row, with_indices=True), split_dataset_by_node(rows, 0, 2)]
    together += [datasets.IterableDataset.from_generator(table.to_list)]
    assert all(map(private_datasets.reads_files_apart, apart))
    assert not any(map(private_datasets.reads_files_apart, together))
    assert private_datasets.is_arrow(table) and private_datasets.stored_rows(table.select([5, 1])).tolist() == [5, 1]


def test_a_worker_can_be_hidden_for_a_while():
    def collate(_):
        with private_dataloader.hidden_worker() as worker:
            hidden = torch.utils.data.get_worker_info()
        return worker, hidden, torch.utils.data.get_worker_info().id

    assert list(DataLoader([0], num_workers=1, collate_fn=collate)) == [((0, 1), None, 0)]


@pytest.mark.filterwarnings("ignore")
def test_lightnings_loop_tells_where_it_stopped():
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer, loader = lightning.Trainer(accelerator="cpu", max_steps=5, **quiet), DataLoader(range(3))
    trainer.fit(Recorder(), loader)
    loop = private_lightning.FitLoop(trainer)
    assert (loop.progress().epoch, loop.progress().batches, loop.batches_trained, loop.limit) == (1, 2, 5, 3)
    assert loop.loaders == [loader] and not (loop.reached_last_batch or loop.would_repeat_its_epoch)
    names = ("_data_fetcher", "_restarting", "_loaded_from_state_dict", "restarted_mid_epoch")
    assert all(hasattr(trainer.fit_loop, name) for name in (*names, "_load_combined_loader_states"))
    assert loop.take_saved_state() is None and trainer.fit_loop.epoch_loop._batches_that_stepped == 5
