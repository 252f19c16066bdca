"""A trainer's data-parallel ranks. Under tensor parallelism, each is a block of neighbouring processes."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evenbatch.distributed._internal import summed


@dataclass(frozen=True)
class DataParallel:
    """This is `process` of `processes`. Each block of `peers` shares one model, and must hold the same batches."""

    process: int
    processes: int
    peers: int

    @classmethod
    def of(cls, trainer: Any) -> "DataParallel":
        return cls(trainer.args.process_index, trainer.args.world_size, trainer.get_tp_size())

    @property
    def rank(self) -> int:
        return self.process // self.peers

    @property
    def ranks(self) -> int:
        return self.processes // self.peers

    def summed(self, numbers: Sequence[float]) -> list[float]:
        """Over the ranks, each counted once. Every process must call it."""
        return summed(numbers if self.process % self.peers == 0 else [0.0] * len(numbers))

    def check_peers_agree(self, batches: list[Any]) -> None:
        """Every process must call it. Peers that held other tokens would add up parts of different sums."""
        if self.peers == 1:
            return
        checksums = np.zeros(self.processes)
        checksums[self.process] = _checksum(batches)
        by_rank = np.reshape(summed(checksums.tolist()), (self.ranks, self.peers))
        if len(differing := np.flatnonzero(by_rank != by_rank[:, :1])):
            process = differing[0]
            raise ValueError(
                f"Processes {process - process % self.peers} and {process} share a model under tensor parallelism, but "
                "hold different batches. Give them the same dataset, and the same seed for whatever it or the collator "
                "draws at random."
            )


def _checksum(batches: list[Any]) -> int:
    checksum = 0
    for tensor in _tensors(batches):
        checksum = zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors([value[name] for name in sorted(value)])
    elif isinstance(value, list | tuple):
        for entry in value:
            yield from _tensors(entry)
