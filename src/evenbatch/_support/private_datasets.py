"""The private names of `datasets` streams that evenbatch uses. This does not import that library.

tests/test_private_loader_names.py fails when one of them goes.
"""

import sys
from collections.abc import Iterator
from typing import Any


def is_stream(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def split_of(stream: Any) -> tuple[int, int] | None:
    """The rank and the ranks that `split_dataset_by_node` was given, if it was called."""
    split = stream._distributed
    return split and (split.rank, split.world_size)


def first_before_split(stream: Any, count: int) -> Any:
    """`take` makes a new stream, so the state of this one stays as it was."""
    first = stream.take(count)
    first._distributed = None
    return first


def shuffle_states(stream: Any) -> list[Any]:
    """The random state of each of its shuffle buffers."""
    return [stage.generator.bit_generator.state for stage in _stages(stream) if hasattr(stage, "buffer_size")]


def _stages(stream: Any) -> Iterator[Any]:
    """Each call such as `map` or `shuffle` adds to a tree of iterables."""
    waiting = [stream._ex_iterable]
    while waiting:
        yield (stage := waiting.pop())
        waiting += getattr(stage, "ex_iterables", [])
        if hasattr(stage, "ex_iterable"):
            waiting.append(stage.ex_iterable)
