"""Go between the LiDAR's frame, in which the model works, and that of KITTI's left colour camera."""

import math
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.reading.text import Fault, opened, text_of
from evenbatch._support.types import Flags, Floats
from evenbatch.tasks.lidar._extra import require_package
from evenbatch.tasks.lidar.data._internal import Detections, Points, wrapped
from evenbatch.tasks.lidar.kitti._files import PLACE, SIZE, TURN, Objects, fields_of, numbers_of

_USUAL_PICTURE = (1242, 375)
_MATRICES = {"P2": 4, "R0_rect": 3, "Tr_velo_to_cam": 4}  # and their columns
_OTHER_NAMES = {"r_rect": "r0_rect", "tr_velo_cam": "tr_velo_to_cam"}  # in the tracking benchmark
_NEAREST = 0.01  # metres. A corner behind the camera is taken to be this far in front


@dataclass(frozen=True)
class Camera:
    from_lidar: Floats  # 4 × 4
    to_picture: Floats  # 4 × 4
    picture: tuple[int, int]  # its width and height

    def for_points_raised_by(self, metres: float) -> "Camera":
        from_lidar = self.from_lidar.copy()
        from_lidar[:, 3] -= metres * from_lidar[:, 2]
        return replace(self, from_lidar=from_lidar)

    def view_of(self, points: Points) -> Points:
        """The points that lie in the picture."""
        across, down, depth = _moved(points[:, :3], self.to_picture @ self.from_lidar).T
        seen = (across >= 0) & (across < depth * self.picture[0]) & (down >= 0) & (down < depth * self.picture[1])
        return points[seen]

    def boxes_of(self, objects: Floats) -> Floats:
        place = _moved(objects[:, PLACE], np.linalg.inv(self.from_lidar))
        return np.column_stack([place, objects[:, SIZE][:, ::-1], _other_turn(objects[:, TURN])])

    def ground_in(self, path: Path) -> Floats:
        """The road's plane, from the last line of a file in `planes`, as a unit normal that points up and an offset."""
        with opened(path) as stream:
            where, fields = [(None, []), *fields_of(text_of(stream))][-1]
            if where is None or len(fields) != 4:
                raise Fault("a plane's last line has 4 numbers. Correct it.", where)
            plane = np.array(numbers_of(fields, where)) @ self.from_lidar
            if abs(plane[2]) <= np.hypot(*plane[:2]):
                raise Fault("this plane is too steep for a road. Give it in the camera's frame.", where)
        return plane / np.copysign(np.linalg.norm(plane[:3]), plane[2])

    def objects_of(self, found: Detections, all_round: bool = False) -> Objects:
        """Unless `all_round`, boxes that are wholly outside the picture are left out, as KITTI labels nothing there."""
        place, turn = _moved(found.boxes[:, :3], self.from_lidar), _other_turn(found.boxes[:, 6])
        alpha = wrapped(turn - np.arctan2(place[:, 0], place[:, 2]), 0.5, math.tau)
        unknown = np.full((len(turn), 2), -1)
        pictured, seen = self.pictured(found.boxes)
        seen |= all_round
        values = np.column_stack([unknown, alpha, pictured, found.boxes[:, 5:2:-1], place, turn, found.scores])
        return Objects([name for name, kept in zip(found.labels, seen, strict=True) if kept], values[seen])

    def pictured(self, boxes: Floats) -> tuple[Floats, Flags]:
        """Each box's left, top, right and bottom in the picture, and whether any of it is there."""
        along, across, up = (np.array(list(product((-0.5, 0.5), (-0.5, 0.5), (0, 1)))) * boxes[:, None, 3:6]).T
        cos, sin = np.cos(turn := _other_turn(boxes[:, 6])), np.sin(turn)
        offsets = np.stack([along * cos + across * sin, -up, across * cos - along * sin], axis=-1)
        corners = _moved(_moved(boxes[:, :3], self.from_lidar) + offsets, self.to_picture)
        pixels = (corners[..., :2] / np.maximum(corners[..., 2:], _NEAREST)).clip(0, self.picture)
        first, last = pixels.min(axis=0), pixels.max(axis=0)
        return np.column_stack([first, last]), (last > first).all(axis=1) & (corners[..., 2] > _NEAREST).any(axis=0)


# A camera at the LiDAR. Overlaps do not depend on the calibration, so this one serves to score result files.
AHEAD = Camera(np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]]), np.eye(4), _USUAL_PICTURE)


def read_camera(calib: Path, image: Path | None) -> Camera:
    matrices = {}
    with opened(calib) as stream:
        lines = {
            _OTHER_NAMES.get(name.lower(), name.lower()): (where, fields)
            for where, (name, *fields) in fields_of(text_of(stream))
        }
        for name, columns in _MATRICES.items():
            where, fields = lines.get(name.lower(), (None, []))
            if where is None or len(fields) != 3 * columns:
                raise Fault(f"{name} has {len(fields)} values, and needs {3 * columns}. Correct it.", where)
            matrices[name] = np.eye(4)
            matrices[name][:3, :columns] = np.reshape(numbers_of(fields, where), (3, columns))
            if abs(np.linalg.det(matrices[name])) < 1e-9:
                raise Fault(f"{name} has no inverse. Correct it.", where)
    picture = _likely_picture(matrices["P2"]) if image is None else _size_of(image)
    return Camera(matrices["R0_rect"] @ matrices["Tr_velo_to_cam"], matrices["P2"], picture)


def _likely_picture(to_picture: Floats) -> tuple[int, int]:
    """A camera's axis meets its picture near the middle. KITTI's own cameras are within 8% of it."""
    width, height = np.maximum(2 * to_picture[:2, 2], 1)
    return _USUAL_PICTURE if np.allclose((width, height), _USUAL_PICTURE, rtol=0.12) else (round(width), round(height))


def _size_of(path: Path) -> tuple[int, int]:
    require_package("PIL")
    from PIL import Image

    with opened(path) as stream:
        try:
            return Image.open(cast(IO[bytes], stream), formats=["PNG", "JPEG"]).size  # no pixel is read
        except (OSError, ValueError, Image.DecompressionBombError):
            raise Fault("this is not a PNG or JPEG picture. Copy it again, or remove it.") from None


def _moved(places: NDArray[Any], matrix: NDArray[Any]) -> Floats:
    return np.einsum("...j,ij->...i", places, matrix[:3, :3]) + matrix[:3, 3]  # `@` would start BLAS's threads


def _other_turn(turns: Floats) -> Floats:
    """From the LiDAR's yaw to the turn about the camera's y axis, or back."""
    return wrapped(-turns - math.pi / 2, 0.5, math.tau)
