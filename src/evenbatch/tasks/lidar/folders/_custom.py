"""The label files of mmdet3d's custom layout. A line is `x y z length width height yaw name`, in the LiDAR's frame.

A result's line ends in its score.
"""

import math
from pathlib import Path

import numpy as np

from evenbatch._support.reading.text import Fault, opened, text_of
from evenbatch.tasks.lidar.data._internal import Boxes, Detections
from evenbatch.tasks.lidar.kitti._internal import MOST_OBJECTS, is_number, label_fields, lines_in, numbers_of, one_word


def read_boxes(path: Path, scored: bool, centred: bool) -> Boxes:
    names: list[str] = []
    rows = []
    with opened(path) as stream:
        for where, line in lines_in(text_of(stream)):
            fields = label_fields(line, numbers=slice(7))
            if fields[0].startswith("#"):
                continue
            if len(names) == MOST_OBJECTS:
                raise Fault(f"a frame may have {MOST_OBJECTS:,} objects. Keep the best.", where)
            name, row = _line(fields, scored, where)
            names.append(name)
            rows.append(row)
    values = np.array(rows, float).reshape(-1, 8)
    values[:, 2] -= centred * values[:, 5] / 2
    return Boxes(names, values[:, :7], values[:, 7])


def text_of_boxes(found: Detections, centred: bool) -> str:
    rows = found.boxes[:, :7].copy()
    rows[:, 2] += centred * rows[:, 5] / 2
    return "".join(
        f"{' '.join(f'{value:.6g}' for value in row)} {one_word(name)} {score:.9g}\n"
        for row, name, score in zip(rows, found.labels, found.scores, strict=True)
    )


def _line(fields: list[str], scored: bool, where: str) -> tuple[str, list[float]]:
    """A name may be a number or several words. A label may have a score too, so that results can serve as labels."""
    words, score = fields[7:], ["0"]
    if len(words) > 1 and is_number(words[-1]) and (scored or not is_number(words[-2])):
        words, score = words[:-1], words[-1:]
    elif scored and len(words) == 1:
        raise Fault("the line has no score after its name, as a result must. Name a folder of results.", where)
    elif scored:
        words = []
    if not words or not is_number(fields[0]) or (len(words) > 1 and any(map(is_number, words))):
        raise Fault(
            f"this is not x y z length width height yaw name{' score' * scored}. Correct the line, with a dot as the "
            "decimal mark, or start it with # if it is a heading.",
            where,
        )
    row = numbers_of([*fields[:7], *score], where)
    if not scored and min(row[3:6]) <= 0:
        raise Fault("the box has no length, width or height. Correct the line.", where)
    if abs(row[6]) > 2 * math.tau:
        raise Fault(f"the yaw is {row[6]:g}, which seems to be in degrees. Give every yaw in radians.", where)
    return "_".join(words), row
