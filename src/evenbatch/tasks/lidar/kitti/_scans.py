"""The scans of a KITTI folder, as training and evaluation load them."""

from collections.abc import Sequence

import numpy as np

from evenbatch._support.kernels import each
from evenbatch._support.types import Ints
from evenbatch.tasks.lidar.config._internal import Config
from evenbatch.tasks.lidar.data._internal import (
    CROWDED_OUT,
    NOT_FINITE,
    Detections,
    Points,
    Scan,
    log_left_out,
    read_scan,
    sort,
)
from evenbatch.tasks.lidar.kitti._camera import camera_of
from evenbatch.tasks.lidar.kitti._files import Frame, Objects


class Scans:
    def __init__(self, frames: Sequence[Frame], config: Config, camera_view: bool | None = None) -> None:
        self.frames, self.cameras = list(frames), [camera_of(frame) for frame in frames]
        self._paths, self._config = [frame._file("velodyne") for frame in frames], config
        self._cut = config._reading.camera_view if camera_view is None else camera_view

    def points(self, index: int) -> Points:
        return self._read(index).points

    def pillars(self, training: bool) -> Ints:
        """Read every scan once, so that a bad one is named before any work is done. What is left out is logged."""

        def counted(index: int) -> tuple[int, int, int]:
            scan = self._read(index)
            found = sort(scan.points, self._config, training)
            return len(found.counts), scan.dropped, found.crowded_out

        pillars, *left_out = np.array(each(counted, range(len(self.frames))), np.int64).reshape(-1, 3).T
        for counts, why in zip(left_out, (NOT_FINITE, CROWDED_OUT), strict=True):
            if len(scans := np.flatnonzero(counts)):
                log_left_out(int(counts.sum()), f"{why}, from {len(scans):,} scans such as {self._paths[scans[0]]}")
        return pillars

    def objects_of(self, results: Sequence[Detections]) -> list[Objects]:
        """Each scan's boxes, as its camera sees them."""
        return [camera.objects_of(found) for camera, found in zip(self.cameras, results, strict=True)]

    def _read(self, index: int) -> Scan:
        scan = read_scan(self._paths[index], self._config)
        return Scan(self.cameras[index].view_of(scan.points), scan.dropped) if self._cut else scan
