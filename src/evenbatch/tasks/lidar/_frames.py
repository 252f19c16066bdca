"""The scans of a KITTI folder, as both tasks load them."""

import logging
from collections.abc import Sequence

import numpy as np

from evenbatch._support.kernels import each
from evenbatch._support.types import Ints
from evenbatch.planning import Cost
from evenbatch.tasks.lidar._camera import camera_of
from evenbatch.tasks.lidar._config import Config
from evenbatch.tasks.lidar._kitti import Frame
from evenbatch.tasks.lidar._pillars import sort
from evenbatch.tasks.lidar._scans import Points, Scan, read_scan

_log = logging.getLogger("evenbatch")


class Scans:
    def __init__(self, frames: Sequence[Frame], config: Config, camera_view: bool) -> None:
        self.frames, self.cameras = list(frames), [camera_of(frame) for frame in frames]
        self._paths, self._config, self._cut = [frame._file("velodyne") for frame in frames], config, camera_view

    def points(self, index: int) -> Points:
        return self._read(index).points

    def pillars(self, training: bool) -> Ints:
        """Read every scan once, so that a bad one is named before any work is done. What is left out is logged."""

        def counted(index: int) -> tuple[int, int, int]:
            scan = self._read(index)
            found = sort(scan.points, self._config._architecture.grid, self._config._reading.bounds, training)
            return len(found.counts), scan.dropped, found.crowded_out

        pillars, *left_out = np.array(each(counted, range(len(self.frames))), np.int64).reshape(-1, 3).T
        for counts, why in zip(left_out, (NOT_FINITE, CROWDED_OUT), strict=True):
            if len(scans := np.flatnonzero(counts)):
                log_left_out(int(counts.sum()), f"{why}, from {len(scans):,} scans such as {self._paths[scans[0]]}")
        return pillars

    def _read(self, index: int) -> Scan:
        scan = read_scan(self._paths[index], self._config)
        return Scan(self.cameras[index].view_of(scan.points), scan.dropped) if self._cut else scan


NOT_FINITE, CROWDED_OUT = "that are not finite", "in pillars past the config's max_voxels"


def log_left_out(points: int, why: str) -> None:
    if points:
        _log.warning("Dropped %s points %s.", f"{points:,}", why)


def scan_cost(config: Config) -> Cost:
    """Count multiplications. The convolutions cost the same for every scan, and far more than its pillars do."""
    plan = config._architecture
    cells, width, dense = plan.grid.shape[1] * plan.grid.shape[2], plan.encoder.widths[-1], 0.0
    for block in plan.blocks:
        cells //= block.stride**2
        dense += 9 * cells * block.width * (width + block.layers * block.width)
        width = block.width
    return Cost(per_sample=dense / (plan.grid.places * (plan.encoder.values + 6) * plan.encoder.widths[-1]))
