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
_FIELD = re.compile(r'[^\s,;:"\ufeff\x1a]+')
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|[-+]?inf", re.IGNORECASE)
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
        for where, line in lines_in(text_of(stream)):
            name, *fields = label_fields(line, numbers=slice(1, None))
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


def class_key(name: str) -> str:
    """What two spellings of a class share. Letter case does not count, and a space or a separator is an underscore."""
    return ("_".join(_FIELD.findall(name)) or one_word(name)).lower()


def lines_in(text: io.TextIOWrapper) -> Iterator[tuple[str, str]]:
    """Each line that holds more than separators, with its place."""
    for number, line in enumerate(lines_of(blocks_of(text)), 1):
        if _FIELD.search(checked_text(line, number)):
            yield f"line {number}", line.strip().strip("\ufeff\x1a")


def fields_in(line: str) -> list[str]:
    """Cut at spaces, tabs, commas and semicolons."""
    return _FIELD.findall(line)


def fields_of(text: io.TextIOWrapper) -> Iterator[tuple[str, list[str]]]:
    return ((where, fields_in(line)) for where, line in lines_in(text))


def label_fields(line: str, numbers: slice) -> list[str]:
    """Where white space alone parts the `numbers`, it alone parts the line, so a class may be named `a,b`."""
    words = line.split()
    return words if words[numbers] and all(map(is_number, words[numbers])) else fields_in(line)


def is_number(field: str) -> bool:
    return _NUMBER.fullmatch(field) is not None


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
