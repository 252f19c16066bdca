"""List the frames of a folder, in whichever layout it has."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from evenbatch._support.checks import one_of
from evenbatch._support.reading.folders import files_under, visible_entries
from evenbatch._support.reading.text import opened, shown, text_of
from evenbatch.tasks.lidar.data._internal import SCAN_ENDINGS
from evenbatch.tasks.lidar.kitti._internal import fields_in, lines_in

# Each part's endings. Where a frame has files in both groups, as after a conversion, the first group's is taken.
_PARTS = {
    "label_2": ((".txt",), ()),
    "velodyne": (SCAN_ENDINGS[:2], SCAN_ENDINGS[2:]),
    "calib": ((".txt",), ()),
    "image_2": ((".png",), (".jpg", ".jpeg")),
}
_CUSTOM = {"label_2": "labels", "velodyne": "points"}
_OTHER_CLOUDS = (".las", ".laz", ".e57", ".pts", ".xyz")
NO_NUSCENES = "nuScenes' labels and metric are not supported."


@dataclass(frozen=True)
class Frame:
    """The files of one frame. Those that it lacks are None.

    The fields have KITTI's names. In the other layouts too, `velodyne` is the scan and `label_2` has its labels.
    """

    name: str
    folder: Path
    label_2: Path | None
    velodyne: Path | None
    calib: Path | None
    image_2: Path | None
    _kitti: bool = True
    _label_z: str | None = field(default=None, compare=False)  # as the user stated it
    _split: Path | None = field(default=None, compare=False)  # the file that lists it

    @property
    def _centred(self) -> bool:
        return self._label_z == "centre"

    @property
    def _files(self) -> tuple[Path | None, ...]:
        return self.label_2, self.velodyne, self.calib, self.image_2, self._split

    def _file(self, part: str) -> Path:
        if (path := getattr(self, part)) is None:
            missing = self.folder / (part if self._kitti else _CUSTOM[part]) / (self.name + _PARTS[part][0][0])
            other = " To detect with no calibration, name the folder of the scans itself." * (part == "calib")
            raise ValueError(f"{missing} is missing. Add it, or list the frames to use with --split.{other}")
        return path


def read_frames(
    folder: str | os.PathLike[str],
    split: str | os.PathLike[str] | Sequence[str] | None = None,
    *,
    label_z: str | None = None,
) -> list[Frame]:
    """List the frames of a folder, or of the `training` folder in it.

    Args:
        folder: It holds KITTI's `velodyne`, `label_2` and `calib`, or `points` and `labels`, or only scans.
        split: The frames' names, or a file that lists them, such as `ImageSets/val.txt`. By default all are taken.
        label_z: Whether a box's z in `labels`, and in result files for them, is at its "bottom" or its "centre".
            By default it is the bottom, and labels are refused if their points show otherwise.
    """
    folder = Path(folder)
    if label_z is not None:
        label_z = one_of("label_z", "centre" if label_z == "center" else label_z, ("bottom", "centre"))
    inner = {entry.name.lower(): entry for entry in folder.iterdir() if entry.is_dir()}
    if "velodyne_reduced" in inner:
        inner.setdefault("velodyne", inner["velodyne_reduced"])
    if not (kitti := bool(inner.keys() & {"velodyne", "label_2"})):
        if "training" in inner and "points" not in inner:
            return read_frames(inner["training"], split, label_z=label_z)
        if inner.keys() >= {"samples", "sweeps"}:
            raise ValueError(f"{NO_NUSCENES} To find boxes, run detect on {inner['samples'] / 'LIDAR_TOP'}.")
        inner = {part: inner[name] for part, name in _CUSTOM.items() if name in inner}
    elif label_z == "centre":
        raise ValueError(f"{folder} is in KITTI's layout, where a box's place is its bottom. Leave --label-z out.")
    files = {
        part: files_in(inner[part], *others) | files_in(inner[part], *first) if part in inner else {}
        for part, (first, others) in _PARTS.items()
    }
    if not kitti and "velodyne" not in inner:
        files["velodyne"] = _loose_scans(folder, {*inner.values()})
    if split is None and files["velodyne"]:
        _check_none_unread(inner.get("velodyne", folder), files["velodyne"])
    if not (known := sorted(files["label_2"].keys() | files["velodyne"].keys())):
        raise ValueError(
            f"{folder} has no label_2/*.txt, no labels/*.txt and no scans. Name a folder that holds velodyne, points, "
            "or .bin, .npy, .pcd or .ply files."
        )
    names = known if split is None else _chosen(split, known)
    listing = Path(split) if isinstance(split, str | os.PathLike) else None
    return [
        Frame(
            name,
            folder,
            **{part: files[part].get(name) for part in _PARTS},
            _kitti=kitti,
            _label_z=label_z,
            _split=listing,
        )
        for name in names
    ]


def files_in(folder: Path, *endings: str) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in visible_entries(folder):
        if path.name.lower().endswith(endings) and found.setdefault(name := _stem(path), path) != path:
            raise ValueError(f"{found[name]} and {path.name} are both frame {name}. Remove one.")
    return found


def _loose_scans(folder: Path, known: set[Path]) -> dict[str, Path]:
    """Scans that differ only in their endings keep those in their names."""
    entries = [path for path in visible_entries(folder) if path not in known]
    scans = [path for path in entries if path.name.lower().endswith(SCAN_ENDINGS) and not path.is_dir()]
    if scans and (others := sorted({*entries} - {*scans})):
        logging.getLogger("evenbatch").warning(
            "Passed over %s of the entries in %s, such as %s, as they are not .bin, .npy, .pcd or .ply files.",
            *(f"{len(others):,}", folder, shown(others[0].name)),
        )
    stems = Counter(map(_stem, scans))
    taken = {path.name for path in scans}
    return {path.name if stems[_stem(path)] > 1 or _stem(path) in taken else _stem(path): path for path in scans}


def _check_none_unread(folder: Path, scans: Mapping[str, Path]) -> None:
    """No cloud may be left out, whether it is in a subfolder or in another format with no conversion."""
    stems = set(map(_stem, scans.values()))
    for entry in visible_entries(folder):
        if not os.access(entry, os.R_OK) and entry.is_dir():  # such as a disk's lost+found
            continue
        for path in files_under(entry):
            if path.suffix.lower() in _OTHER_CLOUDS and path.stem not in stems:
                raise ValueError(
                    f"{path} is a point cloud in a format that is not read. Save it as .pcd or .ply, or list the "
                    "frames to use with --split."
                )
            if path != entry and path.name.lower().endswith(SCAN_ENDINGS):
                raise ValueError(
                    f"{path} is a scan in a subfolder, which is not read. Move the scans into {folder} under names "
                    "of their own, or list the frames to use with --split. detect also takes the subfolder itself."
                )


def _stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def _chosen(split: str | os.PathLike[str] | Sequence[str], known: list[str]) -> list[str]:
    names = {name.lstrip("0"): name for name in known} | {name: name for name in known}  # spreadsheets drop zeros

    def names_on(line: str) -> list[str]:
        """A frame's name may hold a space or a comma."""
        whole, fields = line.strip('"'), fields_in(line)
        return [whole] if whole in names or (Path(whole).stem in names and not frame_named(fields[0])) else fields

    def frame_named(given: str) -> str | None:
        return names.get(given) or names.get(Path(given).stem) or names.get(given.lstrip("0"))

    if isinstance(split, str | os.PathLike):
        with opened(Path(split)) as stream:
            lines = list(lines_in(text_of(stream)))
        listed = [(f"{split}, {where}", name) for where, line in lines for name in names_on(line)]
    else:
        listed = [("split", str(name)) for name in split]
    chosen: dict[str, None] = {}
    for where, given in listed:
        name = frame_named(given)
        if name is None or name in chosen:
            raise ValueError(f"{where}: {shown(given)} is {'listed twice' if name else 'not a frame'}. Remove it.")
        chosen[name] = None
    if not chosen:
        raise ValueError(f"{split} lists no frames. Give it their names, one a line.")
    return list(chosen)
