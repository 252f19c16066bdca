"""A scan from above with its boxes, as one HTML page. Ahead is up, and lengths in the drawing are decimetres."""

import numpy as np

from evenbatch.report._internal import rendered
from evenbatch.tasks.lidar.config._internal import Config
from evenbatch.tasks.lidar.data._internal import Detections, Scan

_OUTLINE = np.array([[0, 0], [0.5, 0], [0.5, 0.5], [-0.5, 0.5], [-0.5, -0.5], [0.5, -0.5], [0.5, 0]])  # and heading
_BANDS = 3  # of height, each with a shade


def page(title: str, scan: Scan, found: Detections, config: Config) -> str:
    least, most = np.reshape(config._architecture.grid.bounds, (2, 3))
    places = scan.points[((scan.points[:, :3] >= least) & (scan.points[:, :3] < most)).all(axis=1), :3]
    bands = ((places[:, 2] - least[2]) / (most[2] - least[2]) * 8 - 2).clip(0, _BANDS - 1).astype(int)
    dots = [np.unique((-10 * places[bands == band, 1::-1]).round().astype(int), axis=0) for band in range(_BANDS)]
    boxes = []
    for at in np.argsort(-found.scores, kind="stable"):
        x, y, _, length, width, _, yaw = box = found.boxes[at, :7]
        corners = -10 * (complex(x, y) + (_OUTLINE @ [length, 1j * width]) * np.exp(1j * yaw))
        boxes.append(
            {
                "label": found.labels[at],
                "hue": (25 + 137.5 * config.classes.index(found.labels[at])) % 360,
                "score": found.scores[at],
                "numbers": box,
                "outline": " ".join(f"{corner.imag:.1f},{corner.real:.1f}" for corner in corners),
                "beside": (corners.imag.max() + 3, corners[0].real + 4),
            }
        )
    return rendered(
        "evenbatch.tasks.lidar",
        title=title,
        scan=scan,
        found=found,
        view=[-10 * most[1], -10 * most[0], *(10 * (most - least)[1::-1])],
        rings=range(100, min(int(10 * np.hypot(*np.maximum(-least, most)[:2])), 5000), 100),
        dots=["".join(f"M{across} {down}h0" for across, down in band.tolist()) for band in dots],
        boxes=boxes,
    )
