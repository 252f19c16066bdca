"""The training pipeline of an mmdet3d config: how a scan is varied each time that it is used."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from evenbatch._support.reading.text import Fault
from evenbatch.tasks.lidar.config._pipeline import EVERYWHERE, columns_of, narrowed, pipeline_of, steps_of
from evenbatch.tasks.lidar.config._reading import Reading
from evenbatch.tasks.lidar.config._section import Row, Section

# For a config with no training pipeline: the flip, turn and scale that mmdet3d uses on KITTI.
_USUAL_PIPELINE = [
    {"type": "RandomFlip3D", "flip_ratio_bev_horizontal": 0.5},
    {"type": "GlobalRotScaleTrans"},
    {"type": "PointShuffle"},
]


@dataclass(frozen=True)
class Pasting:
    """`ObjectSample`: labelled objects of other scans are pasted into a scan."""

    wanted: Mapping[str, int]  # how many objects of each class a scan is filled up to
    rate: float  # the share of the lacking ones that are tried
    least_points: Mapping[str, int]  # an object with fewer is never pasted
    left_out: tuple[float, ...]  # nor is one of these difficulties
    on_ground: bool


@dataclass(frozen=True)
class Augmentation:
    flips: Row = (0, 0)  # the chances that x, and that y, is negated
    turn: Row = (0, 0)
    scale: Row = (1, 1)
    shift: Row = (0, 0, 0)  # standard deviations
    shuffle: bool = False
    bounds: Row = EVERYWHERE
    box_bounds: Row = EVERYWHERE
    pasting: Pasting | None = None


def augmentation_of(document: Mapping[str, Any], reading: Reading, grid: Row, without: Collection[str]) -> Augmentation:
    if (pipeline := pipeline_of(document, "train")) is None:
        pipeline, made = _USUAL_PIPELINE, Augmentation(bounds=reading.bounds, box_bounds=grid)
    else:
        made = Augmentation()
    for kind, step in steps_of("train_pipeline", pipeline):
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
            if columns_of(step) != (reading.stored, reading.used):
                raise Fault("training and testing load other values of a point. Give both one load_dim and use_dim.")
        case "LoadAnnotations3D":
            step.fixed(with_bbox_3d=True, with_label_3d=True)
        case "Pack3DDetInputs":
            step.unused("keys", "meta_keys")
        case "ObjectSample":
            if made != Augmentation():
                raise Fault(f"{step.name} is ObjectSample, which must come once, right after loading. Move it there.")
            return replace(made, pasting=_pasting(step))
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
            return replace(made, bounds=narrowed(made.bounds, step))
        case "ObjectRangeFilter":
            return replace(made, box_bounds=narrowed(made.box_bounds, step))
        case "PointShuffle":
            return replace(made, shuffle=True)
        case _:
            raise refusal(kind)
    return made


def _pasting(step: Section) -> Pasting:
    step.fixed(sample_2d=False)
    with step.part("db_sampler", "DataBaseSampler") as sampler, sampler.part("prepare", default={}) as filters:
        sampler.unused("data_root", "info_path", "points_loader", "classes")  # the objects come from the training scans
        return Pasting(
            wanted=_counts(sampler.part("sample_groups"), 1000),
            rate=sampler.number("rate", 1, 0, 10),
            least_points=_counts(filters.part("filter_by_min_points", default={}), 1 << 24),
            left_out=filters.numbers("filter_by_difficulty", range(9), []),
            on_ground=step.flag("use_ground_plane", False),
        )


def _counts(by_class: Section, most: int) -> dict[str, int]:
    return {str(name): by_class.whole(name, 0, 0, most) for name in by_class.left()}
