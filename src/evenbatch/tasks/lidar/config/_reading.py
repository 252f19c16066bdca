"""The test pipeline of an mmdet3d config: how the values in a scan's file become the model's points."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from evenbatch._support.reading.text import Fault
from evenbatch.tasks.lidar.config._pipeline import (
    EVERYWHERE,
    columns_of,
    dataset_of,
    narrowed,
    pipeline_of,
    steps_of,
    used_of,
)
from evenbatch.tasks.lidar.config._section import Row, Section
from evenbatch.tasks.lidar.config._units import Units

AGE = -1  # among the used columns: the seconds since a point was measured, which are 0 in a single scan
_STEPS = ("LoadPointsFromFile", "LoadPointsFromMultiSweeps", "PointsRangeFilter", "GlobalRotScaleTrans", "RandomFlip3D")


@dataclass(frozen=True)
class Sweeps:
    """What `LoadPointsFromMultiSweeps` does to a scan that comes with no earlier sweeps."""

    copies: int  # of the scan, which stand in for them
    remove_close: bool  # the copies lack the points within a metre of the sensor


@dataclass(frozen=True)
class Reading:
    stored: int  # values a point, in a file
    used: tuple[int, ...]
    bounds: Row = EVERYWHERE  # only points strictly inside are used
    camera_view: bool = False  # the config's scans are cut to it
    sweeps: Sweeps | None = None
    units: Units = field(default_factory=Units)
    max_pillars: int | None = None  # outside training. By default every pillar is kept

    @property
    def measured(self) -> list[int]:
        """The file's columns that the model gets."""
        return [column for column in self.used if column != AGE]

    @property
    def has_stored_ages(self) -> bool:
        """Whether the model takes a file's fifth and last value in place of the intensity, as for merged sweeps."""
        return self.stored == 5 and self.used == (0, 1, 2, 4)

    @property
    def has_intensity(self) -> bool:
        """The model's fourth value is taken to be the intensity, unless it is an age."""
        return len(self.used) > 3 and self.used[3] != AGE and not self.has_stored_ages


def reading_of(document: Mapping[str, Any], values: int) -> Reading:
    dataset = Section("test_dataloader.dataset", dataset_of(document, "test"))
    if str(kind := dataset.take("box_type_3d", "LiDAR")).lower() != "lidar":
        raise dataset.wrong("box_type_3d", kind, "'LiDAR'")
    reduced = str(dataset.part("data_prefix", default={}).take("pts", "")).rstrip("/").endswith("velodyne_reduced")
    reading = Reading(values, tuple(range(values)), camera_view=reduced)
    for step in _test_steps(pipeline_of(document, "test") or []):
        with step:
            reading = _with_step(reading, step)
    if len(reading.used) != values:
        raise Fault(
            f"the test pipeline's use_dim keeps {len(reading.used)} values of a point, and the encoder's in_channels "
            f"is {values}. Make them the same."
        )
    return reading


def _with_step(reading: Reading, step: Section) -> Reading:
    match step.choice("type", *_STEPS, "Pack3DDetInputs"):
        case "LoadPointsFromFile":
            stored, used = columns_of(step)
            return replace(reading, stored=stored, used=used)
        case "LoadPointsFromMultiSweeps":
            if len(reading.used) < 4 or reading.sweeps:
                raise Fault(f"{step.name} must come once, after a step that loads 4 values or more. Leave it out.")
            step.unused("load_dim", "test_mode")  # these are for the earlier sweeps
            columns, count = (*reading.used[:4], AGE, *reading.used[5:]), step.whole("sweeps_num", 10, 0, 64)
            sweeps = Sweeps(count * step.flag("pad_empty_sweeps", False), step.flag("remove_close", False))
            used = tuple(columns[at] for at in used_of(step, len(columns), [0, 1, 2, 4]))
            return replace(reading, used=used, sweeps=sweeps)
        case "PointsRangeFilter":
            return replace(reading, bounds=narrowed(reading.bounds, step))
        case "GlobalRotScaleTrans":
            step.choice("rot_range", [0, 0])
            step.choice("scale_ratio_range", [1, 1])
            step.fixed(translation_std=[0, 0, 0])
        case "RandomFlip3D":
            step.fixed(flip_ratio_bev_horizontal=0, flip_ratio_bev_vertical=0)
            step.unused("sync_2d")
        case _:
            step.unused("keys", "meta_keys")
    return reading


def _test_steps(pipeline: object) -> Iterator[Section]:
    for kind, step in steps_of("test_pipeline", pipeline):
        if kind != "MultiScaleFlipAug3D":
            yield step
            continue
        with step:
            step.unused("type", "img_scale", "flip_direction", "pcd_horizontal_flip", "pcd_vertical_flip")
            step.fixed(flip=False)
            step.choice("pts_scale_ratio", 1, [1], default=1)
            yield from (inner for _, inner in steps_of(f"{step.name}.transforms", step.take("transforms")))
