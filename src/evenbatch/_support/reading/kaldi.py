"""Parse the files of a Kaldi data folder, each of whose lines starts with an id."""

import re
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from evenbatch._support.reading.text import Fault, lines_in, shown

_TIME = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?"
_SEGMENT = re.compile(rf"(\S+)\s+({_TIME})\s+({_TIME})(?:\s+(\d{{1,4}}))?")
_TO_THE_END = -1


class Segment(NamedTuple):
    recording: str
    start: float
    duration: float | None  # None if it lasts to the end of the recording
    channel: int | None


def key_and_rest(line: str) -> tuple[str, str]:
    key, *rest = line.split(maxsplit=1)
    return key, "".join(rest)


def keyed_lines(path: Path) -> dict[str, tuple[str, str]]:
    """Each id's place, and the rest of its line."""
    table: dict[str, tuple[str, str]] = {}
    for where, line in lines_in(path):
        key, rest = key_and_rest(line)
        if key in table:
            raise ValueError(f"{where}: the id {shown(key)} is there twice. Give each line its own.")
        table[key] = where, rest
    return table


def is_segment(line: str) -> bool:
    return bool(_SEGMENT.fullmatch(key_and_rest(line)[1]))


def segment_of(rest: str) -> Segment:
    """`rest` is a line of `segments`, without its id."""
    if not (fields := _SEGMENT.fullmatch(rest)):
        raise Fault("this is not an utterance, a recording, a start, an end and perhaps a channel. Correct it.")
    start, end = float(fields[2]), float(fields[3])
    if start < 0 or (end <= start and end != _TO_THE_END):
        raise Fault(f"the segment runs from {start:g} to {end:g}. Make it end after it starts, at 0 s or later.")
    duration = None if end == _TO_THE_END else round(end - start, 9)
    return Segment(fields[1], start, duration, None if fields[4] is None else int(fields[4]))


class RecordingLengths:
    """Gives a segment's length with no audio at hand, from the folder's `reco2dur` if its line does not say."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "reco2dur"

    def seconds_of(self, segment: Segment) -> float:
        if segment.duration is not None:
            return segment.duration
        _, seconds = self._lines.get(segment.recording, ("", ""))
        if not re.fullmatch(_TIME, seconds):
            raise Fault(
                f"the segment runs from {segment.start:g} to -1, the end of {shown(segment.recording)}. Give that "
                f"recording's seconds in {self._path}, or plan the whole folder, whose audio is then measured."
            )
        return round(float(seconds) - segment.start, 9)

    @cached_property
    def _lines(self) -> dict[str, tuple[str, str]]:
        return keyed_lines(self._path) if self._path.is_file() else {}
