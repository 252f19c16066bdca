"""Cut the documents of a dataset, or of an iterable, that are longer than a model's context."""

import copy
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from evenbatch._support.checks import array_of, checked_sizes, whole
from evenbatch._support.chunking import Spans, chunk_spans
from evenbatch._support.reading.columnar import is_list_of_numbers
from evenbatch._support.types import Ints
from evenbatch.sampler._cutting import CHECKED_FIELDS, check_can_be_cut, chunk_of, token_count
from evenbatch.sampler.stream._internal import Shards, tell_epoch

_STATE_FORMAT = 1
_BETWEEN_SAVES = 256  # chunks of an iterable that a resume may have to read again, besides those of one document


class Chunks:
    """A dataset whose long documents are cut into chunks, so that no token is lost to truncation.

    A document that fits stays whole. A longer one is cut in every field that has an entry for each token, and its
    positions start again. Neighbouring chunks share one token, so every target is trained once. A long document with
    masked labels, such as a chat, is refused.

    >>> chunks = Chunks([{"input_ids": [1, 2, 3, 4, 5, 6]}, {"input_ids": [7, 8]}], 4)
    >>> [chunk["input_ids"] for chunk in chunks], chunks.sizes.tolist()
    ([[1, 2, 3, 4], [4, 5, 6], [7, 8]], [4, 3, 2])

    Over an iterable it is an iterable, with no length and no `sizes`. That has `state_dict` and `load_state_dict` if
    its source has. Over `Shards` it is `Shards`.

    Args:
        dataset: Its samples are dicts with `input_ids`, or those ids alone.
        context: The most tokens in a chunk.
        sizes: Each document's number of tokens. By default the `input_ids` are measured.

    Attributes:
        dataset: The documents.
        context: As given.
        sizes: Each chunk's number of tokens, for a sampler.
        documents: Each chunk's index in `dataset`. The chunks are in the documents' order.
    """

    dataset: Any
    context: int
    sizes: Ints
    documents: Ints

    def __new__(cls, dataset: Any = None, context: int = 0, *, sizes: Any = None) -> Any:
        if cls is not Chunks:
            return super().__new__(cls)
        if isinstance(dataset, Shards) and sizes is None:
            return dataset.map_shards(partial(Chunks, context=whole("context", context, least=2)))
        if _can_be_indexed(dataset):
            return super().__new__(_IndexedChunks)
        has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        return super().__new__(_ResumableChunks if has_state else _IterableChunks)

    def __init__(self, dataset: Any, context: int, *, sizes: Any = None) -> None:
        self.dataset, self.context = dataset, whole("context", context, least=2)

    def __iter__(self) -> Iterator[Any]:
        for index, document in enumerate(self.dataset):
            yield from self._chunks_of(document, f"dataset[{index}]")

    def _chunks_of(self, document: Any, name: str) -> list[Any]:
        if (size := token_count(document, name)) <= self.context:
            return [document]
        spans = self._spans(np.array([size]))
        bounds = zip(spans.starts.tolist(), (spans.starts + spans.targets + 1).tolist(), strict=True)
        return [chunk_of(document, size, start, stop, name) for start, stop in bounds]

    def _spans(self, sizes: Ints) -> Spans:
        return chunk_spans(sizes - 1, self.context - 1, keep_empty=True)


class _IndexedChunks(Chunks):
    def __init__(self, dataset: Any, context: int, *, sizes: Any = None) -> None:
        super().__init__(dataset, context)
        self._columns = _ArrowColumns(dataset) if _is_plain_arrow(dataset) else None
        self._document_sizes = self._measured() if sizes is None else _checked(sizes, len(dataset))
        self.documents, self._starts, targets = self._spans(self._document_sizes)
        self.sizes = targets + 1
        self._check_long_documents()

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Any:
        index = operator.index(index)
        number, start = int(self.documents[index]), int(self._starts[index])
        document, size = self._document(number), int(self._document_sizes[number])
        if size <= self.context:
            return document
        chunk = chunk_of(document, size, start, start + int(self.sizes[index]), f"dataset[{number}]")
        return chunk if self._columns is None else self._columns.as_lists(chunk)

    def _document(self, number: int) -> Any:
        size = self._document_sizes[number]
        document = self._columns.row(number) if self._columns and size > self.context else self.dataset[number]
        if (count := token_count(document, f"dataset[{number}]")) != size:
            raise ValueError(
                f"dataset[{number}] has {count:,} tokens, and its size is {size:,}. Pass each document's count of "
                "input_ids as sizes, from a dataset that gives the same tokens every time."
            )
        return document

    def _measured(self) -> Ints:
        if self._columns:
            return self._columns.token_counts()
        counts = (token_count(self.dataset[index], f"dataset[{index}]") for index in range(len(self.dataset)))
        return np.fromiter(counts, np.int64)

    def _check_long_documents(self) -> None:
        """Refuse now, and not hours into a run. If the first has no labels or masks, the rest are checked when cut."""
        for number in np.flatnonzero(self._document_sizes > self.context).tolist():
            document = self._document(number)
            if not isinstance(document, Mapping):
                return
            check_can_be_cut(document, f"dataset[{number}]")
            if CHECKED_FIELDS.isdisjoint(document):
                return


class _ArrowColumns:
    """Reads a `datasets.Dataset` in place. To make lists of a whole document for each chunk takes quadratic time."""

    def __init__(self, dataset: Any) -> None:
        names = dataset.format["columns"]
        self._names = dataset.column_names if dataset.format["output_all_columns"] else names
        lists = [name for name in self._names if is_list_of_numbers(dataset.data.schema.field(name).type)]
        others = [name for name in self._names if name not in lists]
        self._lists = dataset.with_format("arrow", columns=lists)
        self._others = dataset.with_format(None, columns=others) if others else None

    def token_counts(self) -> Ints:
        from pyarrow import compute

        batches = self._lists.with_format("arrow", columns=["input_ids"]).iter(4096)
        counts = [compute.list_value_length(batch["input_ids"]).fill_null(0).to_numpy() for batch in batches]
        return np.concatenate([np.empty(0, np.int64), *counts])

    def row(self, number: int) -> dict[str, Any]:
        table = self._lists[number]
        fields = {name: table[name][0].values for name in table.column_names}
        fields |= {} if self._others is None else self._others[number]
        return {name: fields[name] for name in self._names}

    @staticmethod
    def as_lists(chunk: dict[str, Any]) -> dict[str, Any]:
        return {name: value.to_pylist() if hasattr(value, "to_pylist") else value for name, value in chunk.items()}


class _IterableChunks(Chunks):
    def __init__(self, dataset: Any, context: int, *, sizes: Any = None) -> None:
        super().__init__(dataset, context)
        if isinstance(dataset, str | bytes | Mapping) or not isinstance(dataset, Iterable):
            raise TypeError(f"dataset is a {type(dataset).__name__}. Pass one dataset, or an iterable of documents.")
        if sizes is not None:
            raise ValueError("dataset is an iterable, whose documents are measured as they come. Leave sizes out.")
        if torch_data := sys.modules.get("torch.utils.data"):  # or a DataLoader would try to index it
            torch_data.IterableDataset.register(_IterableChunks)
        self._is_used_up = False

    def __iter__(self) -> Iterator[Any]:
        if self._is_used_up:
            raise ValueError("dataset is an iterator, and has been read. Build the chunks on a new one.")
        self._is_used_up = isinstance(self.dataset, Iterator) and not hasattr(self.dataset, "load_state_dict")
        return super().__iter__()

    def set_epoch(self, epoch: int) -> None:
        """Tell the source, which may shuffle by it."""
        tell_epoch(self.dataset, epoch)


class _ResumableChunks(_IterableChunks):
    """A position is a state of the source from between two documents, and the number of chunks given since then.

    Until a later pass has read a document, the source may still report the end of the pass before. So None stands for
    the source's state at the start of such a pass.
    """

    def __init__(self, dataset: Any, context: int, *, sizes: Any = None) -> None:
        super().__init__(dataset, context, sizes=sizes)
        self._source_state: Any = None
        self._given = 0
        self._has_begun = self._is_loaded = False

    def __iter__(self) -> Iterator[Any]:
        if not self._has_begun:
            self._save_source()
        elif not self._is_loaded:
            self._source_state, self._given = None, 0
        self._has_begun, self._is_loaded = True, False
        return self._counted(iter(self.dataset), skipped=self._given)

    def _counted(self, documents: Iterator[Any], skipped: int) -> Iterator[Any]:
        for index, document in enumerate(documents):
            chunks = self._chunks_of(document, f"dataset[{index}]")
            for chunk in chunks[skipped:]:
                self._given += 1
                yield chunk
            skipped = max(skipped - len(chunks), 0)
            if not skipped and (self._given >= _BETWEEN_SAVES or self._source_state is None):
                self._save_source()

    def _save_source(self) -> None:
        self._source_state, self._given = copy.deepcopy(self.dataset.state_dict()), 0

    def state_dict(self) -> dict[str, Any]:
        """The position, which may be inside a document."""
        source = self._source_state if self._has_begun else self.dataset.state_dict()
        return {"format": _STATE_FORMAT, "context": self.context, "source": copy.deepcopy(source), "given": self._given}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration goes on from there."""
        if state.get("format") != _STATE_FORMAT or state.get("context") != self.context:
            raise ValueError(
                f"The state is not that of Chunks with a context of {self.context:,}, in format {_STATE_FORMAT}. Pass "
                "the context that it was saved with."
            )
        self._source_state, self._given = copy.deepcopy(state["source"]), state["given"]
        self._has_begun = self._is_loaded = True
        if self._source_state is not None:
            self.dataset.load_state_dict(copy.deepcopy(self._source_state))


def _can_be_indexed(dataset: Any) -> bool:
    streams = [getattr(sys.modules.get(module), "IterableDataset", ()) for module in ("torch.utils.data", "datasets")]
    if isinstance(dataset, (str, bytes, Mapping, *streams)):
        return False
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")


def _is_plain_arrow(dataset: Any) -> bool:
    """Whether it is a `datasets.Dataset` that gives its stored `input_ids` as lists."""
    is_table = isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))
    if not is_table or dataset.format["type"]:
        return False
    has_ids = "input_ids" in dataset.format["columns"]
    return has_ids and is_list_of_numbers(dataset.data.schema.field("input_ids").type)


def _checked(sizes: Any, count: int) -> Ints:
    table = checked_sizes(array_of(sizes))
    if table.shape != (count, 1) or (table % 1).any():
        raise ValueError(f"sizes has shape {np.shape(sizes)}. Pass a whole number for each of the {count:,} documents.")
    return table[:, 0].astype(np.int64)
