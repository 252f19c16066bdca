"""Notice a scan that plainly is not in the model's units or range. It would give confident, wrong boxes."""

import logging
import math

import numpy as np

from evenbatch.tasks.lidar.config._internal import Config
from evenbatch.tasks.lidar.data._scans import Points, Scan

_LOOKED_AT, _FEWEST = 4000, 30  # points
_LEAST_INSIDE = 0.05  # a model that looks ahead alone has half of a whole scan in its range
_BRIGHTER, _DARKER = 4, 50  # how many times the model's intensities a scan's may be
_NEAR, _OFF_GROUND = 25, 1.2  # metres


def doubts_about(scan: Scan, config: Config, intensity: float | None) -> dict[str, str]:
    """A warning for each kind of doubt. `intensity` is how high the model's intensities go, if it has learnt any."""
    doubts = {"file": None if intensity == 0 else scan._doubt}  # a model trained with no intensities misses none
    if len(points := _sample(scan.points)) >= _FEWEST:
        doubts["range"] = _about_range(points, config) or _about_ground(points, config)
        if intensity is not None and config._reading.has_intensity and scan._doubt is None:
            doubts["intensity"] = _about_intensity(top_intensity(points), intensity, config._reading.intensity_scale)
    return {kind: text for kind, text in doubts.items() if text}


def log_doubts(scan: Scan, config: Config, intensity: float) -> None:
    for text in doubts_about(scan, config, intensity).values():
        logging.getLogger("evenbatch").warning("%s", text)


def top_intensity(points: Points) -> float:
    """How high the intensities go, but for a few mirrors."""
    values = _sample(points)[:, 3:4]
    return float(np.quantile(np.abs(values), 0.99)) if values.size else 0.0


def _sample(points: Points) -> Points:
    """Some sensors give a ray with no echo as a point at the origin."""
    points = points[:: len(points) // _LOOKED_AT | 1]
    return points[points[:, :3].any(axis=1)]


def _about_intensity(top: float, trained: float, scale: float) -> str | None:
    if trained / _DARKER <= top <= trained * _BRIGHTER:
        return None
    found = f"The intensities go up to {top:.3g}, and the model was trained on ones up to {trained:.3g}."
    if not top:
        return f"{found} Expect worse boxes, or train it further on such scans."
    wanted, own = _full_range(trained), _full_range(top / scale)
    ratio = "0" if not wanted else f"{wanted / own:.4g}" if wanted >= own else f"1/{own / wanted:.4g}"
    return f"{found} Its boxes will be wrong. Pass --intensity-scale {ratio}, or the factor that suits your sensor."


def _full_range(top: float) -> float:
    return 0 if not top else 1 if top <= 1.5 else 255 if top <= 255 else math.ceil(top)


def _about_range(points: Points, config: Config) -> str | None:
    bounds = config._architecture.grid.bounds
    least, most = np.reshape(bounds, (2, 3))

    def inside(scale: float) -> float:
        return float(((scale * points[:, :3] >= least) & (scale * points[:, :3] < most)).all(axis=1).mean())

    reach, wanted = float(np.abs(points[:, :2]).max()), float((most - least)[:2].max())
    if reach < wanted / 50:
        return f"The points reach only {reach:.3g} m from the sensor. If they are not in metres, pass --length-scale."
    if inside(1) >= _LEAST_INSIDE:
        return None
    found = f"Only {inside(1):.1%} of the points are in the model's point_cloud_range, {list(bounds)}."
    for scale, unit in ((0.01, "centimetres"), (0.001, "millimetres")):
        if 10 * wanted < reach < 4 * wanted / scale and inside(scale) > 4 * _LEAST_INSIDE:
            return f"{found} If they are in {unit}, pass --length-scale {scale * config._reading.length_scale:g}."
    return f"{found} Give metres from the sensor, with x ahead, y to the left and z up. --length-scale converts units."


def _about_ground(points: Points, config: Config) -> str | None:
    """A model learns how high objects stand, and its lowest anchors stand on the ground."""
    heights = points[np.abs(points[:, :2]).max(axis=1) < _NEAR, 2]
    if (wanted := config._architecture.ground) is None or len(heights) < 10 * _FEWEST:
        return None
    if abs((ground := float(np.quantile(heights, 0.1))) - wanted) <= _OFF_GROUND:
        return None
    return (
        f"The ground seems to be at z = {ground:.1f}, and the model's anchors stand at {wanted:.1f}. Add "
        f"{wanted - ground:.1f} to every z, or train with a config whose range and anchors suit your sensor."
    )
