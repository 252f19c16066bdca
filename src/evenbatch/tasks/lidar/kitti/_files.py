"""KITTI's label and result files."""

import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evenbatch._support.reading.text import Fault, blocks_of, checked_text, lines_of, opened, shown, text_of
from evenbatch._support.types import Floats

MOST_OBJECTS = 5000  # in a frame
# The columns of an object's values.
TRUNCATED, OCCLUDED, ALPHA, PICTURED, SIZE, PLACE, TURN, SCORE = (
    0,
    1,
    2,
    slice(3, 7),
    slice(7, 10),
    slice(10, 13),
    13,
    14,
)


@dataclass(frozen=True)
class Objects:
    """The lines of a label or result file.

    Each row of `values` has truncation, occlusion, alpha, the box in the picture, height, width and length, the middle
    of the bottom in the camera's frame, the turn about its y axis, and the score.
    """

    names: list[str]
    values: Floats


def read_objects(path: Path, scored: bool) -> Objects:
    names: list[str] = []
    rows = []
    with opened(path) as stream:
        for where, (name, *fields) in fields_of(text_of(stream)):
            if len(fields) not in ((15,) if scored else (14, 15)):
                wanted = "result has 16, ending in its score" if scored else "label has 15"
                raise Fault(f"there are {len(fields) + 1} values, and a KITTI {wanted}. Correct the line.", where)
            if len(names) == MOST_OBJECTS:
                raise Fault(f"a frame may have {MOST_OBJECTS:,} objects. Keep the best.", where)
            names.append(name)
            rows.append([*numbers_of(fields, where), 0][:15])
    return Objects(names, np.array(rows, float).reshape(-1, 15))


def text_of_objects(found: Objects) -> str:
    return "".join(
        f"{one_word(name)} -1 -1 {' '.join(f'{value:.4f}' for value in row[ALPHA:SCORE])} {row[SCORE]:.6f}\n"
        for name, row in zip(found.names, found.values, strict=True)
    )


def one_word(name: str) -> str:
    """A class's name as one field of a line."""
    return "_".join(name.split())


def fields_of(text: io.TextIOWrapper) -> Iterator[tuple[str, list[str]]]:
    """Each line that is not empty, cut at spaces, tabs, commas and semicolons."""
    for number, line in enumerate(lines_of(blocks_of(text)), 1):
        if fields := re.findall(r'[^\s,;:"\ufeff\x1a]+', checked_text(line, number)):
            yield f"line {number}", fields


def numbers_of(fields: list[str], where: str) -> list[float]:
    numbers = []
    for field in fields:
        try:
            numbers.append(float(field))
        except ValueError:
            numbers.append(math.nan)
        if not abs(numbers[-1]) < 1e30:
            raise Fault(f"{shown(field)} is not a finite number. Correct the line.", where)
    return numbers
