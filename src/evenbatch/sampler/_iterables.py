"""What a stream must know of its sources: what lies behind a loader, and whether their own states can be trusted."""

import sys
from collections.abc import Iterator
from typing import Any

_DEEPEST = 16  # wrappers


def tell_epoch(source: Any, epoch: int) -> None:
    """Call the outermost `set_epoch`. A `DataLoader` has none, so its sampler and its dataset are told."""
    for layer in _layers(source):
        if hasattr(layer, "set_epoch"):
            layer.set_epoch(epoch)
            return
        if _is_loader(layer) and hasattr(layer.sampler, "set_epoch"):
            layer.sampler.set_epoch(epoch)


def resumes_exactly(source: Any) -> bool:
    """Whether the source has a state that loses nothing. That of `datasets` leaves out its shuffle buffer."""
    if not (hasattr(source, "state_dict") and hasattr(source, "load_state_dict")):
        return False
    return not any(_is_datasets_stream(layer) and _shuffle_buffers(layer) for layer in _layers(source))


def shuffle_before_split(source: Any) -> str:
    """The random state of a `datasets` stream that has been split by node, or else nothing.

    It takes each rank's share of the shuffled shards, whichever was asked for first. So all must shuffle alike.
    """
    split = [layer for layer in _layers(source) if _is_datasets_stream(layer) and layer._distributed]
    return "".join(str(buffer.generator.bit_generator.state) for layer in split for buffer in _shuffle_buffers(layer))


def workers_of(source: Any) -> int:
    """How many of a loader's workers take turns, if each runs an iterable that might not divide itself. Otherwise 1."""
    if not _is_loader(source) or _is_datasets_stream(source.dataset):
        return 1
    iterable = isinstance(source.dataset, sys.modules["torch.utils.data"].IterableDataset)
    return max(source.num_workers, 1) if iterable else 1


def _layers(source: Any) -> Iterator[Any]:
    for _ in range(_DEEPEST):
        yield source
        if (source := getattr(source, "dataset", None)) is None:
            return


def _is_loader(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("torch.utils.data"), "DataLoader", ()))


def _is_datasets_stream(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def _shuffle_buffers(stream: Any) -> list[Any]:
    """`datasets` has no public way to tell, so this looks through its private tree of iterables."""
    buffers, waiting = [], [stream._ex_iterable]
    while waiting:
        iterable = waiting.pop()
        if hasattr(iterable, "buffer_size"):
            buffers.append(iterable)
        waiting += getattr(iterable, "ex_iterables", [])
        if hasattr(iterable, "ex_iterable"):
            waiting.append(iterable.ex_iterable)
    return buffers
