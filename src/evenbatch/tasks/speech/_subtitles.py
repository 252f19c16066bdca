"""Write a transcript as SubRip or WebVTT."""

import html
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from evenbatch._support.checks import one_of
from evenbatch.tasks.speech._transcribe import Transcript

_WIDTH, _LINES = 42, 2  # characters a line, and lines a cue
_LONGEST, _PAUSE, _SHORTEST = 7.0, 0.8, 1.0  # seconds
_NO_TAGS = str.maketrans("<>{}", "\u2039\u203a()")  # SubRip has no way to escape these


def subtitles(transcript: Transcript, format: str = "srt") -> str:
    """The text of an "srt" or a "vtt" file. A cue ends at a pause, or when it is full."""
    is_srt = one_of("format", format, ("srt", "vtt")) == "srt"
    blocks, cues = [] if is_srt else ["WEBVTT\n"], list(_cues(transcript))
    for number, (start, end, lines) in enumerate(cues, 1):
        end = max(end, min(start + _SHORTEST, cues[number][0]) if number < len(cues) else start + _SHORTEST)
        times, text = f"{_clock(start)} --> {_clock(end)}", "\n".join(lines)
        if is_srt:
            blocks.append(f"{number}\n{times.replace('.', ',')}\n{text.translate(_NO_TAGS)}\n")
        else:
            blocks.append(f"{times}\n{html.escape(text, quote=False)}\n")
    return "".join(block + "\n" for block in blocks)


def subtitle_names(files: Sequence[str], format: str) -> list[Path]:
    """Their places under the folder that they share. `talk.mp4` gives `talk.srt`, unless `talk.wav` would too."""
    paths = [Path(os.path.abspath(file)) for file in files]  # noqa: PTH100 - a link keeps its own name
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    stems = Counter(str(name).casefold() for path in set(paths) for name in {path, path.parent / path.stem})
    names = (
        path.parent / (path.stem if stems[str(path.parent / path.stem).casefold()] == 1 else path.name)
        for path in paths
    )
    return [Path(f"{name.relative_to(root)}.{format}") for name in names]


def _cues(transcript: Transcript) -> Iterator[tuple[float, float, list[str]]]:
    lines: list[str] = []
    start = end = 0.0
    at = 0
    for word in transcript.words:
        found = transcript.text.find(word.word, at)
        gap, at = "" if found == at else " ", max(found, at) + len(word.word)  # some scripts have no spaces
        fits = bool(lines) and len(lines[-1] + gap + word.word) <= _WIDTH
        if lines and (word.start - end > _PAUSE or word.end - start > _LONGEST or (len(lines) == _LINES and not fits)):
            yield start, end, lines
            lines, fits = [], False
        start, end = start if lines else word.start, word.end
        lines.append(lines.pop() + gap + word.word if fits else word.word)
    if lines:
        yield start, end, lines


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
