"""The data pipelines of an mmdet3d config: how a scan is read, and how it is varied in training."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from evenbatch._support.reading.text import Fault
from evenbatch.tasks.lidar.config._architecture import Row
from evenbatch.tasks.lidar.config._section import Section, kind_of

EVERYWHERE = (-math.inf,) * 3 + (math.inf,) * 3
_DEEPEST = 16  # data sets that wrap one another


@dataclass(frozen=True)
class Reading:
    stored: int  # values a point, in a file
    used: tuple[int, ...]
    bounds: Row = EVERYWHERE  # only points strictly inside are used
    camera_view: bool = False  # the config's scans are cut to it


@dataclass(frozen=True)
class Augmentation:
    flips: Row = (0, 0)  # the chances that x, and that y, is negated
    turn: Row = (0, 0)
    scale: Row = (1, 1)
    shift: Row = (0, 0, 0)  # standard deviations
    shuffle: bool = False
    bounds: Row = EVERYWHERE
    box_bounds: Row = EVERYWHERE


def dataset_of(document: Mapping[str, Any], use: str) -> Mapping[str, Any]:
    """The innermost data set of the "train" or the "test" loader."""
    dataset = document.get(f"{use}_dataloader") or {}
    for _ in range(_DEEPEST):
        if (inner := Section(f"{use}_dataloader", dataset).take("dataset", None)) is None:
            return dataset
        dataset = inner
    raise Fault(f"{use}_dataloader nests over {_DEEPEST} data sets. Simplify it.")


def pipeline_of(document: Mapping[str, Any], use: str) -> Any:
    return dataset_of(document, use).get("pipeline") or document.get(f"{use}_pipeline")


def reading_of(document: Mapping[str, Any], values: int) -> Reading:
    dataset = Section("test_dataloader.dataset", dataset_of(document, "test"))
    if str(kind := dataset.take("box_type_3d", "LiDAR")).lower() != "lidar":
        raise dataset.wrong("box_type_3d", kind, "'LiDAR'")
    reduced = str(dataset.part("data_prefix", default={}).take("pts", "")).rstrip("/").endswith("velodyne_reduced")
    reading = Reading(values, tuple(range(values)), camera_view=reduced)
    for step in _test_steps(pipeline_of(document, "test") or []):
        with step:
            kinds = "LoadPointsFromFile", "PointsRangeFilter", "GlobalRotScaleTrans", "RandomFlip3D", "Pack3DDetInputs"
            match step.choice("type", *kinds):
                case "LoadPointsFromFile":
                    stored, used = _columns(step, values)
                    reading = replace(reading, stored=stored, used=used)
                case "PointsRangeFilter":
                    reading = replace(reading, bounds=_narrowed(reading.bounds, step))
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


def augmentation_of(document: Mapping[str, Any], reading: Reading, grid: Row, without: Collection[str]) -> Augmentation:
    """With no training pipeline in the config, it is the flip, turn and scale that mmdet3d uses on KITTI."""
    if (pipeline := pipeline_of(document, "train")) is None:
        return Augmentation((0, 0.5), (-math.pi / 4, math.pi / 4), (0.95, 1.05), (0, 0, 0), True, reading.bounds, grid)
    made = Augmentation()
    for kind, step in _steps("train_pipeline", pipeline):
        if kind.lower() not in without:
            with step:
                step.unused("type")
                made = _with_step(made, kind, step, reading)
    return made


def refusal(kind: str) -> Fault:
    return Fault(f"training does not support {kind}. To train without it, pass --without {kind}.")


def _with_step(made: Augmentation, kind: str, step: Section, reading: Reading) -> Augmentation:
    match kind:
        case "LoadPointsFromFile":
            if _columns(step, len(reading.used)) != (reading.stored, reading.used):
                raise Fault("training and testing load other values of a point. Give both one load_dim and use_dim.")
        case "LoadAnnotations3D":
            step.fixed(with_bbox_3d=True, with_label_3d=True)
        case "Pack3DDetInputs":
            step.unused("keys", "meta_keys")
        case "RandomFlip3D":
            step.unused("sync_2d")
            chances = (step.number(f"flip_ratio_bev_{way}", 0, 0, 1) for way in ("vertical", "horizontal"))
            return replace(made, flips=tuple(chances))
        case "GlobalRotScaleTrans":
            turn = step.numbers("rot_range", 2, (-math.pi / 4, math.pi / 4))
            scale = step.numbers("scale_ratio_range", 2, (0.95, 1.05), least=1e-3)
            shift = step.numbers("translation_std", 3, (0, 0, 0), least=0)
            return replace(made, turn=tuple(sorted(turn)), scale=tuple(sorted(scale)), shift=shift)
        case "PointsRangeFilter":
            return replace(made, bounds=_narrowed(made.bounds, step))
        case "ObjectRangeFilter":
            return replace(made, box_bounds=_narrowed(made.box_bounds, step))
        case "PointShuffle":
            return replace(made, shuffle=True)
        case _:
            raise refusal(kind)
    return made


def _steps(name: str, pipeline: object) -> Iterator[tuple[str, Section]]:
    for number, values in enumerate(Section("the config", {}).listed(name, pipeline, range(257))):
        step = Section(f"{name}[{number}]", values)
        yield kind_of(values.get("type")), step


def _test_steps(pipeline: object) -> Iterator[Section]:
    for kind, step in _steps("test_pipeline", pipeline):
        if kind != "MultiScaleFlipAug3D":
            yield step
            continue
        with step:
            step.unused("type", "img_scale", "flip_direction", "pcd_horizontal_flip", "pcd_vertical_flip")
            step.fixed(flip=False)
            step.choice("pts_scale_ratio", 1, [1], default=1)
            yield from (inner for _, inner in _steps(f"{step.name}.transforms", step.take("transforms")))


def _columns(step: Section, values: int) -> tuple[int, tuple[int, ...]]:
    step.fixed(coord_type="LIDAR", shift_height=False, use_color=False, norm_intensity=False, norm_elongation=False)
    stored, given = step.whole("load_dim", 6, least=3, most=64), step.take("use_dim", 3)
    listed = (
        given if isinstance(given, list | tuple) else [*range(int(step.checked("use_dim", given, 3, 64, whole=True)))]
    )
    used = step.row("use_dim", listed, range(3, 65))
    if len(used) != values or not set(used) <= set(range(stored)):
        raise step.wrong("use_dim", given, f"{values} of load_dim's {stored} values, as voxel_encoder.in_channels says")
    return stored, tuple(map(int, used))


def _narrowed(bounds: Row, step: Section) -> Row:
    other = step.numbers("point_cloud_range", 6)
    return (*map(max, bounds[:3], other[:3]), *map(min, bounds[3:], other[3:]))
