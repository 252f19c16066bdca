"""Read and write NeMo's manifests: JSON Lines with `audio_filepath`, `text`, and perhaps `duration` and `offset`.

The `metadata.csv` of Hugging Face's audio folders differs only in its columns' names.
"""

import gzip
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

from evenbatch._support.files import write_whole
from evenbatch._support.reading.records import records_in
from evenbatch._support.reading.text import Fault, opened
from evenbatch.tasks.speech._audio import Recording
from evenbatch.tasks.speech._corpora._entry import Entry, located, seconds, transcript, transcript_in
from evenbatch.tasks.speech._corpora._fields import check_followed
from evenbatch.tasks.speech._corpora._tarred import Shards

_AUDIO = ("audio_filepath", "audio_filename", "audio_file", "file_name", "audio")
_TEXT = ("text", "normalized_text", "transcription", "transcript", "sentence")
_SUPERSEDED = (*_AUDIO, *_TEXT, "text_filepath", "shard_id", "confidence", "words")  # in a manifest of new transcripts


def manifest_records(path: Path, column: str = "audio_filepath") -> Iterator[tuple[str, dict[str, Any]]]:
    with opened(path) as stream:
        for where, record in records_in(stream, [column]):
            if not isinstance(record, dict):
                raise Fault(f'this is not an object. Give each utterance an "{column}".', where)
            yield where, record


def write_records(path: Path, records: Iterable[Mapping[str, Any]], ensure_ascii: bool = False) -> None:
    write_whole(path, json_lines(path, records, ensure_ascii))


def json_lines(path: Path, records: Iterable[Mapping[str, Any]], ensure_ascii: bool = False) -> bytes:
    """The bytes to store at `path`, which are gzipped if its name says so."""
    text = "".join(json.dumps(record, ensure_ascii=ensure_ascii, default=_as_json) + "\n" for record in records)
    stored = text.encode(errors="backslashreplace")  # a file name that is not valid UTF-8 becomes a JSON escape
    return gzip.compress(stored) if path.suffix == ".gz" else stored


def _as_json(value: object) -> object:
    """A table's dates and decimals."""
    if isinstance(value, date | time | timedelta | Decimal | UUID):
        return str(value)
    raise TypeError(f"A record holds a {type(value).__name__}. Pass numbers, strings, lists and dicts.")


def manifest_path(audio: Path, manifest: Path) -> str:
    """Relative if the audio is under the manifest's folder, so that they can move together."""
    folder = manifest.absolute().parent.resolve()
    path = Path(os.path.realpath(audio.parent), audio.name)  # a file that is a link keeps its name
    return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()


def is_skipped(record: dict[str, Any]) -> bool:
    """`_skipme` is a flag, or the reason. A table spells the flag out."""
    mark = record.get("_skipme")
    return bool(mark) and str(mark).strip().casefold() not in ("", "false", "0", "0.0")


def entry_of(record: dict[str, Any], where: str, folder: Path, audio: Recording | Shards, need_texts: bool) -> Entry:
    """`audio` is the recording that the record's own row holds, or else the archives that may hold it."""
    fields = {_plain(name): value for name, value in record.items() if value is not None}
    # An empty cell is how a table leaves a field out.
    fields = {name: value for name, value in fields.items() if name in _TEXT or not _is_blank(value)}
    check_followed(fields)
    recording = audio if isinstance(audio, Recording) else _recording(fields, folder, audio)
    if _is_blank(fields.get("text", "")) and "text_filepath" in fields:
        fields["text_filepath"] = located(fields["text_filepath"], "text_filepath", folder)
        fields["text"] = transcript_in(fields["text_filepath"])
    texts = sorted((fields[key] for key in _TEXT if key in fields), key=_is_blank)
    times = seconds(fields, "offset"), seconds(fields, "duration")
    text = transcript(texts[0] if texts else None if need_texts else "")
    notes = None if need_texts else {name: record[name] for name in record if _plain(name) not in _SUPERSEDED}
    return Entry(where, recording, text, *times, fields=fields, notes=notes)


def _recording(fields: dict[str, Any], folder: Path, shards: Shards) -> Recording:
    key = next((key for key in _AUDIO if key in fields), _AUDIO[0])
    name: Any = fields.get(key)
    name = name.get("path") if isinstance(name, dict) else name  # as `datasets` writes it
    path = located(name, key, folder)
    return shards.member(name, fields.get("shard_id"), path) or Recording(path)


def _plain(name: str) -> str:
    return "_".join(name.casefold().split())


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and not value.strip()
