"""The scans of a folder, as training and evaluation load them."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evenbatch._support.kernels import each
from evenbatch._support.types import Floats, Ints
from evenbatch.tasks.lidar.config._internal import Config
from evenbatch.tasks.lidar.data._internal import (
    CROWDED_OUT,
    NOT_FINITE,
    Points,
    Scan,
    doubts_about,
    log_left_out,
    points_in,
    read_scan,
    sort,
    top_intensity,
)
from evenbatch.tasks.lidar.folders._frames import Frame
from evenbatch.tasks.lidar.folders._labels import camera_of

_log = logging.getLogger("evenbatch")
_LOOKED_AT = 16  # frames, to see where their labels' z is


class Survey(NamedTuple):
    """A value for each scan."""

    pillars: Ints
    dropped: Ints
    intensities: Floats  # how high they go


class Scans:
    """With `camera_view`, KITTI's frames are cut to what their camera sees. The others have no camera."""

    def __init__(self, frames: Sequence[Frame], config: Config, camera_view: bool | None = None) -> None:
        cut = config._reading.camera_view if camera_view is None else camera_view
        self.frames, self._config = list(frames), config
        self._cameras = [camera_of(frame) if cut and frame._kitti else None for frame in frames]
        self._paths = [frame._file("velodyne") for frame in frames]

    def points(self, index: int) -> Points:
        return self._in_view(index, read_scan(self._paths[index], self._config))

    def survey(self, training: bool, intensity: float | None) -> Survey:
        """Read every scan once, so that a bad one is named before any work is done. Each kind of doubt is logged once.

        `intensity` is how high the model's intensities go, if it has learnt any.
        """

        def surveyed(index: int) -> tuple[tuple[float, ...], dict[str, str]]:
            scan = read_scan(self._paths[index], self._config)
            found = sort(points := self._in_view(index, scan), self._config, training)
            doubts = doubts_about(scan, self._config, intensity)
            if len(scan.points) and not len(points):
                doubts["view"] = "The camera sees none of the points. Correct calib, or pass --whole-scans."
            return (len(found.counts), scan.dropped, found.crowded_out, top_intensity(points)), doubts

        found = each(surveyed, range(len(self.frames)))
        values = np.reshape([numbers for numbers, _ in found], (-1, 4)).T
        pillars, *left_out = values[:3].astype(np.int64)
        for counts, why in zip(left_out, (NOT_FINITE, CROWDED_OUT), strict=True):
            if len(scans := np.flatnonzero(counts)):
                log_left_out(int(counts.sum()), f"{why}, from {len(scans):,} scans such as {self._paths[scans[0]]}")
        for kind in dict.fromkeys(kind for _, doubts in found for kind in doubts):
            first, *others = (index for index, (_, doubts) in enumerate(found) if kind in doubts)
            more = f" and {len(others):,} more of the {len(found):,} scans" if others else ""
            _log.warning("%s%s: %s", self._paths[first], more, found[first][1][kind])
        return Survey(pillars, left_out[0], values[3])

    def check_label_z(self, boxes: Sequence[Floats]) -> None:
        """Tools differ on whether z is a box's bottom or its centre. With the wrong one, half of it is empty."""
        chosen = [index for index, frame in enumerate(self.frames) if not frame._kitti and len(boxes[index])]
        far, beyond = 0, 0  # the points in the half that would be empty, and in the half that the box would lack
        for index in chosen[:: len(chosen) // _LOOKED_AT + 1]:
            points, centred = self.points(index), self.frames[index]._centred
            far += _points_between(points, boxes[index], *((0, 0.4) if centred else (0.6, 1)))
            beyond += _points_between(points, boxes[index], *((1.1, 1.5) if centred else (-0.5, -0.1)))
        if beyond > 5 * far + 20:
            read, other = ("centre", "bottom") if centred else ("bottom", "centre")
            _log.warning(
                "The labels' z is read as that of a box's %s, but by the points it is its %s. Pass --label-z %s.",
                *(read, other, other),
            )

    def _in_view(self, index: int, scan: Scan) -> Points:
        return scan.points if (camera := self._cameras[index]) is None else camera.view_of(scan.points)


def _points_between(points: Points, boxes: Floats, low: float, high: float) -> int:
    """Count those over or under the boxes, between two shares of their height."""
    slabs = boxes.copy()
    slabs[:, 2], slabs[:, 5] = boxes[:, 2] + low * boxes[:, 5], (high - low) * boxes[:, 5]
    return sum(map(len, points_in(points, slabs)))
