"""One checkpoint: a nested state, written by any number of ranks and read by any other.

`torch.distributed.checkpoint` moves the tensors, through its safetensors writer and reader, since its default ones
unpickle. The rest of the state, with an empty stand-in for each tensor, is loaded with `weights_only`.
"""

import json
import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.tensor import DTensor, distribute_tensor

from evenbatch._support.files import unwritable, whole_file, write_whole
from evenbatch._support.outputs import file_checksum
from evenbatch.distributed._internal import gathered, raise_on_all_ranks, rank_and_ranks

FORMAT = 3
_STATE, _CHECKSUMS = "state.pt", "checksums.json"
_FILE_BYTES = 1 << 25  # bytes of tensors. The writer copies a file's in memory.
_A_FILE_FOR_EACH_RANK: dict[str, Any] = {"save_sharded" if torch.__version__ < "2.9" else "save_distributed": True}
_DAMAGE = (RuntimeError, pickle.UnpicklingError, EOFError, LookupError, TypeError, AttributeError, OSError, ValueError)

KeyPath = tuple[Any, ...]  # the keys that lead to a tensor


@dataclass(frozen=True)
class Checkpoint:
    """A folder, or a file of format 1. `state` has been verified, but its tensors are not read yet."""

    path: Path
    state: dict[str, Any]

    def read(self, destination: Callable[[KeyPath, Tensor], Tensor]) -> dict[str, Any]:
        """Return the state, with each tensor read into what `destination` gives for its keys and its stand-in."""
        waiting = {}

        def read(keys: KeyPath, stored: Tensor) -> Tensor:
            tensor = destination(keys, stored)
            if stored.is_meta:
                waiting[_name_of(keys)] = tensor
            elif isinstance(tensor, DTensor):
                tensor.copy_(distribute_tensor(stored, tensor.device_mesh, tensor.placements, src_data_rank=None))
            else:
                tensor.copy_(stored)
            return tensor

        state = _with_tensors(self.state, read)
        if waiting:
            with _raising_the_cause(lambda error: ValueError(f"{self.path} cannot be read ({error}). Restore it.")):
                load(waiting, storage_reader=HuggingFaceStorageReader(str(self.path)))
        return state


def write_checkpoint(folder: Path, state: Mapping[str, Any]) -> None:
    """Every rank calls it. A tensor that is not sharded is taken from the first."""
    tensors, files, size = {}, {}, 0

    def set_aside(keys: KeyPath, tensor: Tensor) -> Tensor:
        nonlocal size
        tensors[_name_of(keys)], files[_name_of(keys)] = tensor.detach().contiguous(), 1 + size // _FILE_BYTES
        size += tensor.numel() * tensor.element_size()
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    rest, rank = {"format": FORMAT, **_with_tensors(state, set_aside)}, rank_and_ranks()[0]
    raise_on_all_ranks(lambda: _write_state(folder / _STATE, rest) if rank == 0 else None)
    writer = HuggingFaceStorageWriter(str(folder), files, **_A_FILE_FOR_EACH_RANK)
    with _raising_the_cause(lambda error: unwritable(folder, error)):
        save(tensors, storage_writer=writer, planner=DefaultSavePlanner(dedup_save_to_lowest_rank=True))
    # The writer names each file after its rank, which has just written it and so has it in its cache.
    rank_files = [*folder.glob(f"shard-{rank + 1:05}-*"), *[folder / _STATE] * (rank == 0)]
    shares = gathered(raise_on_all_ranks(lambda: {path.name: file_checksum(path) for path in rank_files}))
    checksums = json.dumps({name: value for share in shares for name, value in share.items()}, indent=0, sort_keys=True)
    raise_on_all_ranks(lambda: write_whole(folder / _CHECKSUMS, checksums.encode()) if rank == 0 else None)


def verified(path: Path) -> Checkpoint | None:
    """None if any byte of it is damaged. Every rank calls it, and each checks a share of the files."""
    try:
        whole = _is_whole(path)
        stored = path / _STATE if path.is_dir() else path
        state = torch.load(stored, map_location="cpu", weights_only=True, mmap=not path.is_dir()) if whole else {}
        number = state["format"]
    except (*_DAMAGE, zipfile.BadZipFile):
        number = None
    if None in gathered(number):
        return None
    check_format(path, number)
    return Checkpoint(path, state)


def check_format(path: Path, number: object) -> None:
    if number not in range(1, FORMAT + 1):
        raise ValueError(f"{path} has format {number!r}, and this release reads up to {FORMAT}. Upgrade evenbatch.")


def _is_whole(path: Path) -> bool:
    rank, ranks = rank_and_ranks()
    if not path.is_dir():
        with zipfile.ZipFile(path) as archive:  # `torch.save` writes a CRC for each part, and `torch.load` ignores it
            return rank > 0 or archive.testzip() is None
    checksums = json.loads((path / _CHECKSUMS).read_bytes())
    present = {_STATE, *(file.name for file in path.glob("*.safetensors"))}
    share = sorted(present)[rank::ranks]
    return present == checksums.keys() and all(file_checksum(path / name) == checksums[name] for name in share)


def _write_state(path: Path, state: Mapping[str, Any]) -> None:
    with whole_file(path) as out:
        try:
            torch.save(state, out)
        except RuntimeError as error:  # when a write fails, `torch.save` fails again on closing, which hides the cause
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        out.flush()
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(out.name):
            raise ValueError(f"A checkpoint cannot hold {unsafe[0]}, as loading it would run code. Remove it.")


def _with_tensors(state: Any, change: Callable[[KeyPath, Tensor], Tensor], keys: KeyPath = ()) -> Any:
    if isinstance(state, Tensor):
        return change(keys, state)
    if type(state) is not dict and not (len(keys) < 2 and isinstance(state, dict)):  # a schedule's Counter stays one
        return state
    return {key: _with_tensors(value, change, (*keys, key)) for key, value in state.items()}


def _name_of(keys: KeyPath) -> str:
    return "/".join(map(str, keys))


@contextmanager
def _raising_the_cause(refusal: Callable[[Exception], ValueError]) -> Iterator[None]:
    """`torch.distributed.checkpoint` raises every rank's failure on all, in an exception of its own."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise refusal(cause) if isinstance(cause, OSError) else cause from None
