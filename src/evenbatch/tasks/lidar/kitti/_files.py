"""KITTI's folders, and its label and result files."""

import io
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from evenbatch._support.reading.text import Fault, blocks_of, checked_text, lines_of, opened, shown, text_of
from evenbatch._support.types import Floats
from evenbatch.tasks.lidar.config._internal import dataset_of, kind_of
from evenbatch.tasks.lidar.data._internal import plain_values

_MOST_OBJECTS = 5000  # in a frame
_PARTS = {"label_2": (".txt",), "velodyne": (".bin", ".npy"), "calib": (".txt",), "image_2": (".png",)}
# The columns of an object's values.
TRUNCATED, OCCLUDED, PICTURED, SIZE, PLACE, TURN, SCORE = 0, 1, slice(3, 7), slice(7, 10), slice(10, 13), 13, 14


@dataclass(frozen=True)
class Frame:
    """The files of one frame of a KITTI folder. Those that it lacks are None."""

    name: str
    folder: Path
    label_2: Path | None
    velodyne: Path | None
    calib: Path | None
    image_2: Path | None

    def _file(self, part: str) -> Path:
        if (path := getattr(self, part)) is None:
            missing = self.folder / part / (self.name + _PARTS[part][0])
            raise ValueError(f"{missing} is missing. Add it, or list the frames to use with --split.")
        return path


@dataclass(frozen=True)
class Objects:
    """The lines of a label or result file.

    Each row of `values` has truncation, occlusion, alpha, the box in the picture, height, width and length, the middle
    of the bottom in the camera's frame, the turn about its y axis, and the score.
    """

    names: list[str]
    values: Floats


def read_frames(
    folder: str | os.PathLike[str], split: str | os.PathLike[str] | Sequence[str] | None = None
) -> list[Frame]:
    """List the frames of a folder that holds `label_2`, `velodyne` and `calib`, or of the `training` folder in it.

    `split` is the frames' names, or a file that lists them, such as `ImageSets/val.txt`. By default all are taken.
    """
    folder = Path(folder)
    inner = {entry.name.lower(): entry for entry in folder.iterdir() if entry.is_dir()}
    if "training" in inner and not inner.keys() & _PARTS.keys():
        return read_frames(inner["training"], split)
    if "velodyne_reduced" in inner:
        inner.setdefault("velodyne", inner["velodyne_reduced"])
    files = {part: files_in(inner[part], *endings) if part in inner else {} for part, endings in _PARTS.items()}
    if "image_2" in inner:
        files["image_2"] = files_in(inner["image_2"], ".jpg", ".jpeg") | files["image_2"]
    if not (known := sorted(files["label_2"].keys() | files["velodyne"].keys())):
        raise ValueError(f"{folder} has no label_2/*.txt and no velodyne/*.bin. Name a KITTI folder, such as training.")
    names = known if split is None else _chosen(split, known)
    return [Frame(name, folder, *(files[part].get(name) for part in _PARTS)) for name in names]


def frames_to_test(document: Mapping[str, Any]) -> list[Frame]:
    """The frames that an mmdet3d config's `test_dataloader` names."""
    dataset = dataset_of(document, "test")
    if not dataset.get("data_root") or kind_of(dataset.get("type", "KittiDataset")) != "KittiDataset":
        raise ValueError("test_dataloader.dataset is not a KittiDataset with a data_root. Set that to a KITTI folder.")
    root = Path(dataset["data_root"])
    folder = root / Path((dataset.get("data_prefix") or {}).get("pts") or "velodyne").parent
    if not dataset.get("ann_file"):
        return read_frames(folder)
    if (listing := root / dataset["ann_file"]).suffix.lower() != ".pkl":
        return read_frames(folder, listing)
    with listing.open("rb") as stream:
        try:
            names = [entry["lidar_points"]["lidar_path"] for entry in plain_values(stream)["data_list"]]
        except Exception:  # a damaged pickle may raise anything
            raise ValueError(f"{listing} is not mmdet3d's infos. Set ann_file to a list such as val.txt.") from None
    return read_frames(folder, names)


def files_in(folder: Path, *endings: str) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        wanted = path.suffix.lower() in endings and not path.name.startswith(".")
        if wanted and found.setdefault(path.stem, path) != path:
            raise ValueError(f"{found[path.stem]} and {path.name} are both frame {path.stem}. Remove one.")
    return found


def labels_of(frames: Sequence[Frame]) -> list[Objects]:
    return [read_objects(frame._file("label_2"), scored=False) for frame in frames]


def read_objects(path: Path, scored: bool) -> Objects:
    names: list[str] = []
    rows = []
    with opened(path) as stream:
        for where, (name, *fields) in fields_of(text_of(stream)):
            if len(fields) not in ((15,) if scored else (14, 15)):
                wanted = "result has 16, ending in its score" if scored else "label has 15"
                raise Fault(f"there are {len(fields) + 1} values, and a KITTI {wanted}. Correct the line.", where)
            if len(names) == _MOST_OBJECTS:
                raise Fault(f"a frame may have {_MOST_OBJECTS:,} objects. Keep the best.", where)
            names.append(name)
            rows.append([*numbers_of(fields, where), 0][:15])
    return Objects(names, np.array(rows, float).reshape(-1, 15))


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


def _chosen(split: str | os.PathLike[str] | Sequence[str], known: list[str]) -> list[str]:
    if isinstance(split, str | os.PathLike):
        with opened(Path(split)) as stream:
            listed = [(f"{split}, {where}", name) for where, names in fields_of(text_of(stream)) for name in names]
    else:
        listed = [("split", str(name)) for name in split]
    names = {name.lstrip("0"): name for name in known} | {name: name for name in known}  # spreadsheets drop zeros
    chosen: dict[str, None] = {}
    for where, given in listed:
        name = names.get(given) or names.get(Path(given).stem) or names.get(given.lstrip("0"))
        if name is None or name in chosen:
            raise ValueError(f"{where}: {shown(given)} is {'listed twice' if name else 'not a frame'}. Remove it.")
        chosen[name] = None
    if not chosen:
        raise ValueError(f"{split} lists no frames. Give it their names, one a line.")
    return list(chosen)
