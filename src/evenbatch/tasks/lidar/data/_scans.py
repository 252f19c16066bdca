"""Read a scan from `.bin` or `.npy`."""

import io
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.reading.text import Fault, named, opened
from evenbatch.tasks.lidar.config._internal import Config, Reading

Points = NDArray[np.float32]

NOT_FINITE, CROWDED_OUT = "that are not finite", "in pillars past the config's max_voxels"
_MOST_BYTES = 1 << 29
_USUAL_WIDTHS = (3, 4, 5, 6, 7)
_LOOKED_AT = 4200  # values, which every usual width divides


@dataclass(frozen=True)
class Scan:
    """`points` has a row for each finite point, with the values that the config uses. `dropped` counts the others."""

    points: Points
    dropped: int = 0


def read_scan(path: str | os.PathLike[str], config: Config) -> Scan:
    """Read little-endian float32 values, `load_dim` a point, or a NumPy array with a row a point."""
    with opened(Path(path)) as stream:
        if len(data := stream.read(_MOST_BYTES + 1)) > _MOST_BYTES:
            raise Fault(f"a scan may have {_MOST_BYTES:,} bytes. Split it.")
        if data.startswith(b"\x93NUMPY"):
            return _finite(_from_npy(data, config._reading.stored), config._reading)
        if Path(path).name.lower().removesuffix(".gz").endswith(".bin"):
            return _finite(_from_bin(data, config._reading.stored), config._reading)
        raise Fault("this is neither a .bin file nor a whole .npy file. Save the points as one of those.")


def finite_points(scan: Scan | NDArray[Any] | str | os.PathLike[str], config: Config) -> Points:
    """An array is taken as `read_scan` takes one from a file."""
    if isinstance(scan, str | os.PathLike):
        scan = read_scan(scan, config)
    elif not isinstance(scan, Scan):
        with named("scan"):
            scan = _finite(np.asarray(scan), config._reading)
    log_left_out(scan.dropped, NOT_FINITE)
    return scan.points


def log_left_out(points: int, why: str) -> None:
    if points:
        logging.getLogger("evenbatch").warning("Dropped %s points %s.", f"{points:,}", why)


def _finite(points: NDArray[Any], reading: Reading) -> Scan:
    widths = {reading.stored, len(reading.used)}
    if points.ndim != 2 or points.shape[1] not in widths or points.dtype.kind not in "fiu":
        raise Fault(
            f"the array has shape {points.shape} and type {points.dtype}, but the config's load_dim is "
            f"{reading.stored}. Give a row of that many numbers for each point."
        )
    if points.shape[1] == reading.stored and reading.used != tuple(range(reading.stored)):
        points = points[:, reading.used]
    with np.errstate(over="ignore"):
        points = np.ascontiguousarray(points, np.float32)
    if (finite := np.isfinite(points)).all():
        return Scan(points)
    kept = points[finite.all(axis=1)]
    return Scan(kept, len(points) - len(kept))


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
            raise Fault(
                f"it seems to hold {likely[0]} floats a point, but the config's load_dim is {width}. Set load_dim to "
                f"{likely[0]}, or save the points as .npy."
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
