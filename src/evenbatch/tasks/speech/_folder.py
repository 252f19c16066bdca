"""Find a folder's audio and its transcripts, and write a manifest."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from evenbatch._support.reading.csv import csv_records
from evenbatch._support.reading.text import Fault, blocks_of, checked_text, lines_of, opened, text_of
from evenbatch._support.types import Source
from evenbatch.tasks.speech._audio import SUFFIXES, seconds_in
from evenbatch.tasks.speech._manifest import Utterance, transcript_in, without, write_records

_UNCHECKED = ("invalidated.tsv", "other.tsv")  # Common Voice's clips that listeners rejected, or have not heard
_log = logging.getLogger("evenbatch")


@dataclass(frozen=True)
class Found:
    """What a manifest holds, and the counts of what had no partner."""

    utterances: int
    hours: float
    without_transcript: int
    without_audio: int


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
    if target in files and target.suffix.lower() in (*SUFFIXES, ".txt", ".tsv"):
        raise ValueError(f"{out} is one of the files to read. Name another file to write.")
    beside = {_key(path): path for path in files if path.suffix.lower() == ".txt"}
    listed = dict(entry for path in files for entry in _listed_in(path, tsv))

    def transcript(path: Path) -> str | None:
        return transcript_in(beside[_key(path)]) if _key(path) in beside else listed.get(_key(path))

    audio = {path: transcript(path) for path in files if path.suffix.lower() in SUFFIXES}
    every = [Utterance(path, 0, seconds_in(path), text or "") for path, text in audio.items()]
    kept = without(every, [text is None for text in audio.values()], "with no transcript")
    if not kept:
        raise ValueError(
            f"{folder} has {len(audio):,} audio files, and none with a transcript. Put a .txt of the same name beside "
            "each, or use LibriSpeech's or Common Voice's layout."
        )
    if unheard := sorted(listed.keys() - set(map(_key, audio))):
        _log.warning("Transcripts with no audio: %d. The first is for %s", len(unheard), unheard[0])

    def named(path: Path) -> str:
        return (path.relative_to(target.parent) if path.is_relative_to(target.parent) else path).as_posix()

    write_records(
        target, ({"audio_filepath": named(one.path), "duration": one.duration, "text": one.text} for one in kept)
    )
    return Found(len(kept), sum(one.duration for one in kept) / 3600, len(every) - len(kept), len(unheard))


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
        yield [record["path"].strip(), record["sentence"]]
