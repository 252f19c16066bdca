"""The private names of `datasets` that evenbatch uses. This does not import that library.

tests/test_private_loader_names.py fails when one of them goes.
"""

import sys
from collections.abc import Iterator
from typing import Any

# The stages that give the same samples whether they see all the files, or one at a time.
_FILE_BY_FILE = {
    *("ExamplesIterable", "ArrowExamplesIterable", "RebatchedArrowExamplesIterable", "FormattedExamplesIterable"),
    *("SelectColumnsIterable", "MappedExamplesIterable", "FilteredExamplesIterable"),
    *("BufferShuffledExamplesIterable", "InterleavedShardsExamplesIterable"),
}


def is_stream(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def is_arrow(dataset: Any) -> bool:
    """A `datasets.Dataset` whose samples are its stored rows, and not what a transform makes of them."""
    return hasattr(dataset, "column_names") and hasattr(dataset, "_indices") and dataset.format["type"] != "custom"


def stored_rows(dataset: Any) -> Any:
    """Where a shuffle or a selection points. No public call gives this without copying every row."""
    return slice(None) if dataset._indices is None else dataset._indices.column(0).to_numpy()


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


def reads_files_apart(stream: Any) -> bool:
    """Whether it is files that are only mapped, filtered or shuffled, and has not been split or given a state."""
    if stream._distributed or stream._starting_state_dict or stream.info.builder_name == "generator":
        return False
    return all(
        type(stage).__name__ in _FILE_BY_FILE
        and not (getattr(stage, "with_indices", False) or getattr(stage, "drop_last_batch", False))
        for stage in _stages(stream)
    )


def file_of(stream: Any, number: int) -> Any:
    """One file, without the stage by which `shuffle` mixes files, since that sleeps for 5 s at a Parquet file's end."""
    file = stream.shard(stream.num_shards, number)  # whose stages are all new
    for stage in _stages(file):
        if type(getattr(stage, "ex_iterable", None)).__name__ == "InterleavedShardsExamplesIterable":
            stage.ex_iterable = stage.ex_iterable.ex_iterable
    return file


def _stages(stream: Any) -> Iterator[Any]:
    """Each call such as `map` or `shuffle` adds to a tree of iterables."""
    waiting = [stream._ex_iterable]
    while waiting:
        yield (stage := waiting.pop())
        waiting += getattr(stage, "ex_iterables", [])
        if hasattr(stage, "ex_iterable"):
            waiting.append(stage.ex_iterable)
