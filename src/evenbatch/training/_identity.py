"""What tells one run from another: its data, its model's shapes, and the content of the weights that it began with."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from evenbatch._support.outputs import file_checksum
from evenbatch.distributed._internal import gathered, raise_on_all_ranks, rank_and_ranks
from evenbatch.sampler._internal import sizes_hash
from evenbatch.training._task import Task, digest_of
from evenbatch.training._weight_files import noted_files, pretrained_files

_STARTING_WEIGHTS = "starting weights"
_NOT_OF_THE_MODEL = ("transformers_version", "_name_or_path", "use_cache")  # in a config


def identity_of(task: Task, run: Path, optimizer: Optimizer | None, schedule: LRScheduler | None) -> dict[str, Any]:
    """What must be unchanged for a run to resume. Every rank calls it."""
    shapes = sorted((name, tuple(tensor.shape), tensor.requires_grad) for name, tensor in task.model.named_parameters())
    is_first = rank_and_ranks()[0] == 0
    starting_model = gathered(raise_on_all_ranks(lambda: _starting_model(task.model, run) if is_first else {}))[0]
    identity = {
        **task.identity(),
        "sizes": sizes_hash(task.sizes)[:16],
        "parameters": hashlib.sha256(repr(shapes).encode()).hexdigest()[:16],
        "optimizer": None if optimizer is None else type(optimizer).__name__,
        "schedule": None if schedule is None else type(schedule).__name__,
        **_schedule_arguments(schedule),
    }
    return as_stored(identity | starting_model)


def validation_identity(validation: Task) -> dict[str, Any]:
    identity = {name: value for name, value in validation.identity().items() if name != "model"}
    return as_stored(identity | {"sizes": sizes_hash(validation.sizes)[:16]})


def matches_digest(validation: Task, digest: str) -> bool:
    """Runs of format 1 and 2 know their validation by one digest, of those entries that its identity had then."""
    entries, sizes = list(validation.identity().items()), np.asarray(validation.sizes).tolist()
    return any(digest_of([dict(entries[:count]), sizes]) == digest for count in range(len(entries) + 1))


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """The names whose values differ. A name that only one side has is of another release, and is passed over."""
    names = [name for name in given if name in stored and stored[name] != given[name]]
    if _STARTING_WEIGHTS in stored and _STARTING_WEIGHTS in given and _STARTING_WEIGHTS not in names:
        return [name for name in names if name != "model"]  # the same weights under another name
    return names


def as_stored(values: Mapping[str, Any]) -> dict[str, Any]:
    """As they would be read back from JSON."""
    return dict(json.loads(json.dumps(values, default=str)))


def _schedule_arguments(schedule: LRScheduler | None) -> dict[str, Any]:
    """The numbers that a new schedule was built with, which a checkpoint would put back to its own."""
    if schedule is None or getattr(schedule, "last_epoch", None) != 0:
        return {}
    return {
        f"schedule's {name}": value
        for name, value in schedule.state_dict().items()
        if not name.startswith("_") and (name == "base_lrs" or isinstance(value, int | float))
    }


def _starting_model(model: nn.Module, run: Path) -> dict[str, str]:
    """Hashes of the files, since the tensors depend on the precision, a new head's draws, and training in place."""
    pretrained = pretrained_files(model)
    paths = pretrained + noted_files(model)
    if not paths or not all(map(Path.is_file, paths)) or any(path.parent == run.resolve() for path in paths):
        return {}
    with ThreadPoolExecutor(8) as pool:
        hashes = {_STARTING_WEIGHTS: digest_of(pool.map(file_checksum, paths))}
    if pretrained and (config := pretrained[0].with_name("config.json")).is_file():
        entries = sorted(json.loads(config.read_bytes()).items())
        hashes["starting config.json"] = digest_of(entry for entry in entries if entry[0] not in _NOT_OF_THE_MODEL)
    return hashes
