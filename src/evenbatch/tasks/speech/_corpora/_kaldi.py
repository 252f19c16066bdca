"""Read a Kaldi data folder: `wav.scp`, `text`, and perhaps `segments`."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from evenbatch._support.reading.kaldi import keyed_lines, segment_of
from evenbatch._support.reading.text import Fault, named, shown
from evenbatch.tasks.speech._audio import Recording
from evenbatch.tasks.speech._corpora._entry import Entry, located

_log = logging.getLogger("evenbatch")


def kaldi_entries(folder: Path, need_texts: bool) -> Iterator[Entry]:
    has_texts = (folder / "text").is_file()
    if need_texts and not has_texts:
        raise ValueError(f"{folder} has wav.scp but no file named text. Add one, with an id and a transcript a line.")
    recordings, files = {}, keyed_lines(folder / "wav.scp")
    for key, (where, name) in files.items():
        with named(where):
            recordings[key] = _recording(name, folder)
    has_segments = (folder / "segments").is_file()
    listed, source = (keyed_lines(folder / "segments"), "segments") if has_segments else (files, "wav.scp")
    texts = keyed_lines(folder / "text") if has_texts else {}
    if not need_texts:
        texts = {key: (where, "") for key, (where, _) in listed.items()} | texts
    if untold := [key for key in listed if key not in texts]:
        _log.warning("Left out %d utterances of %s with no transcript. The first is %s", len(untold), folder, untold[0])
    for key, (where, text) in texts.items():
        if key not in listed:
            raise ValueError(f"{where}: {source} has no {shown(key)}. Add it there, or remove this line.")
        if not has_segments:
            yield Entry(where, recordings[key], text, notes={"id": key})
            continue
        where, line = listed[key]
        with named(where):
            name, start, duration, channel = segment_of(line)
            if name not in recordings:
                raise Fault(f"wav.scp has no {shown(name)}. Add it there, or correct this line.")
        yield Entry(where, recordings[name], text, start, duration or 0.0, channel, notes={"id": key})


def _recording(name: str, folder: Path) -> Recording:
    if name.endswith("|"):
        raise Fault(
            f"{shown(name)} is a command, and those are never run. Put the audio file's own path in its place: any "
            "format and rate is read."
        )
    if re.search(r"\.ark:\d+$", name):
        raise Fault(f"{shown(name)} is inside a Kaldi archive. Write it to a file with wav-copy, and name that.")
    return Recording(located(name, "the recording's path", folder))
