"""Find a folder's audio and its transcripts, and write a manifest."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from evenbatch._support.reading.csv import csv_records
from evenbatch._support.reading.text import Fault, blocks_of, checked_text, lines_of, opened, text_of
from evenbatch._support.types import Source
from evenbatch.tasks.speech._audio import SUFFIXES, Recording, seconds_in
from evenbatch.tasks.speech._corpora._entry import transcript_in
from evenbatch.tasks.speech._corpora._nemo import write_records
from evenbatch.tasks.speech._utterance import Utterance, without

_UNCHECKED = ("invalidated.tsv", "other.tsv")  # Common Voice's clips that listeners rejected, or have not heard
_SPLITS = ("train.tsv", "dev.tsv", "test.tsv")
_TEXTS = (".txt", ".tsv")
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')  # Common Voice quotes no cell, but a spreadsheet does one that has a "
_log = logging.getLogger("evenbatch")


@dataclass(frozen=True)
class Found:
    """What a manifest holds, and the counts of what had no partner or was not audio."""

    utterances: int
    hours: float
    without_transcript: int
    without_audio: int
    other_files: int = 0


def make_manifest(folder: Source, out: Source, *, tsv: str | None = None) -> Found:
    """Write a manifest of the audio under `folder`.

    A transcript is a `.txt` beside its audio, a line of LibriSpeech's `.trans.txt`, or a row of Common Voice's `.tsv`.

    Args:
        folder: Where to look, at any depth.
        out: The manifest to write.
        tsv: The one `.tsv` to read, such as "train.tsv". By default all but `invalidated.tsv` and `other.tsv`.
    """
    root, target = Path(folder).resolve(), Path(out).resolve()
    if not root.is_dir():
        raise ValueError(f"{folder} is not a folder. Name the one that holds the audio.")
    files = list(_files_under(root))
    if target in files and target.suffix.lower() in (*SUFFIXES, *_TEXTS):
        raise ValueError(f"{out} is one of the files to read. Name another file to write.")
    tables = {path: dict(_listed_in(path, tsv)) for path in files if path.suffix.lower() in _TEXTS}
    listed = {key: text for table in tables.values() for key, text in table.items()}
    beside = {_key(path): path for path in tables if path.suffix.lower() == ".txt" and not tables[path]}
    if tsv is None:
        _warn_of_merging([path.name for path, table in tables.items() if table and path.suffix.lower() == ".tsv"])

    every, keys, others, faults = [], [], [], []
    for path in (path for path in files if path not in tables and path != target):
        known = path.suffix.lower() in SUFFIXES
        names = [_key(path)] if known else [_key(path), _key(path).with_suffix("")]
        key = next((name for name in names if name in beside or name in listed), None)
        try:  # a file with a transcript may be audio whatever its name. One table of many needs few of the clips.
            length = seconds_in(Recording(path)) if key or (known and tsv is None) else 0.0
        except ValueError as error:
            faults += [str(error)] * bool(known and key)
            length, key = 0.0, None
        if known or key:
            text = "" if key is None else transcript_in(beside[key]) if key in beside else listed[key]
            every.append(Utterance(path, 0, length, text))
            keys.append(key)
        else:
            others.append(path)
    if faults:
        raise ValueError("\n".join([*faults[:20], f"Replace or remove what cannot be read: {len(faults):,} in all."]))
    kept = without(every, [key is None for key in keys], "with no transcript", timed=tsv is None)
    if not kept:
        raise ValueError(
            f"{folder} has {len(every):,} audio files, and none with a transcript. Put a .txt of the same name beside "
            "each, or use LibriSpeech's or Common Voice's layout."
        )
    if unheard := sorted((listed.keys() | beside.keys()) - set(keys)):
        first = beside.get(unheard[0], f"for {unheard[0]}")
        _log.warning("Transcripts with no audio: %d. The first is %s", len(unheard), first)
    _warn_of_others(others)
    if twice := [key for key, count in Counter(filter(None, keys)).items() if count > 1]:
        _log.warning("Transcripts with several audio files, all listed: %d. The first is for %s", len(twice), twice[0])

    def named(path: Path) -> str:
        return (path.relative_to(target.parent) if path.is_relative_to(target.parent) else path).as_posix()

    write_records(
        target, ({"audio_filepath": named(one.path), "duration": one.duration, "text": one.text} for one in kept)
    )
    hours = sum(one.duration for one in kept) / 3600
    return Found(len(kept), hours, len(every) - len(kept), len(unheard), len(others))


def _warn_of_merging(tables: list[str]) -> None:
    names = sorted({name.lower() for name in tables})
    if "validated.tsv" in names or len(set(names) & set(_SPLITS)) > 1:  # the first holds all three splits
        _log.warning(
            "The manifest merges the training, development and test clips, from %s. A model that trains on it cannot "
            "be tested fairly. Pick one table, such as --tsv train.tsv.",
            ", ".join(names),
        )


def audio_files(names: Sequence[str]) -> list[str]:
    """The names, with each folder replaced by the audio and video under it."""
    found = []
    for name in names:
        if not Path(name).is_dir():
            found.append(name)
            continue
        files = list(_files_under(Path(name)))
        if not (audio := [str(path) for path in files if path.suffix.lower() in SUFFIXES]):
            raise ValueError(f"{name} holds no audio. If its files have an unusual suffix, name them one by one.")
        _warn_of_others([path for path in files if path.suffix.lower() not in (*SUFFIXES, *_TEXTS)])
        found += audio
    return found


def _warn_of_others(paths: list[Path]) -> None:
    if kinds := Counter(path.suffix.lower() or "no suffix" for path in paths):
        listed = ", ".join(f"{suffix} ({count:,})" for suffix, count in kinds.most_common(10))
        _log.warning("Files that were taken for neither audio nor transcripts: %s", listed)


def _files_under(root: Path) -> Iterator[Path]:
    """Links are followed, once each. Hidden files, such as the `._name.wav` that macOS adds, are not audio."""
    seen = set()

    def fail(error: OSError) -> None:
        raise error

    for folder, inner, names in os.walk(root, followlinks=True, onerror=fail):
        if (real := Path(folder).resolve()) in seen:
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def _key(path: Path) -> Path:
    """What an audio file and its transcript have in common. Common Voice keeps the audio in `clips`."""
    folder = path.parent.parent if path.parent.name == "clips" else path.parent
    return folder / (path.stem if path.suffix.lower() in (*SUFFIXES, ".txt") else path.name)


def _listed_in(path: Path, tsv: str | None) -> Iterator[tuple[Path, str]]:
    name = path.name.lower()
    table = name.endswith(".tsv") and (name == Path(tsv).name.lower() if tsv else name not in _UNCHECKED)
    if not (table or name.endswith(".trans.txt")):
        return
    with opened(path) as stream:
        lines = enumerate(lines_of(blocks_of(text_of(stream))), 1)
        texts = (checked_text(line, number) for number, line in lines)
        rows = _rows_of_table(texts) if table else (line.split(maxsplit=1) for line in texts if not line.isspace())
        for key, *text in rows:
            yield _key(path.parent / key), "".join(text).strip()


def _rows_of_table(lines: Iterator[str]) -> Iterator[list[str]]:
    """Each row's path and sentence. A table with no such columns is not one of transcripts."""
    for where, record in csv_records(lines, ["path", "sentence"], loose=True) or ():
        if not {"path", "sentence"} <= record.keys():
            raise Fault("the row lacks its path or its sentence. Fill it in.", where)
        sentence = record["sentence"]
        if '""' in sentence[1:-1] and _QUOTED_CELL.fullmatch(sentence):
            sentence = sentence[1:-1].replace('""', '"')
        yield [record["path"].strip(), sentence]
