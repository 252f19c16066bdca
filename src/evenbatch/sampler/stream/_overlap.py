"""Refuse a stream whose ranks, or whose loader's workers, would each serve the same samples."""

from collections.abc import Mapping
from typing import Any

from evenbatch.sampler._ranks import RankGroup
from evenbatch.sampler.stream._fingerprint import same_samples
from evenbatch.sampler.stream._iterables import shuffle_before_split, workers_of
from evenbatch.sampler.stream._reader import Reader

Fingerprints = dict[str, list[bytes | None]]  # of each source's first samples
_COMPARED = 512  # samples of a rank, over all its sources
_LEAST = 4  # of a source or a worker
_REMEDY = "If they are meant to, pass check_samples=False."


class OverlapCheck:
    """It compares each source's first samples, in the windows that read them."""

    def __init__(self, readers: Mapping[str, Reader], group: RankGroup) -> None:
        self._readers, self._group = readers, group
        self._compared = dict.fromkeys(readers, 0)
        self._shuffles_checked = False

    def prepare(self) -> None:
        """Call it before reading. The process group may be younger than the stream."""
        most = max(_COMPARED // len(self._readers), _LEAST)
        for reader in self._readers.values():
            if (workers := workers_of(reader.source)) > 1 or self._group.connected:
                reader.take_fingerprints(_LEAST * workers if workers > 1 or most > _LEAST else 1, most)

    def check_workers(self) -> Fingerprints:
        """Return the fingerprints of the sources that have new ones, for `check_ranks`."""
        news = {}
        for name, reader in self._readers.items():
            if len(prints := reader.fingerprints) > self._compared[name]:
                news[name], workers = prints, workers_of(reader.source)
                if any(same_samples(prints[::workers], prints[other::workers]) for other in range(1, workers)):
                    raise ValueError(
                        f"The {workers} workers of {reader.label} each give the same samples. Divide the dataset by "
                        f"torch.utils.data.get_worker_info(), or pass num_workers=1. {_REMEDY}"
                    )
        return news

    def check_ranks(self, all_news: list[Fingerprints]) -> None:
        """Every rank must call it, with what `check_workers` returned on each. If one raises, all do."""
        if not any(all_news):
            return
        if not self._shuffles_checked:
            self._check_same_shuffles()
        rank = self._group.rank if len(all_news) > 1 else 0
        overlaps = (
            f"Ranks {rank} and {other} begin with the same items in {self._readers[name].label}"
            for other in range(rank + 1, len(all_news))
            for name, prints in all_news[rank].items()
            if same_samples(prints, all_news[other].get(name, []))
        )
        if overlap := next(filter(None, self._group.gathered(next(overlaps, None))), None):
            raise ValueError(
                f"{overlap}, so each would serve them. Give each rank only its own share, as "
                f"islice(samples, rank, None, ranks) does, and shuffle with one seed before dividing. {_REMEDY}"
            )
        self._compared |= {name: len(prints) for name, prints in all_news[rank].items()}

    def _check_same_shuffles(self) -> None:
        """The first samples of a large dataset would seldom show this."""
        states = {name: shuffle_before_split(reader.source) for name, reader in self._readers.items()}
        shuffles = self._group.gathered(states)
        for name, reader in self._readers.items():
            if len({rank[name] for rank in shuffles if rank.get(name)}) > 1:
                raise ValueError(
                    f"The ranks shuffle {reader.label} differently, so the shares that split_dataset_by_node takes "
                    "would overlap, and miss samples. Pass shuffle the same seed on every rank."
                )
        self._shuffles_checked = True


def check_same_shards(facts_of_ranks: list[dict[str, dict[str, Any]]]) -> None:
    """Each rank gives the `shared_facts` of each source. Shards are dealt with no communication, so all must agree."""
    for rank, sources in enumerate(facts_of_ranks):
        for label, facts in facts_of_ranks[0].items():
            if differing := [name for name, value in facts.items() if sources.get(label, {}).get(name) != value]:
                raise ValueError(
                    f"Ranks 0 and {rank} differ in the {differing[0]} of the shards of {label}, so samples would be "
                    "repeated and missed. Give every rank all the shards, in one order such as sorted(files), and one "
                    "seed. If the samples are changed at random, pass check_samples=False."
                )
