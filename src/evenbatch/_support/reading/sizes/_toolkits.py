"""Recognise speech toolkits' tables, which a reader of CSV would refuse or misread."""

import re
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from evenbatch._support.reading import kaldi
from evenbatch._support.reading.sizes._choice import Choice
from evenbatch._support.reading.sizes._table import Table
from evenbatch._support.reading.text import Fault, placed, shown

_ROWS = 200
_SHAPE = re.compile(r"([^\s,]+)\s+(\d+)((?:,\d+)*)")
_SEGMENTS_FILE = re.compile(r"(.*[._-])?segments([._-].*)?", re.IGNORECASE)
_SHAPE_FILE = re.compile(r"(.*[._-])?shape([._-].*)?", re.IGNORECASE)
# A row with an audio file is a clip even if its count is bad. Otherwise it would pass for a header, and be lost.
_CLIP = re.compile(r"[^\t]+\.\w+(:\d+:\d+)?\t\d+|[^\t]+\.(?i:wav|flac|ogg|mp3)\t[^\t]+")


def read_toolkit_table(head: str, lines: Iterator[str], path: Path, choice: Choice) -> Table | None:
    """Read Kaldi's `segments` or an ESPnet shape file. For any other, return None and leave `lines` unread."""
    rows = [row for line in head.split("\n", _ROWS)[:_ROWS] if _is_row(row := line.strip())]
    if choice.column or choice.counts or not rows:
        return None
    if _SEGMENTS_FILE.fullmatch(path.name) and kaldi.is_segment(rows[0]):
        return _read(lines, partial(_seconds, kaldi.RecordingLengths(path.parent)))
    if _holds_shapes(rows, named=bool(_SHAPE_FILE.fullmatch(path.name))):
        return _read(lines, _first_dimension)
    return None


def has_fairseq_root(head: str) -> bool:
    """Whether the first line is a folder, above each clip's path and its count of samples."""
    rows = [row for line in head.split("\n", _ROWS)[:_ROWS] if (row := line.strip())]
    is_folder = len(rows) > 1 and "\t" not in rows[0] and not re.search(r"\.(wav|flac|ogg|mp3)\b", rows[0], re.I)
    return is_folder and head.lstrip(" ").startswith(rows[0]) and bool(_CLIP.fullmatch(rows[1]))


def _is_row(text: str) -> bool:
    return bool(text) and not text.startswith("# ")


def _holds_shapes(rows: list[str], named: bool) -> bool:
    """`utt 812,80` may also be a name and a size of 80, or 812.8. In shapes, only the first number varies."""
    shapes = [shape for row in rows if (shape := _SHAPE.fullmatch(row))]
    if named:
        return 2 * len(shapes) > len(rows)
    spaced = [shape for shape in shapes if shape[3] and "\t" not in shape[0]]
    if 2 * len(spaced) <= len(rows) or len({shape[1] for shape in spaced}) < len(spaced):
        return False
    if not _SHAPE.fullmatch(rows[0]) and "," in rows[0]:  # the header of a CSV file
        return False
    if len(spaced) > 2 and len({shape[3] for shape in spaced}) == 1 and not spaced[0][3].startswith(",0"):
        return True
    raise Fault(
        f"{shown(spaced[0][0])} can be read in more than one way. If these are ESPnet's shapes, end the file's name "
        "with _shape. If the comma separates columns, pass --column 2. Write fractions with a decimal point."
    )


def _seconds(recordings: kaldi.RecordingLengths, line: str) -> float:
    return recordings.seconds_of(kaldi.segment_of(kaldi.key_and_rest(line)[1]))


def _first_dimension(line: str) -> float:
    if not (shape := _SHAPE.fullmatch(line)):
        raise Fault(f"{shown(line)} is not an id and a shape, such as 812,80. Correct it, or remove it.")
    return float(shape[2])


def _read(lines: Iterator[str], size_of: Callable[[str], float]) -> Table:
    sizes, places = array("d"), array("q")
    for number, line in enumerate(map(str.strip, lines), 1):
        if _is_row(line) or (line and sizes):
            with placed(f"line {number}"):
                sizes.append(size_of(line))
            places.append(number)
    return Table(None, [np.frombuffer(sizes, np.float64)], "line", places)
