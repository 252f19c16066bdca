"""Read and write NeMo's manifests: JSON Lines with `audio_filepath`, `text`, and perhaps `duration` and `offset`."""

import gzip
import json
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.files import whole_file
from evenbatch._support.reading.records import records_in
from evenbatch._support.reading.text import Fault, blocks_of, checked_text, opened, shown, text_of
from evenbatch._support.types import Source
from evenbatch.tasks.speech._audio import samples_of, seconds_in

_ROUNDING = 0.011  # seconds. A duration this close to the end of its file means the end.
_OVERRUN = 1.0  # seconds. Decoders disagree a little on the length of compressed audio.
_log = logging.getLogger("evenbatch")


@dataclass(frozen=True, slots=True)
class Utterance:
    """`duration` seconds of a file, from `offset` on. Made by `read_utterances`."""

    path: Path
    offset: float
    duration: float
    text: str
    _to_the_end: bool = field(default=True, repr=False)
    _where: str = field(default="", repr=False)


def audio_of(utterance: Utterance, rate: int, start: float = 0, stop: float = math.inf) -> NDArray[np.float32]:
    length = None if utterance._to_the_end and stop >= utterance.duration else min(stop, utterance.duration) - start
    try:
        return samples_of(utterance.path, rate, utterance.offset + start, length)
    except ValueError as error:
        raise ValueError(f"{utterance._where}{error}") from None


def read_utterances(manifests: Source | Sequence[Source]) -> list[Utterance]:
    """Read one manifest or several, gzipped or not. An audio file that cannot be read is named with its line."""
    return utterances_in(manifests, trusting=False)


def utterances_in(manifests: Source | Sequence[Source], trusting: bool) -> list[Utterance]:
    """If `trusting`, as NeMo is, a duration that runs past its file's end is kept, and the audio is read to the end."""
    utterances: list[Utterance] = []
    length_of = cache(seconds_in)
    for path in map(Path, [manifests] if isinstance(manifests, str | os.PathLike) else manifests):
        before = len(utterances)
        for where, record in manifest_records(path):
            try:
                utterances.append(_utterance(record, path.parent, f"{path}, {where}: ", length_of, trusting))
            except (Fault, ValueError, OSError) as error:
                raise ValueError(f"{path}, {where}: {getattr(error, 'problem', error)}") from None
        if len(utterances) == before:
            raise ValueError(f"{path}: there are no utterances in it. Make one with speech manifest.")
    return utterances


def manifest_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    with opened(path) as stream:
        for where, record in records_in(stream, ["audio_filepath"]):
            if not isinstance(record, dict):
                raise Fault('this is not an object. Give each utterance an "audio_filepath".', where)
            yield where, record


def write_records(path: Path, records: Iterable[Mapping[str, Any]], ensure_ascii: bool = False) -> None:
    text = "".join(json.dumps(record, ensure_ascii=ensure_ascii) + "\n" for record in records)
    stored = text.encode(errors="backslashreplace")  # a file name that is not valid UTF-8 becomes a JSON escape
    with whole_file(path) as out:
        out.write(gzip.compress(stored) if path.suffix == ".gz" else stored)


def without(utterances: Sequence[Utterance], unwanted: Sequence[bool], why: str) -> list[Utterance]:
    """Leave some out, and say how many."""
    if gone := [utterance for utterance, leave in zip(utterances, unwanted, strict=True) if leave]:
        hours, first = sum(utterance.duration for utterance in gone) / 3600, gone[0]._where + gone[0].path.name
        _log.warning(
            "Left out %d of %d utterances (%.3g hours) %s. The first is %s",
            len(gone),
            len(utterances),
            hours,
            why,
            first,
        )
    return [utterance for utterance, leave in zip(utterances, unwanted, strict=True) if not leave]


def within(utterances: Sequence[Utterance], shortest: float | None, longest: float | None) -> list[Utterance]:
    low, high = shortest or 0, longest or math.inf
    kept = without(utterances, [utterance.duration < low for utterance in utterances], f"shorter than {low:g} s")
    return without(kept, [utterance.duration > high for utterance in kept], f"longer than {high:g} s")


def _utterance(
    record: dict[str, Any], folder: Path, where: str, length_of: Callable[[Path], float], trusting: bool
) -> Utterance:
    fields = {name.casefold(): value for name, value in record.items() if value is not None}
    path = _located(fields.get("audio_filepath", fields.get("audio_filename")), "audio_filepath", folder)
    if "text" not in fields and "text_filepath" in fields:
        fields["text"] = transcript_in(_located(fields["text_filepath"], "text_filepath", folder))
    if not isinstance(text := fields.get("text"), str):
        raise Fault(f'"text" is {shown(text)}. Give the transcript as a string, which may be empty.')
    offset, length = _seconds(fields, "offset"), length_of(path)
    left, duration = length - offset, _seconds(fields, "duration")
    if left < 0 or (offset and not left) or (duration > left + _OVERRUN and not trusting):
        raise Fault(f"it ends at {offset + duration:g} s, but {path} lasts {length:g} s. Give the times in seconds.")
    duration = duration if duration and (trusting or duration < left + _ROUNDING) else left
    return Utterance(path, offset, duration, checked_text(text, 0), duration > left - _ROUNDING, where)


def transcript_in(path: Path) -> str:
    with opened(path) as stream:
        return " ".join(checked_text("".join(blocks_of(text_of(stream))), 1, "lines").split())


def _located(name: object, key: str, folder: Path) -> Path:
    """A relative path starts at the manifest, or failing that at the working folder."""
    if not isinstance(name, str) or not name:
        raise Fault(f'"{key}" is {shown(name)}. Give the path of a file.')
    given = Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises for a name such as "~take2.wav"
    return next((path for path in (folder / given, given) if path.is_file()), folder / given)


def _seconds(fields: dict[str, Any], name: str) -> float:
    value = fields.get(name, 0)
    try:
        if not isinstance(value, bool) and 0 <= (seconds := float(value)) < math.inf:
            return seconds
    except (ValueError, TypeError, OverflowError):
        pass
    raise Fault(f'"{name}" is {shown(value)}. Give it in seconds, zero or more, or leave it out.')
