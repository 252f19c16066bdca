"""The scans of a folder, as training and evaluation load them."""

from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from evenbatch._support.kernels import each
from evenbatch._support.types import Floats, Ints
from evenbatch.tasks.lidar.config._internal import Config, Sensor
from evenbatch.tasks.lidar.data._internal import (
    CROWDED_OUT,
    NOT_FINITE,
    Doubt,
    Points,
    Scan,
    doubts_about,
    ground_under,
    intensities_agree,
    log_left_out,
    read_scan,
    refuse_or_warn,
    sort,
    top_intensity,
)
from evenbatch.tasks.lidar.folders._frames import Frame
from evenbatch.tasks.lidar.folders._label_z import check_against_points, check_hold_points
from evenbatch.tasks.lidar.folders._labels import camera_of

_LOOKED_AT = 16  # frames, to see where their labels' z is
_FEWEST_PILLARS = 30  # in a scan whose intensities say anything
_UNSEEN = Doubt("view", "The camera sees none of the points.", "Correct calib, or pass --whole-scans.")


class Survey(NamedTuple):
    """A value for each scan."""

    pillars: Ints
    dropped: Ints
    crowded_out: Ints
    digests: list[str | None]  # the same for the same points, in whichever file. An empty scan has none
    intensities: Floats  # how high they go
    grounds: Floats  # NaN where too little of it is seen

    def sensor(self) -> Sensor:
        """What the scans are like. At least one must have a pillar."""
        intensity, grounds = np.median(self.intensities[self.pillars > 0]), self.grounds[~np.isnan(self.grounds)]
        return Sensor(float(f"{intensity:.3g}"), round(float(np.median(grounds)), 2) if len(grounds) else None)


class Scans:
    """With `camera_view`, KITTI's frames are cut to what their camera sees. The others have no camera."""

    def __init__(self, frames: Sequence[Frame], config: Config, camera_view: bool | None = None) -> None:
        cut = config._reading.camera_view if camera_view is None else camera_view
        self.frames, self._config = list(frames), config
        shift = config._reading.units.z_shift
        self._cameras = [
            camera_of(frame).for_points_raised_by(shift) if cut and frame._kitti else None for frame in frames
        ]
        self._paths = [frame._file("velodyne") for frame in frames]

    def points(self, index: int) -> Points:
        return self._in_view(index, read_scan(self._paths[index], self._config))

    def survey(self, training: bool, sensor: Sensor, learnt: bool = True) -> Survey:
        """Read every scan once, so that a bad one, or one that does not suit the model, is named before any work.

        `learnt` is False for weights that have yet to learn any intensities.
        """
        config = self._config

        def surveyed(index: int) -> tuple[tuple[float, ...], list[Doubt], str | None]:
            scan = read_scan(self._paths[index], config)
            points = self._in_view(index, scan)
            pillars, doubts = sort(points, config, training), doubts_about(scan, config, sensor, learnt)
            if len(scan.points) and not len(points):
                doubts.append(_UNSEEN)
            counts = len(pillars.counts), scan.dropped, pillars.crowded_out
            digest = sha256(scan.points[:, :3].tobytes()).hexdigest() if len(scan.points) else None
            return (*counts, top_intensity(points, config), ground_under(scan.points, config)), doubts, digest

        reports = each(surveyed, range(len(self.frames)))
        refuse_or_warn([doubts for _, doubts, _ in reports], self._paths)
        *counts, intensities, grounds = np.reshape([numbers for numbers, _, _ in reports], (-1, 5)).T
        pillars, dropped, crowded_out = np.array(counts, np.int64)
        self._log_left_out(dropped, NOT_FINITE)
        if not training:
            self._log_left_out(crowded_out, CROWDED_OUT)
        return Survey(pillars, dropped, crowded_out, [digest for _, _, digest in reports], intensities, grounds)

    def check_one_scale(self, survey: Survey) -> None:
        """Random weights learn any intensities, but not two scales of them at once."""
        lit = np.flatnonzero((survey.pillars >= _FEWEST_PILLARS) & (survey.intensities > 0))
        usual = float(np.median(survey.intensities[lit])) if len(lit) else 0
        for index in lit:
            if not intensities_agree(top := survey.intensities[index], usual):
                raise ValueError(
                    f"{self._paths[index]}: the intensities go up to {top:.3g}, and those of the median scan up to "
                    f"{usual:.3g}. Save all scans on one scale, or pass --intensity-scale 0 to do without intensities."
                )

    def check_labels(self, boxes: Sequence[Floats], training: bool = False) -> None:
        """Compare some frames' boxes with their points. The boxes are in the model's frame, as the points are."""
        labelled = [index for index, rows in enumerate(boxes) if len(rows)]
        if chosen := labelled[:: len(labelled) // _LOOKED_AT + 1]:
            frame, scans = self.frames[chosen[0]], [(self.points(index), boxes[index]) for index in chosen]
            if training:
                check_hold_points(frame, scans)
            check_against_points(frame, scans)

    def check_in_view(self, boxes: Sequence[Floats]) -> None:
        """A label whose points are cut away could only be missed."""
        for frame, camera, rows in zip(self.frames, self._cameras, boxes, strict=True):
            if camera is not None and not camera.pictured(rows)[1].all():
                raise ValueError(
                    f"{frame.label_2} has a box that the camera cannot see, and the config cuts scans to its view. "
                    "Pass --whole-scans, or --camera-view to count such boxes as missed."
                )

    def _log_left_out(self, counts: Ints, why: str) -> None:
        if len(scans := np.flatnonzero(counts)):
            log_left_out(int(counts.sum()), f"{why}, from {len(scans):,} scans such as {self._paths[scans[0]]}")

    def _in_view(self, index: int, scan: Scan) -> Points:
        return scan.points if (camera := self._cameras[index]) is None else camera.view_of(scan.points)
