"""Tell a corpus's layout, list its utterances, and check each against its audio."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path

from evenbatch._support.checks import whole
from evenbatch._support.reading.text import Fault
from evenbatch._support.types import Source
from evenbatch.tasks._splits import check_one_split
from evenbatch.tasks.speech._audio import Measured, Recording, check_channel, check_ending, measure
from evenbatch.tasks.speech._corpora._entry import Entry, lines_in
from evenbatch.tasks.speech._corpora._fields import OVERRUN, ROUNDING, channel_in, needs_audio, segment_in
from evenbatch.tasks.speech._corpora._kaldi import kaldi_entries
from evenbatch.tasks.speech._corpora._lhotse import cut_entries, is_lhotse
from evenbatch.tasks.speech._corpora._nemo import entry_of, is_skipped, manifest_records
from evenbatch.tasks.speech._corpora._tarred import NotGiven, Shards, expanded
from evenbatch.tasks.speech._utterance import Utterance

LISTS = ("wav.scp", "metadata.csv", "metadata.jsonl", "metadata.parquet", "tarred_audio_manifest.json")
_log = logging.getLogger("evenbatch")


def read_utterances(
    manifests: Source | Sequence[Source], *, channel: int | None = None, allow_damage: bool = False
) -> list[Utterance]:
    """Read one corpus or several. An audio file that cannot be read is named with its line.

    Args:
        manifests: Each is NeMo's manifest, tarred or not, Lhotse's cuts, a Kaldi folder, or a folder with a
            `metadata.csv`. Files may be gzipped.
        channel: The one to read, from 0, where the corpus names none. By default they are averaged.
        allow_damage: Use audio that ends abruptly, or has parts that cannot be decoded.
    """
    channel = None if channel is None else whole("channel", channel, least=0)
    return utterances_in(manifests, channel, allow_damage=allow_damage)


def utterances_in(
    manifests: Source | Sequence[Source],
    channel: int | None,
    trusting: bool = False,
    shards: Shards | None = None,
    allow_damage: bool = False,
) -> list[Utterance]:
    """If `trusting`, as NeMo is, a duration is kept whatever its file's length, and the audio is read to the end."""
    utterances: list[Utterance] = []
    reader = _Reader(channel, trusting, allow_damage)
    for path in _lists_of(manifests):
        before, splits = len(utterances), set()
        for entry in _entries(path, channel, shards):
            try:
                utterances.append(reader.utterance(entry))
            except (Fault, ValueError) as error:
                raise ValueError(f"{entry.where}: {error}") from None
            splits.add(str((entry.fields or {}).get("split")))
        if len(utterances) == before:
            raise ValueError(f"{path}: there are no utterances in it. Make a manifest with speech manifest.")
        check_one_split(path, splits)
    reader.check_no_end_is_lost()
    return utterances


def files_of(manifests: Source | Sequence[Source], channel: int | None) -> Iterator[Path]:
    """The files that some corpora are read from, and those that they list."""
    for path in _lists_of(manifests):
        yield from (path, *(path.with_name(name) for name in ("text", "segments") if path.name == "wav.scp"))
        for entry in _entries(path, channel, None):
            yield entry.recording.path
            if isinstance(transcript := (entry.fields or {}).get("text_filepath"), Path):
                yield transcript


def _lists_of(manifests: Source | Sequence[Source]) -> Iterator[Path]:
    for given in [manifests] if isinstance(manifests, str | os.PathLike) else manifests:
        for path in map(Path, expanded(os.fspath(given))):
            yield _list_in(path) if path.is_dir() else path


def _list_in(folder: Path) -> Path:
    if found := next((folder / name for name in LISTS if (folder / name).is_file()), None):
        return found
    if inner := sorted({str(path.parent) for name in LISTS for path in folder.glob(f"*/{name}")}):
        raise ValueError(f"{folder} holds corpora, and is not one. Name those to use: {', '.join(inner[:10])}.")
    raise ValueError(f"{folder} has none of {', '.join(LISTS)}. Make a manifest of it with speech manifest.")


def _entries(path: Path, channel: int | None, shards: Shards | None) -> Iterator[Entry]:
    if path.name == "wav.scp":
        return kaldi_entries(path.parent)
    column = "audio_filepath"
    if path.name.lower().startswith("metadata") and {".csv", ".tsv"} & set(map(str.lower, path.suffixes)):
        head = [line.casefold() for _, line in islice(lines_in(path), 20)]
        if not any(column in line for line in head):
            column = "file_name"
            if head and "|" in head[0] and not any(column in line for line in head):
                return _ljspeech_entries(path)
    return _record_entries(path, column, channel, shards or Shards(path))


def _ljspeech_entries(path: Path) -> Iterator[Entry]:
    """A line is `id|text`, or `id|text|text with its numbers spelt out`, and the audio is `wavs/id.wav`."""
    for where, line in lines_in(path):
        name, *texts = line.split("|")
        if len(texts) not in (1, 2):
            raise ValueError(f"{where}: this is not id|text, or id|text|normalised text. Correct it.")
        places = [path.parent / folder / (name + suffix) for folder in ("wavs", "") for suffix in (".wav", "")]
        yield Entry(where, Recording(next(filter(Path.is_file, places), places[0])), (texts[-1] or texts[0]).strip())


def _record_entries(path: Path, column: str, channel: int | None, shards: Shards) -> Iterator[Entry]:
    left_out, supervisions = Counter[str](), set()
    for line, record in manifest_records(path, column):
        where = f"{path}, {line}"
        try:
            if "audio_filepath" in record or "file_name" in record or not is_lhotse(record):
                if is_skipped(record):
                    left_out['lines that are marked "_skipme"'] += 1
                else:
                    yield entry_of(record, where, path.parent, shards)
                continue
            entries = cut_entries(record, where, path.parent, channel)
        except NotGiven:
            left_out["lines whose audio is in none of the tar files given"] += 1
            continue
        except (Fault, ValueError, OSError) as error:
            raise ValueError(f"{where}: {getattr(error, 'problem', error)}") from None
        left_out["cuts with no supervision"] += not entries
        for entry in entries:
            if (key := entry._replace(where="", offset=round(entry.offset, 3))) in supervisions:
                left_out["supervisions that an earlier cut has too"] += 1
            else:
                supervisions.add(key)
                yield entry
    for what, count in (+left_out).items():
        _log.warning("Left out %d %s, in %s.", count, what, path)


class _Reader:
    """Checks entries against their audio, which is measured once a file."""

    def __init__(self, channel: int | None, trusting: bool, allow_damage: bool) -> None:
        self._channel, self._trusting, self._allow_damage = channel, trusting, allow_damage
        self._measure: Callable[[Recording], Measured] = cache(measure)
        self._shortened: list[Entry] = []  # lines with no offset whose duration stops short of their file's end
        self._segmented: set[Recording] = set()  # files in which some line starts later than 0

    def utterance(self, entry: Entry) -> Utterance:
        where, recording, text, offset, duration, channel, fields = entry
        member = recording if recording.member else None
        made = partial(
            Utterance,
            recording.path / recording.member,
            text=text,
            _where=f"{where}: ",
            _member=member,
            _allow_damage=self._allow_damage,
        )
        if self._trusting and fields and fields.get("token_labels"):
            raise Fault('"token_labels" is not read, as the tokens are made from "text". Remove the field.')
        if self._trusting and member and duration and not needs_audio(fields or {}):  # listing has shown it is there
            return made(offset, duration, _to_the_end=False, _channel=self._channel)

        measured = self._measure(recording)
        length, has_offset = measured.seconds, fields is None or "offset" in fields
        if fields is not None:
            channel = channel_in(fields, measured.channels)
            if not has_offset and (segment := segment_in(fields, duration, length)):
                (offset, duration), has_offset = segment, True
        channel = self._channel if channel is None else channel
        check_channel(recording, channel, measured.channels)
        left = length - offset
        if left < 0 or (offset and not left) or (duration > left + OVERRUN and not self._trusting):
            raise Fault(
                f"it ends at {offset + duration:g} s, but {recording} lasts {length:g} s. Give the times in seconds."
            )
        if not (duration or self._allow_damage):  # a duration has just been checked against the length
            check_ending(recording, measured)
        if offset:
            self._segmented.add(recording)
        if not (has_offset or self._trusting) and 0 < duration < length - OVERRUN:
            self._shortened.append(entry)
        duration = duration if duration and (self._trusting or duration < left + ROUNDING) else left
        return made(offset, duration, _to_the_end=duration > left - ROUNDING, _channel=channel)

    def check_no_end_is_lost(self) -> None:
        """The first of several segments of a file may leave its offset out."""
        if entries := [entry for entry in self._shortened if entry.recording not in self._segmented]:
            first = entries[0]
            raise ValueError(
                f'{first.where}: "duration" is {first.duration:g}, but {first.recording} lasts '
                f'{self._measure(first.recording).seconds:g} s. Remove "duration" to read it all, or add "offset": 0 '
                f"if the transcript is of its start alone. Such lines: {len(entries):,}."
            )
