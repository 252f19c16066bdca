"""Find a folder's audio and its transcripts, and write a manifest."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from evenbatch._support.outputs import guard_file
from evenbatch._support.reading.folders import files_under
from evenbatch._support.reading.records import csv_records
from evenbatch._support.reading.splits import is_held_out, mixed_splits
from evenbatch._support.reading.text import Fault, blocks_of, checked_text, lines_of, opened, text_of
from evenbatch._support.types import Source
from evenbatch.tasks.speech._audio import SUFFIXES, Recording, check_ending, measure
from evenbatch.tasks.speech._corpora._entry import raise_unreadable, transcript_in
from evenbatch.tasks.speech._corpora._fields import OVERRUN
from evenbatch.tasks.speech._corpora._nemo import json_lines
from evenbatch.tasks.speech._utterance import Utterance, without

_UNCHECKED = ("invalidated.tsv", "other.tsv")  # Common Voice's clips that listeners rejected, or have not heard
_VALIDATED = "validated.tsv"
_OF_A_CORPUS = ("metadata.csv", "metadata.parquet", "wav.scp", "text", "segments")  # whose transcripts would be lost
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


def make_manifest(
    folder: Source, out: Source, *, tsv: str | None = None, allow_damage: bool = False, overwrite: bool = False
) -> Found:
    """Write a manifest of the audio under `folder`.

    A transcript is a `.txt` beside its audio, a line of LibriSpeech's `.trans.txt`, or a row of Common Voice's `.tsv`.
    A folder that holds both a training and a held-out split is refused.

    Args:
        folder: Where to look, at any depth.
        out: The manifest to write.
        tsv: The one `.tsv` to read, such as "train.tsv". By default all but `invalidated.tsv` and `other.tsv`.
        allow_damage: List audio that ends abruptly.
        overwrite: Replace a file that is not an earlier manifest, or has been edited since.
    """
    root, target = Path(folder).resolve(), Path(out).resolve()
    if not root.is_dir():
        raise ValueError(f"{folder} is not a folder. Name the one that holds the audio.")
    files = list(files_under(root))
    inputs = (path for path in files if path.suffix.lower() in (*SUFFIXES, *_TEXTS) or path.name in _OF_A_CORPUS)
    output = guard_file(Path(out), "speech manifest", inputs=inputs, overwrite=overwrite)
    texts = [path for path in files if path.suffix.lower() in _TEXTS]
    tables = {path: dict(_listed_in(path, tsv)) for path in texts}
    if tsv is None:
        _check_tables([path.name for path, table in tables.items() if table and path.suffix.lower() == ".tsv"])
    elif Path(tsv).name.lower() == _VALIDATED:
        _leave_out_held_out(tables)
    listed = {key: text for table in tables.values() for key, text in table.items()}
    beside = {_key(path): path for path in texts if path.suffix.lower() == ".txt" and not (tables[path] or tsv)}

    every, keys, others, faults = [], [], [], []
    for path in (path for path in files if path not in tables and path != target):
        known = path.suffix.lower() in SUFFIXES
        names = [_key(path)] if known else [_key(path), _key(path).with_suffix("")]
        key = next((name for name in names if name in beside or name in listed), None)
        length = 0.0
        try:  # a file with a transcript may be audio whatever its name. One table of many needs few of the clips.
            if key or (known and tsv is None):
                length = (measured := measure(Recording(path))).seconds
                if key and not allow_damage:
                    check_ending(Recording(path), measured)
        except ValueError as error:
            faults += [str(error)] * bool(known and key)
            key = None
        if known or key:
            text = "" if key is None else transcript_in(beside[key]) if key in beside else listed[key]
            every.append(Utterance(path, 0, length, text))
            keys.append(key)
        else:
            others.append(path)
    raise_unreadable(faults)
    transcribed = without(every, [key is None for key in keys], "with no transcript", timed=tsv is None)
    if not transcribed:
        raise ValueError(
            f"{folder} has {len(every):,} audio files, and none with a transcript. Put a .txt of the same name beside "
            "each, or use LibriSpeech's or Common Voice's layout."
        )
    kept = _one_copy_of_each(transcribed, list(filter(None, keys)))
    if splits := mixed_splits(name for utterance in kept for name in utterance.path.relative_to(root).parts[:-1]):
        raise ValueError(
            f"{folder} holds both training and held-out speech, in {', '.join(splits[:10])}. Make a manifest of each "
            "of those folders. Several manifests can be trained on together."
        )
    if unheard := sorted((listed.keys() | beside.keys()) - set(keys)):
        first = beside.get(unheard[0], f"for {unheard[0]}")
        _log.warning("Transcripts with no audio: %d. The first is %s", len(unheard), first)
    _warn_of_others(others)

    def record_of(utterance: Utterance) -> dict[str, object]:
        path = utterance.path
        name = path.relative_to(target.parent) if path.is_relative_to(target.parent) else path
        return {"audio_filepath": name.as_posix(), "duration": utterance.duration, "text": utterance.text}

    output.write(json_lines(target, map(record_of, kept)))
    hours = sum(utterance.duration for utterance in kept) / 3600
    return Found(len(kept), hours, len(every) - len(transcribed), len(unheard), len(others))


def _check_tables(tables: list[str]) -> None:
    names = sorted({name.lower() for name in tables})
    if len(names) > 1 and any(map(is_held_out, names)):
        raise ValueError(
            f"The tables {', '.join(names)} hold both training and held-out clips, which one manifest would merge. "
            'Pick one, such as --tsv train.tsv, which is tsv="train.tsv" in Python.'
        )


def _leave_out_held_out(tables: dict[Path, dict[Path, str]]) -> None:
    """Common Voice's table of validated clips includes those of its development and test splits."""
    held_out = {key for path in tables if is_held_out(path.name) for key, _ in _listed_in(path, path.name)}
    shared = [(table, key) for table in tables.values() for key in table.keys() & held_out]
    for table, key in shared:
        del table[key]
    if shared:
        _log.warning("Left out %d clips of %s that are held out for development or testing.", len(shared), _VALIDATED)


def _one_copy_of_each(utterances: list[Utterance], keys: list[Path]) -> list[Utterance]:
    """Files that share a transcript are one recording in several formats, of which an uncompressed one is kept."""
    copies = defaultdict(list)
    for key, utterance in zip(keys, utterances, strict=True):
        copies[key].append(utterance)
    ranks = {suffix: rank for rank, suffix in enumerate(SUFFIXES)}
    spare = set()
    for group in copies.values():
        best, *rest = sorted(group, key=lambda utterance: ranks.get(utterance.path.suffix.lower(), len(ranks)))
        for other in rest:
            if abs(other.duration - best.duration) > OVERRUN:
                raise ValueError(
                    f"{best.path} and {other.path} share a transcript, but last {best.duration:.1f} and "
                    f"{other.duration:.1f} s. Rename the one that it is not of."
                )
            spare.add(other.path)
    return without(
        utterances, [utterance.path in spare for utterance in utterances], "that are copies in another format"
    )


def audio_files(names: Sequence[str]) -> list[str]:
    """The names, with each folder replaced by the audio and video under it."""
    found = []
    for name in names:
        if not Path(name).is_dir():
            found.append(name)
            continue
        files = list(files_under(Path(name)))
        if not (audio := [str(path) for path in files if path.suffix.lower() in SUFFIXES]):
            raise ValueError(f"{name} holds no audio. If its files have an unusual suffix, name them one by one.")
        _warn_of_others([path for path in files if path.suffix.lower() not in (*SUFFIXES, *_TEXTS)])
        found += audio
    return found


def _warn_of_others(paths: list[Path]) -> None:
    if kinds := Counter(path.suffix.lower() or "no suffix" for path in paths):
        listed = ", ".join(f"{suffix} ({count:,})" for suffix, count in kinds.most_common(10))
        _log.warning("Files that were taken for neither audio nor transcripts: %s", listed)


def _key(path: Path) -> Path:
    """What an audio file and its transcript have in common. Common Voice keeps the audio in `clips`."""
    folder = path.parent.parent if path.parent.name == "clips" else path.parent
    return folder / (path.stem if path.suffix.lower() in (*SUFFIXES, ".txt") else path.name)


def _listed_in(path: Path, tsv: str | None) -> Iterator[tuple[Path, str]]:
    name = path.name.lower()
    table = name.endswith(".tsv") and (name == Path(tsv).name.lower() if tsv else name not in _UNCHECKED)
    if not (table or (name.endswith(".trans.txt") and not tsv)):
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
