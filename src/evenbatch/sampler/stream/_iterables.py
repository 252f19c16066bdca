"""What a stream must know of its sources: what lies behind a loader, and whether their own states can be trusted."""

import sys
from collections.abc import Iterator, MutableMapping
from dataclasses import is_dataclass
from typing import Any

from evenbatch._support import private_datasets

_DEEPEST = 16  # wrappers
_WORKER_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)


def tell_epoch(source: Any, epoch: int) -> None:
    """Call the outermost `set_epoch`. A `DataLoader` has none, so its sampler and its dataset are told."""
    for layer in _layers(source):
        if hasattr(layer, "set_epoch"):
            layer.set_epoch(epoch)
            return
        if is_loader(layer) and hasattr(layer.sampler, "set_epoch"):
            layer.sampler.set_epoch(epoch)


def resumes_exactly(source: Any) -> bool:
    """Whether the source has a state that loses nothing. That of `datasets` leaves out its shuffle buffer."""
    if not (hasattr(source, "state_dict") and hasattr(source, "load_state_dict")):
        return False
    return not any(map(private_datasets.shuffle_states, _datasets_streams(source)))


def shuffle_before_split(source: Any) -> str:
    """The random state of a `datasets` stream that has been split by node, or else nothing.

    It takes each rank's share of the shuffled shards, whichever was asked for first. So all must shuffle alike.
    """
    split = filter(private_datasets.split_of, _datasets_streams(source))
    return "".join(str(state) for stream in split for state in private_datasets.shuffle_states(stream))


def workers_of(source: Any) -> int:
    """How many of a loader's workers take turns, if each runs an iterable that might not divide itself. Otherwise 1."""
    if not is_loader(source) or private_datasets.is_stream(source.dataset):
        return 1
    iterable = isinstance(source.dataset, sys.modules["torch.utils.data"].IterableDataset)
    return max(source.num_workers, 1) if iterable else 1


def worker_options(loader: Any) -> dict[str, Any]:
    """The arguments of a user's `DataLoader` that ours keep."""
    return {name: getattr(loader, name) for name in _WORKER_OPTIONS}


def in_own_memory(source: Any) -> Iterator[Any]:
    """Iterate over it. A tensor from a loader's worker keeps a file open, and a window would hold too many."""
    has_workers = any(is_loader(layer) and layer.num_workers for layer in _layers(source))
    return map(_unshared, source) if has_workers else iter(source)


def _unshared(value: Any) -> Any:
    if isinstance(value, sys.modules["torch"].Tensor):
        return value.clone() if value.is_cpu and value.is_shared() else value
    if isinstance(value, MutableMapping):
        value.update({name: _unshared(part) for name, part in value.items()})
    elif isinstance(value, list | tuple) and not all(isinstance(part, int | float | str) for part in value[:8]):
        parts = map(_unshared, value)
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    elif is_dataclass(value) and hasattr(value, "__dict__"):
        _unshared(vars(value))
    return value


def _datasets_streams(source: Any) -> Iterator[Any]:
    return filter(private_datasets.is_stream, _layers(source))


def _layers(source: Any) -> Iterator[Any]:
    for _ in range(_DEEPEST):
        yield source
        if (source := getattr(source, "dataset", None)) is None:
            return


def is_loader(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("torch.utils.data"), "DataLoader", ()))
