"""Tell a corpus's layout, and list its entries. No audio is opened."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from evenbatch._support.reading.folders import files_under, shards_in
from evenbatch._support.reading.formats import Format, format_of
from evenbatch._support.reading.headers import header_naming
from evenbatch._support.reading.lhotse import is_lhotse
from evenbatch._support.reading.text import Fault, lines_in, opened, uncompressed_name
from evenbatch._support.types import Source
from evenbatch.tasks.speech._audio import SUFFIXES, Recording
from evenbatch.tasks.speech._corpora._entry import Entry, MissingFile
from evenbatch.tasks.speech._corpora._hub import audio_column, embedded_rows
from evenbatch.tasks.speech._corpora._kaldi import kaldi_entries
from evenbatch.tasks.speech._corpora._lhotse import cut_entries
from evenbatch.tasks.speech._corpora._nemo import entry_of, is_skipped, manifest_records
from evenbatch.tasks.speech._corpora._tarred import NotGiven, Shards, expanded

LISTS = ("wav.scp", "metadata.csv", "metadata.jsonl", "metadata.parquet", "tarred_audio_manifest.json")
_COMMON_VOICE = ("path", "sentence")
_log = logging.getLogger("evenbatch")


def corpora_in(manifests: Source | Sequence[Source]) -> Iterator[list[Path]]:
    """For each corpus, the files that list its utterances."""
    for given in [manifests] if isinstance(manifests, str | os.PathLike) else manifests:
        for path in map(Path, expanded(os.fspath(given))):
            yield _lists_in(path) if path.is_dir() else [path]


def is_corpus(name: str) -> bool:
    """Whether a path is of a corpus, and not of a recording or a plain folder of them."""
    path = Path(expanded(name)[0])
    if path.is_dir():
        return any(file.name in LISTS or _is_shard(file) for file in files_under(path))
    if not path.is_file() or path.suffix.lower() in SUFFIXES:
        return False
    if Path(uncompressed_name(path.name)).suffix.lower() in (".json", ".jsonl", ".csv", ".tsv", ".scp"):
        return True
    with opened(path) as stream:
        return (kind := format_of(stream)).is_columnar or kind is Format.JSON


def _is_shard(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".arrow")


def _lists_in(folder: Path) -> list[Path]:
    if listing := next((folder / name for name in LISTS if (folder / name).is_file()), None):
        return [listing]
    files = list(files_under(folder))
    if inner := sorted({str(path.parent) for path in files if path.name in LISTS}):
        raise ValueError(f"{folder} holds corpora, and is not one. Name those to use: {', '.join(inner[:10])}.")
    if any(map(_is_shard, files)):
        return list(filter(_is_shard, shards_in(folder)))
    raise ValueError(
        f"{folder} has no Parquet or Arrow file, and none of {', '.join(LISTS)}. Make a manifest of it with speech "
        "manifest."
    )


@dataclass
class Lister:
    """Lists entries. One whose file is missing goes into `missing`, so that all of those can be named at once."""

    channel: int | None
    need_texts: bool = True
    shards: Shards | None = None
    missing: list[str] = field(default_factory=list)

    def entries(self, path: Path) -> Iterator[Entry]:
        if path.name == "wav.scp":
            return kaldi_entries(path.parent, self.need_texts)
        if path.suffix.lower() in SUFFIXES:
            raise ValueError(f"{path} is a recording, not a corpus. List it and its transcript with speech manifest.")
        if column := audio_column(path):
            return self._of_records(path, self._rows_with_audio(path, column))
        column = "audio_filepath"
        if {".csv", ".tsv"} & set(map(str.lower, path.suffixes)):
            head = [line for _, line in islice(lines_in(path), 20)]
            header = header_naming(head, [(column,), ("file_name",), _COMMON_VOICE])
            if header and header.kind == _COMMON_VOICE:
                raise ValueError(f"{path} is Common Voice's. Run: speech manifest {path.parent} --tsv {path.name}")
            if not header and path.name.lower().startswith("metadata") and head and "|" in head[0]:
                return _ljspeech_entries(path)
            column = header.kind[0] if header else "file_name" if path.name.lower().startswith("metadata") else column
        return self._of_records(path, ((line, record, None) for line, record in manifest_records(path, column)))

    def _rows_with_audio(self, path: Path, column: str) -> Iterator[tuple[str, dict[str, Any], Recording | None]]:
        for line, record, embedded in embedded_rows(path, column):
            if record["audio_filepath"] or is_skipped(record):
                yield line, record, embedded
            else:
                self.missing.append(f'{path}, {line}: "{column}" is empty. Give the row its audio, or remove it.')

    def _of_records(self, path: Path, rows: Iterator[tuple[str, dict[str, Any], Recording | None]]) -> Iterator[Entry]:
        shards, left_out, supervisions = self.shards or Shards(path), Counter[str](), set()
        for line, record, embedded in rows:
            where = f"{path}, {line}"
            try:
                if "audio_filepath" in record or "file_name" in record or not is_lhotse(record):
                    if is_skipped(record):
                        left_out['lines that are marked "_skipme"'] += 1
                    else:
                        yield entry_of(record, where, path.parent, embedded or shards, self.need_texts)
                    continue
                entries = cut_entries(record, where, path.parent, self.channel, self.need_texts)
            except NotGiven:
                left_out["lines whose audio is in none of the tar files given"] += 1
                continue
            except (MissingFile, OSError) as error:
                self.missing.append(f"{where}: {error}")
                continue
            except (Fault, ValueError) as error:
                raise ValueError(f"{where}: {error}") from None
            left_out["cuts with no supervision"] += not entries
            for entry in entries:
                if (key := entry._replace(where="", offset=round(entry.offset, 3), notes=None)) in supervisions:
                    left_out["supervisions that an earlier cut has too"] += 1
                else:
                    supervisions.add(key)
                    yield entry
        for what, count in (+left_out).items():
            _log.warning("Left out %d %s, in %s.", count, what, path)


def _ljspeech_entries(path: Path) -> Iterator[Entry]:
    """A line is `id|text`, or `id|text|text with its numbers spelt out`, and the audio is `wavs/id.wav`."""
    for where, line in lines_in(path):
        name, *texts = line.split("|")
        if len(texts) not in (1, 2):
            raise ValueError(f"{where}: this is not id|text, or id|text|normalised text. Correct it.")
        places = [path.parent / folder / (name + suffix) for folder in ("wavs", "") for suffix in (".wav", "")]
        yield Entry(where, Recording(next(filter(Path.is_file, places), places[0])), (texts[-1] or texts[0]).strip())
