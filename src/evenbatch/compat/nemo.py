"""NeMo's semi-sorted sampler, datasets and manifests. docs/migrating.md lists what differs."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from os import PathLike
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import evenbatch.tasks.speech._internal as speech  # isort: skip - first, so that a missing package names its extra

import jiwer
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, DistributedSampler, IterableDataset, get_worker_info

from evenbatch._support.checks import checked_sizes, number, one_of, whole
from evenbatch._support.random import key_of
from evenbatch._support.types import Source
from evenbatch.compat._lacking import lacking
from evenbatch.compat._perturbations import (
    AudioAugmentor,
    GainPerturbation,
    NoisePerturbation,
    SpeedPerturbation,
    WhiteNoisePerturbation,
    process_augmentations,
)
from evenbatch.compat._refuse import refuse
from evenbatch.sampler._internal import Draws, find_ranks

__all__ = [
    "AudioAugmentor",
    "AudioToBPEDataset",
    "AudioToCharDataset",
    "GainPerturbation",
    "NoisePerturbation",
    "SemiSortBatchSampler",
    "SpeedPerturbation",
    "TarredAudioToCharDataset",
    "WhiteNoisePerturbation",
    "_speech_collate_fn",
    "get_char_dataset",
    "get_semi_sorted_batch_sampler",
    "process_augmentations",
    "read_manifest",
    "word_error_rate",
    "write_manifest",
]

__getattr__ = lacking(
    __name__,
    "NeMo",
    "To train or transcribe, run evenbatch speech. For the rest, use NeMo.",
    {"TarredAudioToBPEDataset": "Use NeMo's own, or AudioToBPEDataset with the tarred set's manifest."},
)

_log = logging.getLogger("evenbatch")

# From a config's keys to the arguments that they set.
_DATASET_KEYS = {
    **{key: key for key in ("manifest_filepath", "labels", "sample_rate", "int_values", "parser", "channel_selector")},
    **{key: key for key in ("min_duration", "max_duration", "max_utts", "blank_index", "unk_index")},
    "return_sample_id": "return_sample_id",
    "normalize_transcripts": "normalize",
    "trim_silence": "trim",
}
_SAMPLER_KEYS = {
    "shuffle": "batch_shuffle",
    "drop_last": "drop_last",
    "randomization_factor": "randomization_factor",
    "semi_sort_sampler_seed": "seed",
}


def read_manifest(manifest: Source) -> list[dict[str, Any]]:
    """Return a manifest's records, with their fields as written. No audio is opened."""
    return [record for _, record in speech.manifest_records(Path(manifest))]


def write_manifest(output_path: Source, target_manifest: list[dict[str, Any]], ensure_ascii: bool = True) -> None:
    """Write the records as JSON Lines. The file appears whole or not at all."""
    speech.write_records(Path(output_path), target_manifest, ensure_ascii)


class SemiSortBatchSampler(DistributedSampler[list[int]]):
    """Batches of like duration, after noise of ± `randomization_factor` × the durations' range ÷ 2.

    Each loop has new noise and a new order, with or without `set_epoch`. A peek at one batch changes nothing.
    """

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
        place = find_ranks(whole("global_rank", global_rank, least=0), whole("world_size", world_size, least=1), None)
        self.rank, self.num_replicas, self.epoch, self.seed = place.rank, place.ranks, 0, whole("seed", seed)
        self.durations = checked_sizes(np.asarray(durations, float))[:, 0]
        self.micro_batch_size = whole("batch_size", batch_size, least=1)
        self.shuffle, self.drop_last = bool(batch_shuffle), bool(drop_last)
        factor = 0.1 if randomization_factor is None else randomization_factor
        self.randomization_factor = number("randomization_factor", factor, "Pass zero or more.", least=0)
        self._dropped = len(self.durations) % self.micro_batch_size if drop_last else 0
        self._loops, self._draws = 0, Draws()  # since `set_epoch`, and of the last

    def __len__(self) -> int:
        return -(-(len(self.durations) - self._dropped) // (self.micro_batch_size * self.num_replicas))

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop that epoch's first, which is the same in every run."""
        self.epoch, self._loops, self._draws = epoch, 0, Draws()

    def __iter__(self) -> Iterator[list[int]]:
        self._loops += self._draws.taken > 1 or self._draws.ended
        self._draws = draws = Draws()
        draws.find_loader(self)
        seed = key_of(self.seed, self._loops) if self._loops else self.seed
        epoch = self.durations, self.randomization_factor, self._dropped, seed, self.epoch
        batches = speech.semi_sorted(
            *epoch, max_samples=self.micro_batch_size, rank=self.rank, ranks=self.num_replicas, shuffle=self.shuffle
        )
        for batch in batches if self.shuffle else batches[::-1]:  # unshuffled, NeMo starts with the shortest
            draws.drawn += 1
            yield batch
        draws.exhausted = True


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


class _Items:
    """What the datasets share. An item is the audio, its length, the tokens, their count and perhaps its index."""

    _augmentor: AudioAugmentor | None

    def _hold(
        self,
        utterances: list[speech.Utterance],
        tokens: list[list[int]],
        sample_rate: int,
        return_sample_id: bool,
        **ids: int | None,
    ) -> None:
        collection = _Collection(
            _Sample(at, str(one.path), one.duration, own, one.offset, one.text)
            for at, (one, own) in enumerate(zip(utterances, tokens, strict=True))
        )
        self.manifest_processor, self.return_sample_id = SimpleNamespace(collection=collection, **ids), return_sample_id
        self._utterances, self._rate = utterances, whole("sample_rate", sample_rate, least=1)

    def __len__(self) -> int:
        return len(self._utterances)

    def _item(self, index: Any) -> Any:
        if np.ndim(index):
            return [self._item(int(one)) for one in index]
        processor = self.manifest_processor
        samples = speech.audio_of(self._utterances[index], self._rate)
        audio = torch.from_numpy(self._augmentor._apply(samples, self._rate) if self._augmentor else samples)
        ids = [processor.bos_id, *processor.collection[index].text_tokens, processor.eos_id]
        tokens = torch.tensor([token for token in ids if token is not None], dtype=torch.int64)
        item = audio, torch.tensor(len(audio)), tokens, torch.tensor(len(tokens))
        return (*item, index) if self.return_sample_id else item

    def get_manifest_sample(self, sample_id: int) -> _Sample:
        """Return a sample's `audio_file`, `offset`, `duration`, `text_raw` and `text_tokens`, without its audio."""
        return self.manifest_processor.collection[sample_id]

    def collate_fn(self, batch: Iterable[tuple[Any, ...]]) -> tuple[Tensor | None, ...]:
        """Pad a list of this dataset's items into a batch. Pass it to the `DataLoader`."""
        return _speech_collate_fn(batch, self.manifest_processor.pad_id)

    _collate_fn = collate_fn


class AudioToCharDataset(_Items, Dataset[Any]):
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
        _refuse(self, int_values, trim, manifest_parse_func)
        self._augmentor = process_augmentations(augmentor)
        kept = _utterances(manifest_filepath, min_duration, max_duration, max_utts, _channel(self, channel_selector))
        tokens = _characters(kept, labels, parser, normalize, unk_index, blank_index)
        self._hold(kept, tokens, sample_rate, return_sample_id, bos_id=bos_id, eos_id=eos_id, pad_id=pad_id)
        self.labels = labels

    def __getitem__(self, index: Any) -> Any:
        return self._item(index)


class AudioToBPEDataset(_Items, Dataset[Any]):
    """As `AudioToCharDataset`, with the tokens of NeMo's `tokenizer.text_to_ids`, or of a transformers tokenizer."""

    def __init__(
        self,
        manifest_filepath: Source | Sequence[Source],
        tokenizer: Any,
        sample_rate: int,
        int_values: bool = False,
        augmentor: object = None,
        max_duration: float | None = None,
        min_duration: float | None = None,
        max_utts: int = 0,
        trim: bool = False,
        use_start_end_token: bool = True,
        return_sample_id: bool = False,
        channel_selector: object = None,
        manifest_parse_func: object = None,
    ) -> None:
        _refuse(self, int_values, trim, manifest_parse_func)
        self._augmentor = process_augmentations(augmentor)
        if hasattr(tokenizer, "tokenizers_dict"):
            raise ValueError("AudioToBPEDataset does not support an aggregate tokenizer. Pass one language's.")
        kept = _utterances(manifest_filepath, min_duration, max_duration, max_utts, _channel(self, channel_selector))
        encode = getattr(tokenizer, "text_to_ids", None) or partial(tokenizer.encode, add_special_tokens=False)
        bos, eos, pad = (  # to NeMo, an id of 0 or less means that there is no such token
            max(getattr(tokenizer, f"{name}_id", getattr(tokenizer, f"{name}_token_id", None)) or 0, 0)
            for name in ("bos", "eos", "pad")
        )
        ends = {"bos_id": bos * use_start_end_token or None, "eos_id": eos * use_start_end_token or None}
        tokens: list[list[int]] = [encode(one.text) if one.text else [] for one in kept]
        self._hold(kept, tokens, sample_rate, return_sample_id, pad_id=pad, **ends)

    def __getitem__(self, index: Any) -> Any:
        return self._item(index)


class TarredAudioToCharDataset(_Items, IterableDataset[Any]):
    """The items of `AudioToCharDataset`, read from tar files. As in NeMo, its length is that of all ranks together."""

    def __init__(
        self,
        audio_tar_filepaths: Source | Sequence[Source],
        manifest_filepath: Source | Sequence[Source],
        labels: Sequence[str],
        sample_rate: int,
        int_values: bool = False,
        augmentor: object = None,
        shuffle_n: int = 0,
        min_duration: float | None = None,
        max_duration: float | None = None,
        blank_index: int = -1,
        unk_index: int = -1,
        normalize: bool = True,
        trim: bool = False,
        bos_id: int | None = None,
        eos_id: int | None = None,
        parser: str | Callable[[str], list[int]] = "en",
        pad_id: int = 0,
        shard_strategy: str = "scatter",
        shard_manifests: bool = False,
        global_rank: int = 0,
        world_size: int = 0,
        return_sample_id: bool = False,
        manifest_parse_func: object = None,
    ) -> None:
        _refuse(self, int_values, trim, manifest_parse_func)
        self._augmentor = process_augmentations(augmentor)
        ranks = whole("world_size", world_size, least=0) or 1
        place = find_ranks(whole("global_rank", global_rank, least=0), ranks, None)
        scattered = one_of("shard_strategy", shard_strategy, ("scatter", "replicate")) == "scatter"
        self._rank, self._reach = (place.rank, ranks) if scattered else (0, 1), whole("shuffle_n", shuffle_n, least=0)
        patterns = [audio_tar_filepaths] if isinstance(audio_tar_filepaths, str | PathLike) else audio_tar_filepaths
        shards = speech.Shards(given=[Path(name) for pattern in patterns for name in speech.expanded(str(pattern))])
        kept = _utterances(manifest_filepath, min_duration, max_duration, 0, None, shards)
        if repeated := -len(kept) % self._rank[1]:
            _log.warning("To give all ranks as many utterances, %d of %d are served twice.", repeated, len(kept))
        tokens = _characters(kept, labels, parser, normalize, unk_index, blank_index)
        self._hold(kept, tokens, sample_rate, return_sample_id, bos_id=bos_id, eos_id=eos_id, pad_id=pad_id)
        self.labels = labels

    def __iter__(self) -> Iterator[Any]:
        worker = (info.id, info.num_workers) if (info := get_worker_info()) else (0, 1)
        seed = int(torch.randint(2**62, ())) if self._reach else 0  # a loader seeds its workers anew in each epoch
        return map(self._item, speech.served(self._utterances, self._rank, worker, self._reach, seed))


def get_char_dataset(config: Mapping[str, Any], augmentor: object = None) -> AudioToCharDataset:
    """Make the dataset that a config's section describes, such as `train_ds`. As in NeMo, it ignores other keys."""
    if missing := [key for key in ("manifest_filepath", "labels", "sample_rate") if config.get(key) is None]:
        raise ValueError(f"config has no {missing[0]}. Add it.")
    arguments = {argument: config[key] for key, argument in _DATASET_KEYS.items() if key in config}
    arguments.setdefault("normalize", False)
    return AudioToCharDataset(**arguments, augmentor=augmentor)


def get_semi_sorted_batch_sampler(model: Any, dataset: Any, config: Mapping[str, Any]) -> SemiSortBatchSampler:
    """Make a dataset's sampler from a config's section. Of `model`, only `global_rank` and `world_size` are read."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "manifest_processor"):
        raise ValueError(f"dataset is a {type(dataset).__name__}. Pass an AudioToCharDataset or an AudioToBPEDataset.")
    durations = [sample.duration for sample in dataset.manifest_processor.collection.data]
    arguments = {argument: config[key] for key, argument in _SAMPLER_KEYS.items() if key in config}
    return SemiSortBatchSampler(model.global_rank, model.world_size, durations, config["batch_size"], **arguments)


def word_error_rate(hypotheses: Sequence[str], references: Sequence[str], use_cer: bool = False) -> float:
    """Return the errors in all the texts, as a share of the references' words or characters. With none, infinity."""
    if isinstance(hypotheses, str) or isinstance(references, str):
        raise TypeError("hypotheses or references is one string. Pass a list of them.")
    if len(hypotheses) != len(references):
        raise ValueError(f"There are {len(hypotheses)} hypotheses and {len(references)} references. Give each one.")

    def split(texts: list[str]) -> list[list[str]]:
        return [list(text) if use_cer else text.split() for text in texts]

    if not any(split(list(references))):
        return math.inf
    return jiwer.wer(list(references), list(hypotheses), split, split)  # type: ignore[arg-type]


def _refuse(dataset: _Items, int_values: bool, trim: bool, manifest_parse_func: object) -> None:
    refuse(type(dataset).__name__, {"int_values": int_values, "trim": trim, "manifest_parse_func": manifest_parse_func})


def _channel(dataset: _Items, selector: object) -> int | None:
    if isinstance(selector, Integral) and not isinstance(selector, bool):
        return whole("channel_selector", selector, least=0)
    refuse(type(dataset).__name__, {} if selector == "average" else {"channel_selector": selector})
    return None


def _utterances(
    manifests: Source | Sequence[Source],
    shortest: float | None,
    longest: float | None,
    most: int,
    channel: int | None,
    shards: speech.Shards | None = None,
) -> list[speech.Utterance]:
    paths = manifests.split(",") if isinstance(manifests, str) else manifests
    kept = speech.within(speech.utterances_in(paths, channel, trusting=True, shards=shards), shortest, longest)
    return speech.without(kept, [0 < (most or 0) <= at for at in range(len(kept))], "past max_utts")


def _characters(
    utterances: list[speech.Utterance],
    labels: Sequence[str],
    parser: str | Callable[[str], list[int]],
    normalize: bool,
    unknown: int,
    blank: int,
) -> list[list[int]]:
    texts = [utterance.text for utterance in utterances]
    if callable(parser):
        return list(map(parser, texts))
    english = one_of("parser", parser, ("en", "base")) == "en"
    texts = [speech.normalised(text, labels, english) for text in texts] if normalize else texts
    return speech.tokenized(texts, labels, unknown, blank)


def _speech_collate_fn(batch: Iterable[tuple[Any, ...]], pad_id: int) -> tuple[Tensor | None, ...]:
    """Return the audio padded with zeros, its lengths, the tokens padded with `pad_id`, their counts and any ids."""
    columns = list(zip(*batch, strict=True))
    if len(columns) not in (4, 5):
        raise ValueError(f"An item of batch has {len(columns)} parts. Pass a list of the dataset's items.")
    audio, lengths, tokens, counts, *ids = map(list, columns)
    heard = (None, None) if lengths[0] is None else (pad_sequence(audio, batch_first=True), torch.stack(lengths))
    said = pad_sequence(tokens, batch_first=True, padding_value=pad_id), torch.stack(counts)
    return *heard, *said, *(torch.tensor(column, dtype=torch.int32) for column in ids)
