"""NeMo's semi-sorted sampler, character dataset and manifests. docs/migrating.md lists what differs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import evenbatch.tasks.speech._internal as speech  # isort: skip - first, so that a missing package names its extra

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, DistributedSampler

from evenbatch._support.checks import checked_sizes, number, one_of, whole
from evenbatch._support.types import Source
from evenbatch.compat._refuse import refuse
from evenbatch.sampler._internal import find_place

__all__ = ["AudioToCharDataset", "SemiSortBatchSampler", "_speech_collate_fn", "read_manifest", "write_manifest"]


def read_manifest(manifest: Source) -> list[dict[str, Any]]:
    return [record for _, record in speech.manifest_records(Path(manifest))]


def write_manifest(output_path: Source, target_manifest: list[dict[str, Any]], ensure_ascii: bool = True) -> None:
    speech.write_records(Path(output_path), target_manifest, ensure_ascii)


class SemiSortBatchSampler(DistributedSampler[list[int]]):
    """Batches of like duration, after noise of ± `randomization_factor` × the durations' range ÷ 2."""

    def __init__(
        self,
        global_rank: int,
        world_size: int,
        durations: Sequence[float],
        batch_size: int,
        batch_shuffle: bool = True,
        drop_last: bool = False,
        randomization_factor: float | None = None,
        seed: int = 42,
    ) -> None:
        place = find_place(whole("global_rank", global_rank, least=0), whole("world_size", world_size, least=1), None)
        self.rank, self.num_replicas, self.epoch, self.seed = place.rank, place.ranks, 0, whole("seed", seed)
        self.durations = checked_sizes(np.asarray(durations, float))[:, 0]
        self.micro_batch_size = whole("batch_size", batch_size, least=1)
        self.shuffle, self.drop_last = bool(batch_shuffle), bool(drop_last)
        factor = 0.1 if randomization_factor is None else randomization_factor
        self.randomization_factor = number("randomization_factor", factor, "Pass zero or more.", least=0)
        self._dropped = len(self.durations) % self.micro_batch_size if drop_last else 0

    def __len__(self) -> int:
        return -(-(len(self.durations) - self._dropped) // (self.micro_batch_size * self.num_replicas))

    def __iter__(self) -> Iterator[list[int]]:
        epoch = self.durations, self.randomization_factor, self._dropped, self.seed, self.epoch
        batches = speech.semi_sorted(
            *epoch, max_samples=self.micro_batch_size, rank=self.rank, ranks=self.num_replicas, shuffle=self.shuffle
        )
        return iter(batches if self.shuffle else batches[::-1])  # unshuffled, NeMo starts with the shortest


@dataclass(frozen=True, slots=True)
class _Sample:
    id: int
    audio_file: str
    duration: float
    text_tokens: list[int]
    offset: float
    text_raw: str


class _Collection(list[_Sample]):
    @property
    def data(self) -> list[_Sample]:
        return self


class AudioToCharDataset(Dataset[Any]):
    """An item is the audio, its length, the tokens, their count and, if asked for, the item's index."""

    def __init__(
        self,
        manifest_filepath: Source | Sequence[Source],
        labels: Sequence[str],
        sample_rate: int,
        int_values: bool = False,
        augmentor: object = None,
        max_duration: float | None = None,
        min_duration: float | None = None,
        max_utts: int = 0,
        blank_index: int = -1,
        unk_index: int = -1,
        normalize: bool = True,
        trim: bool = False,
        bos_id: int | None = None,
        eos_id: int | None = None,
        pad_id: int = 0,
        parser: str | Callable[[str], list[int]] = "en",
        return_sample_id: bool = False,
        channel_selector: object = None,
        manifest_parse_func: object = None,
    ) -> None:
        unsupported = {"int_values": int_values, "augmentor": augmentor, "trim": trim}
        channels = {} if channel_selector == "average" else {"channel_selector": channel_selector}
        refuse("AudioToCharDataset", unsupported | channels | {"manifest_parse_func": manifest_parse_func})
        manifests = manifest_filepath.split(",") if isinstance(manifest_filepath, str) else manifest_filepath
        kept = speech.within(speech.utterances_in(manifests, trusting=True), min_duration, max_duration)
        self._utterances = speech.without(kept, [0 < (max_utts or 0) <= at for at in range(len(kept))], "past max_utts")
        texts = [utterance.text for utterance in self._utterances]
        if callable(parser):
            tokens = list(map(parser, texts))
        else:
            english = one_of("parser", parser, ("en", "base")) == "en"
            texts = [speech.normalised(text, labels, english) for text in texts] if normalize else texts
            tokens = speech.tokenized(texts, labels, unk_index, blank_index)
        collection = _Collection(
            _Sample(at, str(one.path), one.duration, ids, one.offset, one.text)
            for at, (one, ids) in enumerate(zip(self._utterances, tokens, strict=True))
        )
        self.manifest_processor = SimpleNamespace(collection=collection, bos_id=bos_id, eos_id=eos_id, pad_id=pad_id)
        self.labels, self.return_sample_id = labels, return_sample_id
        self._rate = whole("sample_rate", sample_rate, least=1)

    def __len__(self) -> int:
        return len(self._utterances)

    def __getitem__(self, index: Any) -> Any:
        if np.ndim(index):
            return [self[int(one)] for one in index]
        processor = self.manifest_processor
        audio = torch.from_numpy(speech.audio_of(self._utterances[index], self._rate))
        ids = [processor.bos_id, *processor.collection[index].text_tokens, processor.eos_id]
        tokens = torch.tensor([token for token in ids if token is not None], dtype=torch.int64)
        item = audio, torch.tensor(len(audio)), tokens, torch.tensor(len(tokens))
        return (*item, index) if self.return_sample_id else item

    def get_manifest_sample(self, sample_id: int) -> _Sample:
        return self.manifest_processor.collection[sample_id]

    def collate_fn(self, batch: Iterable[tuple[Any, ...]]) -> tuple[Tensor | None, ...]:
        return _speech_collate_fn(batch, self.manifest_processor.pad_id)

    _collate_fn = collate_fn


def _speech_collate_fn(batch: Iterable[tuple[Any, ...]], pad_id: int) -> tuple[Tensor | None, ...]:
    columns = list(zip(*batch, strict=True))
    if len(columns) not in (4, 5):
        raise ValueError(f"An item of batch has {len(columns)} parts. Pass a list of the dataset's items.")
    audio, lengths, tokens, counts, *ids = map(list, columns)
    heard = (None, None) if lengths[0] is None else (pad_sequence(audio, batch_first=True), torch.stack(lengths))
    said = pad_sequence(tokens, batch_first=True, padding_value=pad_id), torch.stack(counts)
    return *heard, *said, *(torch.tensor(column, dtype=torch.int32) for column in ids)
