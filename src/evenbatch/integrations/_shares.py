"""Give each rank its share of an iterable dataset, after checking that all ranks hold the same one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import Any

from torch.utils import data

from evenbatch._support import private_datasets
from evenbatch._support.keeping import keeping_random_state
from evenbatch.sampler import Chunks, Shards
from evenbatch.sampler._internal import (
    RankGroup,
    fingerprint,
    same_samples,
    shards_of_datasets_stream,
    unchanged,
    worker_options,
    workers_of,
)

_COMPARED = 32  # of the first samples
_SIZE = ("size",)  # a key among a sample's fields that none of them has
_DIFFERENT = (
    "The ranks' datasets begin with different samples, so dividing them among the ranks would lose some and repeat "
    "others. If each holds only its own share, pass sharded=True. Otherwise shuffle with one seed on all ranks."
)
_Fields = dict[Any, list[Any]]  # for each field of some samples, what identifies its value in each


def shards_of(plain: Any, dataset: Any, size: Callable[[Any], Any], group: RankGroup, sharded: bool) -> Any:
    """A loader over the dataset's `Shards`, with the workers of `plain`. None if it cannot be read shard by shard."""
    if isinstance(dataset, Shards):
        if sharded:
            raise ValueError(
                "Shards are dealt to the ranks for you. Give every rank all of them, without sharded=True."
            )
        shards: Shards | None = dataset
    else:
        stream = dataset.dataset if isinstance(dataset, Chunks) else dataset
        shards = None if sharded else shards_of_datasets_stream(stream)
        if not all(group.gathered(shards is not None)) or shards is None:
            return None
        if group.ranks > 1:
            _check_same_stream(stream, size, group, trusted=False)
        if stream is not dataset:
            shards = shards.map_shards(partial(Chunks, context=dataset.context))
    return data.DataLoader(shards, batch_size=None, collate_fn=unchanged, **worker_options(plain))  # type: ignore[arg-type]


def share_of(plain: Any, dataset: Any, size: Callable[[Any], Any], group: RankGroup, sharded: bool) -> "Share":
    """This rank's samples, decoded by the workers of `plain`. If they are `sharded`, that is all of the dataset."""
    if group.ranks > 1 and private_datasets.is_stream(dataset):
        dataset, sharded = _split_by_node(dataset, size, group, sharded), True
    if plain.num_workers:
        base = getattr(plain, "base_dataloader", plain)
        kind: Any = type(base) if hasattr(base, "load_state_dict") else data.DataLoader  # torchdata's keeps states
        dataset = kind(dataset, batch_size=None, collate_fn=unchanged, **worker_options(plain) | {"pin_memory": False})
    resumable = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
    return (_ResumableShare if resumable else Share)(dataset, size, group, 1 if sharded else group.ranks)


class Share:
    """One sample in every `parts` of a dataset that every rank reads."""

    def __init__(self, dataset: Any, size: Callable[[Any], Any], group: RankGroup, parts: int) -> None:
        self.dataset, self._size, self._group, self._parts = dataset, size, group, parts
        self._start = self._read = 0
        self._workers = workers_of(dataset)
        self._compared = max(_COMPARED, 4 * self._workers) if parts > 1 or self._workers > 1 else 0
        self._first_samples: list[dict[Any, Any]] = []

    def __iter__(self) -> Iterator[Any]:
        self._read, self._start = self._start, 0
        self._first_samples = []
        for sample in self.dataset:
            if self._read == len(self._first_samples) < self._compared:
                self._first_samples.append(_identity(sample, self._size))
            self._read += 1
            if (self._read - 1) % self._parts == self._group.rank % self._parts:
                yield sample
        self._read = 0

    def check_first_samples(self) -> None:
        """Every rank must call it, once the first samples have been read."""
        if self._parts > 1:
            self._check_ranks_agree()
        hashes = [fingerprint(list(identity.values())) for identity in self._first_samples]
        of_workers = [hashes[worker :: self._workers] for worker in range(self._workers)]
        if any(same_samples(of_workers[0], of_other) for of_other in of_workers[1:]):
            raise ValueError(
                f"The loader's {self._workers} workers each give the same samples. Divide the dataset by "
                "torch.utils.data.get_worker_info(), or pass num_workers=1."
            )

    def _check_ranks_agree(self) -> None:
        """By their sizes. Contents count only if those are all alike, as they may be augmented at random."""
        on_ranks = [samples for samples in self._group.gathered(self._first_samples) if samples]
        count = min(map(len, on_ranks), default=0)
        fields = [_by_field(samples[:count]) for samples in on_ranks]
        if any(_varies(of_rank[_SIZE]) for of_rank in fields):
            fields = [{_SIZE: of_rank[_SIZE]} for of_rank in fields]
        if any(of_rank != fields[0] for of_rank in fields):
            raise ValueError(_DIFFERENT)


class _ResumableShare(Share):
    def state_dict(self) -> dict[str, Any]:
        return {"read": self._read, "source": self.dataset.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._start = self._read = state["read"]
        self.dataset.load_state_dict(state["source"])


def _split_by_node(dataset: Any, size: Callable[[Any], Any], group: RankGroup, sharded: bool) -> Any:
    """`datasets` gives each rank some of the files where it can, so that none reads all of them."""
    splits = group.gathered(private_datasets.split_of(dataset))
    if len(set(splits)) == 1:
        if sharded:
            return dataset
        _check_same_stream(dataset, size, group, trusted=False)
        return import_module("datasets.distributed").split_dataset_by_node(dataset, group.rank, group.ranks)
    if len(set(splits)) < group.ranks:
        if sharded:
            return dataset
        raise ValueError(
            f"The ranks hold the parts {splits} of the dataset, so some hold the same one. Remove "
            "split_dataset_by_node, or give it each process's own rank."
        )
    _check_same_stream(dataset, size, group, trusted=sharded)
    return dataset


def _check_same_stream(dataset: Any, size: Callable[[Any], Any], group: RankGroup, trusted: bool) -> None:
    """A field that changes from one reading to the next, as an augmented one does, says nothing of the order."""
    with keeping_random_state():
        first = group.gathered(_first_fields(dataset, size))
        if all(of_rank == first[0] for of_rank in first):
            return
        second = group.gathered(_first_fields(dataset, size))
    steady = [
        name
        for name in first[0]
        if all(before.get(name) == after.get(name) for before, after in zip(first, second, strict=True))
    ]
    differs = any(of_rank.get(name) != first[0][name] for name in steady for of_rank in first)
    shows_order = any(_varies(first[0][name]) for name in steady)
    if differs or not (shows_order or trusted):
        raise ValueError(_DIFFERENT)


def _first_fields(dataset: Any, size: Callable[[Any], Any]) -> _Fields:
    first = private_datasets.first_before_split(dataset, _COMPARED)
    return _by_field(_identity(sample, size) for sample in first)


def _identity(sample: Any, size: Callable[[Any], Any]) -> dict[Any, Any]:
    fields = sample if isinstance(sample, Mapping) else dict(enumerate(sample if type(sample) is tuple else [sample]))
    return {_SIZE: repr(size(sample))} | {name: fingerprint(value) for name, value in fields.items()}


def _by_field(identities: Iterable[dict[Any, Any]]) -> _Fields:
    fields: _Fields = {_SIZE: []}
    for identity in identities:
        for name, value in identity.items():
            fields.setdefault(name, []).append(value)
    return fields


def _varies(values: list[Any]) -> bool:
    return len(set(values)) > 1
