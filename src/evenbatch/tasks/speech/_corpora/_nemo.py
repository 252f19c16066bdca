"""Read and write NeMo's manifests: JSON Lines with `audio_filepath`, `text`, and perhaps `duration` and `offset`.

The `metadata.csv` of Hugging Face's audio folders differs only in its columns' names.
"""

import gzip
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from evenbatch._support.files import whole_file
from evenbatch._support.reading.records import records_in
from evenbatch._support.reading.text import Fault, opened
from evenbatch.tasks.speech._audio import Recording
from evenbatch.tasks.speech._corpora._entry import Entry, located, seconds, transcript, transcript_in
from evenbatch.tasks.speech._corpora._tarred import Shards

_AUDIO = ("audio_filepath", "audio_filename", "audio_file", "file_name")
_TEXT = ("text", "normalized_text", "transcription", "transcript", "sentence")
_OPTIONAL = ("offset", "duration", "shard_id", "text_filepath")


def manifest_records(path: Path, column: str = "audio_filepath") -> Iterator[tuple[str, dict[str, Any]]]:
    with opened(path) as stream:
        for where, record in records_in(stream, [column]):
            if not isinstance(record, dict):
                raise Fault(f'this is not an object. Give each utterance an "{column}".', where)
            yield where, record


def write_records(path: Path, records: Iterable[Mapping[str, Any]], ensure_ascii: bool = False) -> None:
    text = "".join(json.dumps(record, ensure_ascii=ensure_ascii) + "\n" for record in records)
    stored = text.encode(errors="backslashreplace")  # a file name that is not valid UTF-8 becomes a JSON escape
    with whole_file(path) as out:
        out.write(gzip.compress(stored) if path.suffix == ".gz" else stored)


def is_skipped(record: dict[str, Any]) -> bool:
    """`_skipme` is a flag, or the reason. A table spells the flag out."""
    mark = record.get("_skipme")
    return bool(mark) and str(mark).strip().casefold() not in ("", "false", "0", "0.0")


def entry_of(record: dict[str, Any], where: str, folder: Path, shards: Shards) -> Entry:
    fields = {name.casefold(): value for name, value in record.items() if value is not None}
    for name in _OPTIONAL:  # an empty cell is how a table leaves a field out
        if not str(fields.get(name)).strip():
            del fields[name]
    key = next((key for key in _AUDIO if key in fields), _AUDIO[0])
    path = located(fields.get(key), key, folder)
    member = shards.member(fields[key], fields.get("shard_id"), path)
    if fields.get("text", "") == "" and "text_filepath" in fields:
        fields["text"] = transcript_in(located(fields["text_filepath"], "text_filepath", folder))
    text = transcript(next((fields[key] for key in _TEXT if key in fields), None))
    times = seconds(fields, "offset"), seconds(fields, "duration")
    return Entry(where, member or Recording(path), text, *times, whole="offset" not in fields)
