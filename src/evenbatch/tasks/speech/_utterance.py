"""An utterance, its audio, and how some are left out."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch.tasks.speech._audio import Recording, mono_at, samples_of
from evenbatch.training._internal import digest_of

_log = logging.getLogger("evenbatch")


@dataclass(frozen=True, slots=True)
class Utterance:
    """`duration` seconds of a file, from `offset` on. Made by `read_utterances`.

    The `path` of a tar file's member is the tar file's, then the member's name. That of audio inside a Parquet or
    Arrow file is that file's, then the row's number with a hash of its audio, then the name that the row gives.
    """

    path: Path
    offset: float
    duration: float
    text: str
    _to_the_end: bool = field(default=True, repr=False)
    _where: str = field(default="", repr=False)
    _channel: int | None = field(default=None, repr=False)
    _member: Recording | None = field(default=None, repr=False)
    _allow_damage: bool = field(default=False, repr=False)
    _notes: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)  # such as its id and speaker
    _array: tuple[NDArray[Any], int] | None = field(default=None, repr=False, compare=False)  # frames, and their rate


def named(utterance: Utterance) -> str:
    return utterance._where + utterance.path.name


def audio_key(utterance: Utterance) -> tuple[bytes, float, int]:
    """Equal for two utterances that start at one place in one channel of a recording, or of its copies."""
    recording = utterance._member or Recording(utterance.path)
    return recording.fingerprint(), round(utterance.offset, 1), utterance._channel or 0


def utterances_digest(utterances: Sequence[Utterance]) -> str:
    return digest_of(
        (utterance.path.name, utterance.offset, utterance.text, *{utterance._channel} - {None})
        for utterance in utterances
    )


def audio_of(utterance: Utterance, rate: int, start: float = 0, stop: float = math.inf) -> NDArray[np.float32]:
    length = None if utterance._to_the_end and stop >= utterance.duration else min(stop, utterance.duration) - start
    if utterance._array:
        return _part_of_array(utterance, *utterance._array, rate, start, length)
    recording = utterance._member or Recording(utterance.path)
    try:
        return samples_of(
            recording, rate, utterance.offset + start, length, utterance._channel, utterance._allow_damage
        )
    except ValueError as error:
        raise ValueError(f"{utterance._where}{error}") from None


def _part_of_array(
    utterance: Utterance, frames: NDArray[Any], stored_rate: int, rate: int, start: float, length: float | None
) -> NDArray[np.float32]:
    count = None if length is None else round(length * stored_rate)
    part = frames[round(start * stored_rate) :][:count].astype(np.float32)
    if frames.dtype.kind == "i":
        part /= -np.iinfo(frames.dtype).min
    if not np.isfinite(part).all():
        raise ValueError(f"{utterance.path} holds values that are not finite. Replace them, as numpy.nan_to_num does.")
    return mono_at(part, stored_rate, rate, utterance._channel)


def without(utterances: Sequence[Utterance], unwanted: Sequence[bool], why: str, timed: bool = True) -> list[Utterance]:
    """Leave some out, and say how many."""
    if gone := [utterance for utterance, leave in zip(utterances, unwanted, strict=True) if leave]:
        hours, first = sum(utterance.duration for utterance in gone) / 3600, named(gone[0])
        _log.warning(
            "Left out %d of %d utterances%s %s. The first is %s",
            len(gone),
            len(utterances),
            f" ({hours:.3g} hours)" if timed else "",
            why,
            first,
        )
    return [utterance for utterance, leave in zip(utterances, unwanted, strict=True) if not leave]


def within(utterances: Sequence[Utterance], shortest: float | None, longest: float | None) -> list[Utterance]:
    low, high = shortest or 0, longest or math.inf
    kept = without(utterances, [utterance.duration < low for utterance in utterances], f"shorter than {low:g} s")
    return without(kept, [utterance.duration > high for utterance in kept], f"longer than {high:g} s")
