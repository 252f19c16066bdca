"""Make what `ObjectSample` needs from the training frames: the objects to paste, and the roads to stand them on."""

import logging
from collections.abc import Sequence

import numpy as np

from evenbatch._support.kernels import each
from evenbatch._support.types import Floats
from evenbatch.tasks.lidar.config._internal import Pasting
from evenbatch.tasks.lidar.data._internal import Cutout, Database, points_in
from evenbatch.tasks.lidar.folders._frames import Frame, files_in
from evenbatch.tasks.lidar.folders._labels import TrainingLabels, camera_of, numbers_among
from evenbatch.tasks.lidar.folders._scans import Scans

_log = logging.getLogger("evenbatch")


def database_of(scans: Scans, labels: Sequence[TrainingLabels], classes: Sequence[str], how: Pasting) -> Database:
    wanted, least = (
        dict(zip(numbers_among(by_name, classes).tolist(), by_name.values(), strict=True))
        for by_name in (how.wanted, how.least_points)
    )
    wanted.pop(-1, None)

    def cut_out(index: int) -> list[tuple[int, Cutout]]:
        boxes, numbers, difficulties = labels[index]
        if not (usable := np.isin(numbers, list(wanted)) & ~np.isin(difficulties, how.left_out)).any():
            return []
        points = scans.points(index)
        found = zip(numbers[usable].tolist(), boxes[usable], points_in(points, boxes[usable]), strict=True)
        return [
            (number, Cutout(box, points[own], index)) for number, box, own in found if len(own) >= least.get(number, 0)
        ]

    cutouts: dict[int, list[Cutout]] = {number: [] for number in wanted}
    for found in each(cut_out, range(len(labels))):
        for number, cutout in found:
            cutouts[number].append(cutout)
    counts = {
        name: len(cutouts.get(n, ())) for name, n in zip(how.wanted, numbers_among(how.wanted, classes), strict=True)
    }
    _log.info("ObjectSample pastes from %s.", ", ".join(f"{count:,} {name}" for name, count in counts.items()))
    if not any(counts.values()):
        raise ValueError(
            "ObjectSample has no object to paste. Name your classes in its sample_groups, loosen its prepare, or pass "
            "--without ObjectSample."
        )
    return Database(cutouts, wanted, how.rate)


def grounds_of(frames: Sequence[Frame], z_shift: float) -> list[Floats]:
    """KITTI's road planes are a download of their own, which many folders lack."""
    folders = {frame.folder for frame in frames if frame._kitti}
    planes = {one: files_in(one / "planes", ".txt") for one in folders if (one / "planes").is_dir()}
    paths = [planes.get(frame.folder, {}).get(frame.name) for frame in frames]
    if lacking := [frame for frame, path in zip(frames, paths, strict=True) if path is None]:
        raise ValueError(
            f"The config's use_ground_plane needs each frame's road, and {len(lacking):,} of the {len(frames):,} "
            f"frames, such as {lacking[0].name}, have no file in a KITTI folder's planes. Add those files, or pass "
            "--without use_ground_plane to paste objects at their own heights."
        )
    return [
        camera_of(frame).for_points_raised_by(z_shift).ground_in(path)
        for frame, path in zip(frames, filter(None, paths), strict=True)
    ]
