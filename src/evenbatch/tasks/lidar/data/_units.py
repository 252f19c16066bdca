"""Notice a scan that plainly is not in the model's units or range. It would give confident, wrong boxes."""

import math

import numpy as np

from evenbatch.tasks.lidar.config._internal import Config, Sensor, Units
from evenbatch.tasks.lidar.data._doubts import NO_INTENSITY, Doubt, refuse_or_warn
from evenbatch.tasks.lidar.data._scans import Points, Scan

_LOOKED_AT, _FEWEST = 4000, 30  # points
_LEAST_INSIDE = 0.05  # a model that looks ahead alone has half of a whole scan in its range
_FULL_RANGES = ((1.5, 1), (255, 255), (math.inf, 65535))  # intensities up to the first are on a scale up to the second
_ACROSS_SCALES, _ON_ONE_SCALE = 4, 100  # how many times brighter or darker than the model's a scan may be
_NEAR, _PATCH, _FEWEST_PATCHES = 16, 2, 20  # the ground is sought within 16 m, in patches of 2 m
_OFF_GROUND, _UNDER_ANCHORS = 0.8, 1.5  # metres. KITTI's anchors for people stand 1.1 m above the road


def doubts_about(scan: Scan, config: Config, sensor: Sensor, learnt: bool = True) -> list[Doubt]:
    """`learnt` is False for weights that have yet to learn any intensities."""
    points, units = _sample(scan.points, config), config._reading.units
    lacks_intensity = scan._doubt is not None and scan._doubt.kind == NO_INTENSITY
    doubts = [None if lacks_intensity else scan._doubt]
    if len(points) >= _FEWEST:
        place = [_about_range(points, config), _about_ground(ground_under(points, config), config, sensor)]
        doubts.append(_likeliest(*place))
    if scan._doubt is not None and lacks_intensity:
        doubts.append(_about_missing_intensity(scan._doubt, units, sensor, learnt))
    elif len(points) >= _FEWEST and learnt and config._reading.has_intensity and units.intensity_scale:
        doubts.append(_about_intensity(top_intensity(points, config), sensor.intensity, units))
    return [doubt for doubt in doubts if doubt]


def check_scan(scan: Scan, config: Config, sensor: Sensor, name: object = None) -> None:
    refuse_or_warn([doubts_about(scan, config, sensor)], [name])


def top_intensity(points: Points, config: Config) -> float:
    """How high the intensities go, but for a few mirrors."""
    values = _sample(points, config)[:, 3:4]
    return float(np.quantile(np.abs(values), 0.99)) if values.size else 0.0


def ground_under(points: Points, config: Config) -> float:
    """The z of the ground round the sensor, or NaN if too little of it is seen.

    Each patch gives its lowest point. Many show only a wall or a roof, and a few a reflection under the road.
    """
    points = _sample(points, config)
    near = points[np.abs(points[:, :2]).max(axis=1, initial=0) < _NEAR]
    near = near[np.argsort(near[:, 2])]
    _, lowest = np.unique(near[:, :2] // _PATCH @ [1, 2 * _NEAR], return_index=True)
    return float(np.quantile(near[lowest, 2], 0.3)) if len(lowest) >= _FEWEST_PATCHES else math.nan


def _sample(points: Points, config: Config) -> Points:
    """Some sensors give a ray with no echo as a point at the origin."""
    points = points[:: len(points) // _LOOKED_AT | 1]
    origin = np.array([0, 0, config._reading.units.z_shift], np.float32)
    return points[(points[:, :3] != origin).any(axis=1)]


def _likeliest(about_range: Doubt | None, about_ground: Doubt | None) -> Doubt | None:
    """Other units put the ground elsewhere, and a ground elsewhere can put the points out of range."""
    if about_range is not None and about_range.kind != "range":
        return about_range
    return about_ground or about_range


def _spellings(name: str) -> str:
    return f"The flag is {name} in lidar.load, and evenbatch_{name} in a config."


def _about_missing_intensity(doubt: Doubt, units: Units, sensor: Sensor, learnt: bool) -> Doubt | None:
    if not units.intensity_scale or (learnt and not sensor.intensity):
        return None
    if not learnt:
        return doubt._replace(finding=f"{doubt.finding} The model learns without them. {doubt.remedy}", overruled=True)
    return doubt._replace(remedy=f"{doubt.remedy} {_without_intensities()}")


def _without_intensities() -> str:
    return (
        "The model was trained on intensities, and finds less without them. To do without them all the same, pass "
        f"--intensity-scale 0. {_spellings('intensity_scale')}"
    )


def _about_intensity(top: float, trained: float, units: Units) -> Doubt | None:
    if intensities_agree(top, trained):
        return None
    finding = f"The intensities go up to {top:.3g}, and the model was trained on ones up to {trained:.3g}."
    if not top:
        return Doubt("dark", finding, _without_intensities(), tolerated=0.5)
    remedy = (
        f"Its boxes would be wrong. Pass --intensity-scale {_factor(top / units.intensity_scale, trained)}, or the "
        f"factor that suits your sensor. 1 takes them as they are. {_spellings('intensity_scale')}"
    )
    as_they_are = "intensity_scale" in units.stated and units.intensity_scale == 1
    by_chance = top < trained and _full_range(top) == _full_range(trained)
    return Doubt("dark" if by_chance else "intensity", finding, remedy, 0.5 * by_chance, as_they_are)


def intensities_agree(top: float, trained: float) -> bool:
    """Scenes differ in brightness, so a small factor counts only where it also leads onto another scale."""
    darker, brighter = sorted((top, trained))
    return brighter <= darker * (_ON_ONE_SCALE if _full_range(top) == _full_range(trained) else _ACROSS_SCALES)


def _full_range(top: float) -> int:
    return next(full for most, full in _FULL_RANGES if top <= most)


def _factor(top: float, trained: float) -> str:
    """From one usual scale to another, where that fits. Sensors of 16 bits use only a part of theirs."""
    if not trained:
        return "0"
    wanted, given = _full_range(trained), _full_range(top)
    if max(wanted, given) > 255 or not intensities_agree(top * wanted / given, trained):
        return f"{trained / top:.3g}"
    return str(wanted // given) if wanted >= given else f"1/{given // wanted}"


def _about_range(points: Points, config: Config) -> Doubt | None:
    bounds, units = config._architecture.grid.bounds, config._reading.units
    least, most = np.reshape(bounds, (2, 3))
    shift = np.array([0, 0, units.z_shift])

    def share_inside(scale: float) -> float:
        places = scale * (points[:, :3] - shift) + shift
        return float(((places >= least) & (places < most)).all(axis=1).mean())

    reach, extent = float(np.abs(points[:, :2]).max()), float((most - least)[:2].max())
    stated, spellings = "length_scale" in units.stated, _spellings("length_scale")
    if reach < extent / 50:
        remedy = f"Pass --length-scale with the factor that gives metres, or 1 if they are in metres. {spellings}"
        meant = stated and (units.length_scale == 1 or reach / units.length_scale > 10 * extent)
        return Doubt("near", f"The points reach only {reach:.3g} m from the sensor.", remedy, 0.5, meant)
    if (inside := share_inside(1)) >= _LEAST_INSIDE:
        return None
    finding = f"Only {inside:.1%} of the points are in the model's point_cloud_range, {list(bounds)}."
    for scale, unit in ((0.01, "centimetres"), (0.001, "millimetres")):
        if max(10 * extent, 400) < reach < max(4 * extent, 400) / scale and share_inside(scale) > 4 * _LEAST_INSIDE:
            remedy = f"They seem to be in {unit}. Pass --length-scale {scale * units.length_scale:g}. {spellings}"
            return Doubt("length", finding, remedy, overruled=stated and units.length_scale == 1)
    if inside * len(points) >= _FEWEST:  # the range is a small part of the scene
        return None
    remedy = (
        "Give metres from the sensor, with x ahead, y to the left and z up. --length-scale converts other units, and "
        f"with 1 takes the scans as they are. {spellings}"
    )
    return Doubt("range", finding, remedy, 0.5, stated)


def _about_ground(ground: float, config: Config, sensor: Sensor) -> Doubt | None:
    """A model learns how high objects stand. Where its ground was not measured, its lowest anchors stand for it."""
    anchors = None if config._from_labels else config._architecture.ground
    wanted = anchors if sensor.ground is None else sensor.ground
    below = _UNDER_ANCHORS if sensor.ground is None else _OFF_GROUND
    if wanted is None or math.isnan(ground) or -below <= ground - wanted <= _OFF_GROUND:
        return None
    units = config._reading.units
    finding = f"The ground seems to be at z = {ground:z.1f}, and the model expects it at {wanted:z.1f}."
    remedy = (
        f"If z is up, pass --z-shift {units.z_shift + wanted - ground:z.1f}, or train with a config whose range and "
        f"anchors suit your sensor. 0 takes the scans as they are. {_spellings('z_shift')}"
    )
    no_worse = abs(ground - wanted) <= abs(ground - units.z_shift - wanted)
    return Doubt("ground", finding, remedy, 0.1, "z_shift" in units.stated and no_worse)
