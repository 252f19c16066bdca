"""Turn what is to be transcribed into utterances: files, folders, corpora and arrays."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from evenbatch._support.checks import whole
from evenbatch._support.reading.folders import files_under
from evenbatch._support.types import Source
from evenbatch.tasks.speech._audio import SUFFIXES, Recording, check_channel, seconds_in
from evenbatch.tasks.speech._corpora import audio_files, is_corpus, read_utterances
from evenbatch.tasks.speech._utterance import Utterance

Audio = Source | Utterance | tuple[Any, int] | Mapping[str, Any]
_MOST_AVERAGED = 8  # channels. More rows than this are likelier to be a batch of recordings.
_LOWEST_RATE, _HIGHEST_RATE = 1000, 768_000
_WHAT_TO_PASS = "Pass a path, an utterance, or a pair of samples and their rate, such as (samples, 16000)."


def expand(
    names: Sequence[str], channel: int | None, allow_damage: bool, prefer_corpus: bool
) -> tuple[list[str | Utterance], list[str]]:
    """The files and utterances that some paths stand for, and the paths that are corpora.

    A folder may hold both audio and a list of it. It stands for the list only with `prefer_corpus`.
    """
    audio: list[str | Utterance] = []
    corpora = []
    for name in names:
        if is_corpus(name) and (prefer_corpus or not _holds_audio(Path(name))):
            corpora.append(name)
            audio += read_utterances(name, channel=channel, allow_damage=allow_damage, need_texts=False)
        else:
            audio += audio_files([name])
    return audio, corpora


def _holds_audio(path: Path) -> bool:
    return any(file.suffix.lower() in SUFFIXES for file in files_under(path))


def label_of(audio: str | Utterance) -> str:
    """A file's path. A part of a file has its times after a #, as in a media URL, and then its channel."""
    if isinstance(audio, str):
        return audio
    is_whole = audio._to_the_end and not audio.offset
    parts = [] if is_whole else [f"t={audio.offset:.3f},{audio.offset + audio.duration:.3f}"]
    parts += [] if audio._channel is None else [f"channel={audio._channel}"]
    return f"{audio.path}#{'&'.join(parts)}" if parts else str(audio.path)


def utterances_of(audio: Sequence[Audio], channel: int | None, allow_damage: bool) -> Iterator[Utterance | str]:
    """Each as an utterance or, for a file that cannot be read, the reason."""
    if isinstance(audio, str | os.PathLike | Mapping | Utterance | np.ndarray | Tensor):
        raise TypeError(f"files is one {type(audio).__name__}. Pass a list of paths, or of (samples, rate) pairs.")
    channel = None if channel is None else whole("channel", channel, least=0)
    for index, item in enumerate(audio):
        if isinstance(item, Utterance):
            picked = channel if item._channel is None else item._channel
            yield replace(item, _channel=picked, _allow_damage=item._allow_damage or allow_damage)
        elif isinstance(item, str | os.PathLike):
            yield _of_file(Path(item), channel, allow_damage)
        else:
            yield _of_array(item, f"files[{index}]", channel)


def _of_file(path: Path, channel: int | None, allow_damage: bool) -> Utterance | str:
    try:
        length = seconds_in(Recording(path), channel)
    except ValueError as error:
        is_listing = path.is_file() and is_corpus(str(path))
        return f"{path} is a corpus. Pass read_utterances(path, need_texts=False)." if is_listing else str(error)
    return Utterance(path, 0, length, "", _channel=channel, _allow_damage=allow_damage)


def _of_array(item: Any, name: str, channel: int | None) -> Utterance:
    if isinstance(item, Mapping) and item.keys() >= {"array", "sampling_rate"}:
        item = item["array"], item["sampling_rate"]
    if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], Real)):
        raise TypeError(f"{name} is a {type(item).__name__}, with no sample rate after it. {_WHAT_TO_PASS}")
    samples, rate = item
    if not _LOWEST_RATE <= rate <= _HIGHEST_RATE or rate % 1:
        raise ValueError(f"{name} has a sample rate of {rate}. Give it in Hz, such as 16000.")
    if isinstance(samples, Tensor):
        samples = (samples.float() if samples.is_floating_point() else samples).numpy(force=True)
    frames = np.asarray(samples)
    if frames.ndim not in (1, 2) or (frames.ndim == 2 and not min(frames.shape)):
        raise ValueError(f"{name} has the shape {frames.shape}. Pass one recording, with at most one axis of channels.")
    if frames.dtype.kind != "f" and frames.dtype not in (np.int16, np.int32):
        raise TypeError(f"{name} holds {frames.dtype} values. Pass floats, int16 or int32.")
    frames = frames[:, None] if frames.ndim == 1 else frames.T if frames.shape[0] < frames.shape[1] else frames
    if channel is None and frames.shape[1] > _MOST_AVERAGED:
        raise ValueError(f"{name} has {frames.shape[1]} channels. Pass one recording in each pair, or pick a channel.")
    check_channel(name, channel, frames.shape[1])
    return Utterance(Path(name), 0, len(frames) / rate, "", _channel=channel, _array=(frames, int(rate)))
