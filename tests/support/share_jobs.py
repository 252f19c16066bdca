"""Streams that two ranks hold in different ways. A sample's size is always 8, so only its content tells it apart."""

import random

import datasets
import torch
from accelerate import Accelerator
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset

from evenbatch.integrations.accelerate import prepare

COUNT = 96


class Rows(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return ({"number": number} for number in self.numbers)


def _noisy(row):
    return {"noise": random.SystemRandom().random()}


def _streams(rank):
    """Each is a dataset, options of `prepare`, and options of its loader."""
    rows = datasets.Dataset.from_dict({"number": range(COUNT)}).to_iterable_dataset(4)
    seeded, unseeded = rows.shuffle(0, buffer_size=10), rows.shuffle(buffer_size=10)
    return {
        "seeded": (seeded, {}, {}),
        "seeded, with workers": (seeded, {}, {"num_workers": 2}),
        "augmented": (seeded.map(_noisy), {}, {}),
        "split": (split_dataset_by_node(seeded, rank, 2), {}, {}),
        "split, and said to be": (split_dataset_by_node(seeded, rank, 2), {"sharded": True}, {}),
        "sharded, and said to be": (rows.shard(2, rank), {"sharded": True}, {}),
        "plain": (Rows(range(COUNT)), {}, {}),
        "refused: unseeded": (unseeded, {}, {}),
        "refused: unseeded and split": (split_dataset_by_node(unseeded, rank, 2), {"sharded": True}, {}),
        "refused: seeded by the rank": (rows.shuffle(rank, buffer_size=10).map(_noisy), {}, {}),
        "refused: sharded": (rows.shard(2, rank), {}, {}),
        "refused: filtered": (rows.filter(lambda row: row["number"] % 2 == rank), {}, {}),
        "refused: split on one rank": (split_dataset_by_node(rows, 0, 2) if rank else rows, {}, {}),
        "refused: whole, but said to be sharded": (rows, {"sharded": True}, {}),
        "refused: plain and divided": (Rows(range(rank, COUNT, 2)), {}, {}),
        "refused: repeated by workers": (Rows(range(COUNT)), {}, {"num_workers": 2}),
    }


def served_and_resumed():
    """For each stream its error, or else its batches and those after a resume from the seventh."""
    torch.multiprocessing.set_start_method("fork", force=True)
    accelerator, outcomes = Accelerator(cpu=True), {}

    def loader_of(name):
        dataset, options, workers = _streams(accelerator.process_index)[name]
        plain = DataLoader(dataset, collate_fn=lambda rows: [row["number"] for row in rows], **workers)
        return prepare(accelerator, plain, lambda _: 8, 32, window=4, **options)

    for name in _streams(0):
        batches = []
        try:
            for batch in (loader := loader_of(name)):
                batches.append(batch * loader.real)
                if len(batches) == 7:
                    state = loader.state_dict()
            (loader := loader_of(name)).load_state_dict(state)
            outcomes[name] = batches, [batch * loader.real for batch in loader]
        except ValueError as error:
            outcomes[name] = str(error), batches
    return outcomes
