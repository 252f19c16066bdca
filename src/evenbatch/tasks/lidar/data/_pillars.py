"""Sort points into pillars, as mmcv does: pillars in the order that they are met, each with its first points.

Most places of most pillars are empty, so the points stay one flat run, each with the number of its pillar.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.kernels import kernel
from evenbatch._support.types import Codes
from evenbatch.tasks.lidar.config._internal import Config
from evenbatch.tasks.lidar.data._scans import Points


class Sorted(NamedTuple):
    """Where the kept points of one scan go."""

    kept: Codes
    owners: Codes
    counts: Codes
    coors: Codes
    crowded_out: int  # points that are in range, but whose pillar is past the limit


def voxelize(points: NDArray[np.float32], config: Config) -> tuple[Points, Codes, Codes]:
    """Return an exported model's inputs: `voxels`, `num_points` and `coors`. `points` is as in a `Scan`."""
    grid, values = config._architecture.grid, config._architecture.encoder.values
    if np.ndim(points) != 2 or points.shape[1] != values:
        raise ValueError(f"points has shape {np.shape(points)}. Give a row of {values} numbers for each point.")
    pillars = sort(points, config, training=False)
    return voxels_of(points, pillars, grid.places), pillars.counts, pillars.coors


def voxels_of(points: Points, pillars: Sorted, places: int) -> Points:
    """Each pillar's points, followed by zeros."""
    voxels = np.zeros((len(pillars.counts), places, points.shape[1]), np.float32)
    _spread(_plain(points), pillars.kept, pillars.owners, voxels)
    return voxels


def sort(points: Points, config: Config, training: bool, bounds: Sequence[float] = ()) -> Sorted:
    """Only points inside `bounds` are kept. By default those are the test pipeline's.

    The config's `max_voxels` binds training alone. The network takes any number of pillars, and the last ones in a
    file are often one whole part of the scene.
    """
    grid, bounds = config._architecture.grid, bounds or config._reading.bounds
    limits = np.array([grid.bounds[:3], grid.cell, grid.shape[::-1], bounds[:3], bounds[3:]], np.float32)
    cells = _cells(_plain(points), limits)
    most = grid.most_pillars[0] if training else config._reading.max_pillars or len(cells)
    return Sorted(*_sort(cells, grid.shape[1], grid.shape[2], grid.places, most))


def _plain(points: Points) -> Points:
    """Numba would compile a writable array's kernel apart from a read-only one's."""
    view = np.ascontiguousarray(points, np.float32).view()
    view.flags.writeable = False
    return view


@kernel
def _cells(points: Points, limits: Points) -> Codes:
    """Each point's cell, or -1. It is float32's division, as in mmcv, since that decides points on an edge."""
    (x0, y0, z0), (dx, dy, dz), (nx, ny, _) = limits[0], limits[1], limits[2]
    (left, near, low), (right, far, high) = limits[3], limits[4]
    cells = np.full(len(points), -1, np.int32)
    for at in range(len(points)):
        x, y, z = points[at, 0], points[at, 1], points[at, 2]
        if x >= x0 and left < x < right and near < y < far and low < z < high:
            column, row, layer = (x - x0) / dx, (y - y0) / dy, (z - z0) / dz
            if column < nx and 0 <= row < ny and 0 <= layer < 1:
                cells[at] = np.int32(row) * np.int32(nx) + np.int32(column)
    return cells


@kernel
def _sort(cells: Codes, rows: int, columns: int, places: int, most: int) -> tuple[Codes, Codes, Codes, Codes, int]:
    """One pass over the points, with a table of each cell's pillar."""
    table = np.full(rows * columns, -1, np.int32)
    kept, owners = np.empty(len(cells), np.int32), np.empty(len(cells), np.int32)
    counts, firsts = np.zeros(min(most, len(cells)), np.int32), np.empty(min(most, len(cells)), np.uint32)
    pillars = points = crowded_out = 0
    for at in range(len(cells)):
        if cells[at] < 0:
            continue
        cell = np.uint32(cells[at])  # an unsigned index needs no check for counting from the end
        if table[cell] < 0:
            if pillars == most:
                crowded_out += 1
                continue
            table[cell], firsts[pillars] = pillars, cell
            pillars += 1
        owner = np.uint32(table[cell])
        kept[points], owners[points] = at, owner
        room = counts[owner] < places
        counts[owner] += room
        points += room
    coors = np.zeros((pillars, 4), np.int32)
    for pillar in range(pillars):
        coors[pillar, 2], coors[pillar, 3] = divmod(firsts[pillar], np.uint32(columns))
    return kept[:points], owners[:points], counts[:pillars], coors, crowded_out


@kernel
def _spread(points: Points, kept: Codes, owners: Codes, voxels: Points) -> None:
    filled = np.zeros(len(voxels), np.uint32)
    for at in range(len(kept)):
        point, owner = np.uint32(kept[at]), np.uint32(owners[at])
        place = filled[owner]
        filled[owner] += 1
        for value in range(points.shape[1]):
            voxels[owner, place, value] = points[point, value]
