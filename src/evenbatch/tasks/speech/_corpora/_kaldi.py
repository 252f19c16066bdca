"""Read a Kaldi data folder: `wav.scp`, `text`, and perhaps `segments`."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from evenbatch._support.reading.text import Fault, named, shown
from evenbatch.tasks.speech._audio import Recording
from evenbatch.tasks.speech._corpora._entry import Entry, lines_in, located, seconds

_log = logging.getLogger("evenbatch")


def kaldi_entries(folder: Path) -> Iterator[Entry]:
    if not (folder / "text").is_file():
        raise ValueError(f"{folder} has wav.scp but no file named text. Add one, with an id and a transcript a line.")
    recordings, texts = {}, _table(folder / "text")
    for key, (where, name) in _table(folder / "wav.scp").items():
        with named(where):
            recordings[key] = _recording(name, folder)
    segments = _table(folder / "segments") if (folder / "segments").is_file() else None
    listed, source = (recordings.keys(), "wav.scp") if segments is None else (segments.keys(), "segments")
    if untold := [key for key in listed if key not in texts]:
        _log.warning("Left out %d utterances of %s with no transcript. The first is %s", len(untold), folder, untold[0])
    for key, (where, text) in texts.items():
        if key not in listed:
            raise ValueError(f"{where}: {source} has no {shown(key)}. Add it there, or remove this line.")
        if segments is None:
            yield Entry(where, recordings[key], text)
        else:
            with named(segments[key][0]):
                entry = _segment(*segments[key], recordings, text)
            yield entry


def _table(path: Path) -> dict[str, tuple[str, str]]:
    """Each id's place, and the rest of its line."""
    table: dict[str, tuple[str, str]] = {}
    for where, line in lines_in(path):
        key, *rest = line.split(maxsplit=1)
        if key in table:
            raise ValueError(f"{where}: the id {shown(key)} is there twice. Give each line its own.")
        table[key] = where, "".join(rest)
    return table


def _recording(name: str, folder: Path) -> Recording:
    if name.endswith("|"):
        raise Fault(
            f"{shown(name)} is a command, and those are never run. Put the audio file's own path in its place: any "
            "format and rate is read."
        )
    if re.search(r"\.ark:\d+$", name):
        raise Fault(f"{shown(name)} is inside a Kaldi archive. Write it to a file with wav-copy, and name that.")
    return Recording(located(name, "the recording's path", folder))


def _segment(where: str, line: str, recordings: dict[str, Recording], text: str) -> Entry:
    fields = dict(zip(("recording", "start", "end", "channel", "more"), line.split(), strict=False))
    if len(fields) not in (3, 4) or not fields.get("channel", "0").isdecimal():
        raise Fault("this is not an utterance, a recording, a start, an end and perhaps a channel. Correct it.")
    if fields["recording"] not in recordings:
        raise Fault(f"wav.scp has no {shown(fields['recording'])}. Add it there, or correct this line.")
    start, to_the_end = seconds(fields, "start"), re.fullmatch(r"-1(\.0*)?", fields["end"])
    duration = 0.0 if to_the_end else round(seconds(fields, "end") - start, 9)
    if duration <= 0 and not to_the_end:
        raise Fault(f"the segment runs from {start:g} to {fields['end']}. Make it end after it starts.")
    channel = int(fields["channel"]) if "channel" in fields else None
    return Entry(where, recordings[fields["recording"]], text, start, duration, channel)
