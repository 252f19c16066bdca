"""Read a scan from its file, and give its points the values and units that the model takes."""

import io
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.reading.text import Fault, named, opened
from evenbatch.tasks.lidar.config._internal import AGE, Config, Reading, Units
from evenbatch.tasks.lidar.data._clouds import MOST_BYTES, columns_of, pcd_fields, ply_fields
from evenbatch.tasks.lidar.data._doubts import Doubt

Points = NDArray[np.float32]

NOT_FINITE, CROWDED_OUT = "that are not finite", "in pillars past max_pillars"
SCAN_ENDINGS = tuple(ending + packed for packed in ("", ".gz") for ending in (".bin", ".npy", ".pcd", ".ply"))
_USUAL_WIDTHS = (3, 4, 5, 6, 7)
_LOOKED_AT = 4200  # values, which every usual width divides
_AGES_LOST = Doubt(
    "ages",
    "The fifth values look like the ages of merged sweeps, and the config would set them to 0, as mmdet3d does.",
    "To keep them, take LoadPointsFromMultiSweeps out of its test pipeline, and give its use_dim to "
    "LoadPointsFromFile. If they are not ages, set them to 0 in the scans.",
)


@dataclass(frozen=True)
class Scan:
    """`points` has a row for each finite point, with the values that the config uses. `dropped` counts the others.

    They are in the model's units: scaled, and shifted in z, as `load` was told.
    """

    points: Points
    dropped: int = 0
    _doubt: Doubt | None = field(default=None, compare=False, repr=False)  # about the file, raised when it is used


def read_scan(path: str | os.PathLike[str], config: Config) -> Scan:
    """Read a `.pcd` or `.ply` file, a `.npy` with a row a point, or a `.bin` of `load_dim` float32 values a point."""
    reading, ending = config._reading, Path(Path(path).name.lower().removesuffix(".gz")).suffix
    with opened(Path(path)) as stream:
        if len(data := stream.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise Fault(f"a scan may have {MOST_BYTES:,} bytes. Split it.")
        if data.startswith(b"\x93NUMPY"):
            return _from_table(_from_npy(data, reading.stored), reading)
        if ending == ".bin":
            return _from_table(_from_bin(data, reading.stored), reading)
        if ending in (".pcd", ".ply"):
            fields = pcd_fields(data) if ending == ".pcd" else ply_fields(data)
            if reading.has_stored_ages:
                return _from_table(columns_of(fields, reading.stored)[0], reading)
            return _prepared(*columns_of(fields, len(reading.measured)), reading)
        raise Fault("this is neither a .bin, .pcd or .ply file nor a whole .npy file. Save the points as one of those.")


def scan_of(scan: Scan | NDArray[Any] | str | os.PathLike[str], config: Config) -> Scan:
    """An array is taken as `read_scan` takes one from a file."""
    if isinstance(scan, str | os.PathLike):
        scan = read_scan(scan, config)
    elif not isinstance(scan, Scan):
        with named("scan"):
            scan = _from_table(np.asarray(scan), config._reading)
    log_left_out(scan.dropped, NOT_FINITE)
    return scan


def log_left_out(points: int, why: str) -> None:
    if points:
        logging.getLogger("evenbatch").warning("Dropped %s points %s.", f"{points:,}", why)


def _from_table(table: NDArray[Any], reading: Reading) -> Scan:
    """It has the file's columns, or only those that are used. A fifth column that is set to 0 may be lacking."""
    measured, width = reading.measured, table.shape[1] if table.ndim == 2 and table.dtype.kind in "fiu" else 0
    whole = width == reading.stored or (reading.sweeps is not None and width == 4 > max(measured))
    if not whole and width != len(measured):
        raise Fault(
            f"the array has shape {table.shape} and type {table.dtype}, but the config's load_dim is "
            f"{reading.stored}. Give a row of that many numbers for each point."
        )
    merged = AGE in reading.used and width > 4 and table[:, 4].min(initial=0) >= 0 < table[:, 4].max(initial=0) < 1
    chosen = table[:, measured] if whole and measured != list(range(width)) else table
    return _prepared(chosen, _AGES_LOST if merged else None, reading)


def _prepared(measured: NDArray[Any], doubt: Doubt | None, reading: Reading) -> Scan:
    with np.errstate(over="ignore", invalid="ignore"):
        if (units := reading.units) != Units():
            measured = measured.astype(float)
            measured[:, :3] *= units.length_scale
            measured[:, 2] += units.z_shift
            measured[:, 3:4] *= units.intensity_scale
        points = np.ascontiguousarray(measured, np.float32)
    if not (finite := np.isfinite(points)).all():
        placed, points = np.count_nonzero(finite[:, :3].all(axis=1)), points[finite.all(axis=1)]
        if len(points) < placed / 2:
            raise Fault("most points have an x, y and z, but another value that is NaN or infinite. Set those to 0.")
    dropped = len(measured) - len(points)
    for column in np.flatnonzero(np.equal(reading.used, AGE)):
        points = np.insert(points, column, 0, axis=1)
    if reading.sweeps and reading.sweeps.copies:
        copy = points[(np.abs(points[:, :2]) >= 1).any(axis=1)] if reading.sweeps.remove_close else points
        points = np.concatenate([points, *[copy] * reading.sweeps.copies])
    return Scan(points, dropped, doubt)


def _from_npy(data: bytes, width: int) -> NDArray[Any]:
    try:
        stored: NDArray[Any] = np.load(io.BytesIO(data), allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise Fault(f"it is truncated, or is not an array of numbers ({error}). Copy or save it again.") from None
    return stored if stored.size else np.zeros((0, width))


def _from_bin(data: bytes, width: int) -> Points:
    """The file does not say its type or its width, and a wrong one can divide it evenly. So look at the values."""
    values = np.frombuffer(data, "<f4", len(data) // 4)
    if len(first := values[:_LOOKED_AT]) >= 120:
        with np.errstate(invalid="ignore"):
            sizes = np.abs(np.nan_to_num(first, posinf=0, neginf=0))
        if np.mean((sizes > 1e15) | ((sizes > 0) & (sizes < 1e-30))) > 0.05 and not _is_scan(sizes, width):
            raise Fault("its values are not coordinates. Save them as float32: points.astype('float32').tofile(path).")
        shares = {other: _explained(sizes, other) for other in _USUAL_WIDTHS if len(data) % (4 * other) == 0}
        likely = [other for other, share in shares.items() if share > _explained(sizes, width) + 0.15]
        if likely:
            mend = (
                f"points[:, :{width}]" if likely[0] > width else f"np.pad(points, [(0, 0), (0, {width - likely[0]})])"
            )
            raise Fault(
                f"it seems to hold {likely[0]} floats a point, but the config's load_dim is {width}. Use a config "
                f"for such scans, or save {width} values a point: {mend}.tofile(path)."
            )
    if len(data) % (4 * width):
        raise Fault(
            f"it is truncated: its {len(data):,} bytes are not a whole number of points of {width} floats. Copy it "
            "again, or correct the config's load_dim."
        )
    return values.reshape(-1, width)


def _is_scan(sizes: Points, width: int) -> bool:
    """Whether x, y and z are lengths. Further values may be anything, such as packed colours."""
    places = sizes[: len(sizes) // width * width].reshape(-1, width)[:, :3]
    return bool(np.mean(places > 1e15) < 0.02)


def _explained(sizes: Points, width: int) -> float:
    """The share of the values' variance that their column explains. At a wrong width, all columns look alike."""
    table = np.log1p(sizes[: len(sizes) // width * width].astype(float)).reshape(-1, width)
    return float(table.mean(axis=0).var() / (table.var() + 1e-12))
