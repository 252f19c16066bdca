"""An mmdet3d PointPillars config, checked. docs/lidar.md lists what is read."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenbatch._support.reading.records import document_of
from evenbatch._support.reading.text import Fault, named, shown
from evenbatch.tasks.lidar.config._architecture import Architecture, architecture_of
from evenbatch.tasks.lidar.config._documents import read_document
from evenbatch.tasks.lidar.config._pipeline import Reading, dataset_of, pipeline_of, reading_of
from evenbatch.tasks.lidar.config._section import Section

FORMAT = 1  # of the config that a run or an exported file holds
_FORMAT_KEY = "evenbatch_format"


@dataclass(frozen=True)
class Selection:
    """Which boxes are kept."""

    candidates: int | None
    least_score: float
    most_overlap: float
    rotated: bool
    most_boxes: int


@dataclass(frozen=True)
class Matcher:
    """How overlap with a labelled box makes an anchor positive or negative."""

    positive: float
    negative: float
    least_best: float


@dataclass(frozen=True)
class Objective:
    matchers: tuple[Matcher, ...]  # one for all anchors, or one for each size. With none, the config cannot train
    by_class: bool  # size i is matched with class i alone
    gamma: float
    alpha: float
    beta: float
    weights: tuple[float, float, float]  # of the class, box and direction losses
    code_weights: tuple[float, ...]
    by_sine: bool


@dataclass(frozen=True)
class Config:
    """What `read_config` returns. `classes` are the names, in the labels' order, and the rest is private."""

    classes: tuple[str, ...]
    _architecture: Architecture
    _reading: Reading
    _selection: Selection
    _objective: Objective
    _stored: str  # as JSON, to keep with the weights
    _name: str

    def to_dict(self) -> dict[str, Any]:
        """As an mmdet3d config with no bases, to edit and give to `read_config`."""
        return json.loads(self._stored)


def read_config(source: str | os.PathLike[str] | Mapping[str, Any] | None = None) -> Config:
    """Read a `.py`, JSON or YAML file, or take a mapping. By default it is the built-in config for KITTI."""
    if isinstance(source, Mapping):
        return _checked(source, "The config")
    if source is None:
        return _checked(read_document(Path(__file__).with_name("_kitti.yaml")), "The built-in config")
    return _checked(read_document(Path(source)), str(source))


def stored_config(text: str, name: str) -> Config:
    """Read the config of a run or an exported file. It is JSON, and has no bases, so nothing in it is run."""
    with named(name):
        document = document_of(iter([text]), "one object")
        if (number := Section("the config", document).take(_FORMAT_KEY, None)) is None:
            raise Fault("this is not the config of a LiDAR run. Pass the weights' file, with --config.")
        if number != FORMAT:
            raise Fault(f"it has format {shown(number)}, and this release reads {FORMAT}. Upgrade evenbatch.")
    return _checked(document, name)


def _checked(document: Mapping[str, Any], name: str) -> Config:
    with named(name):
        if "model" not in document:
            raise Fault("there is no model in it. Name an mmdet3d PointPillars config.")
        if document.get("custom_imports"):
            raise Fault("custom_imports is not supported. Leave it out.")
        with Section("model", document["model"]) as model:
            model.choice("type", "VoxelNet")
            with model.part("bbox_head", "Anchor3DHead") as head:
                architecture = architecture_of(model, head)
                objective = _objective(model, head, architecture)
            selection = _selection(model)
        classes, reading = _classes(document, architecture.classes), reading_of(document, architecture.encoder.values)
        kept = {_FORMAT_KEY: FORMAT, "class_names": classes, "model": document["model"]}
        for use in ("train", "test"):
            prefix = {"data_prefix": {"pts": "velodyne_reduced"}} if reading.camera_view else {}
            kept[f"{use}_dataloader"] = {"dataset": {"pipeline": pipeline_of(document, use), **prefix}}
    return Config(classes, architecture, reading, selection, objective, json.dumps(kept, default=str), name)


def _classes(document: Mapping[str, Any], count: int) -> tuple[str, ...]:
    facts = Section("metainfo", dataset_of(document, "test").get("metainfo") or document.get("metainfo") or {})
    given = [names for names in (document.get("class_names"), facts.take("classes", None)) if names is not None]
    fitting = {tuple(map(str, names)) for names in given if isinstance(names, list | tuple) and len(names) == count}
    if len(fitting) != 1:
        found = " and ".join(map(shown, given)) or "missing"
        raise Fault(
            f"class_names and metainfo's classes are {found}. Give the same {count} names, as num_classes says."
        )
    return fitting.pop()


def _selection(model: Section) -> Selection:
    with model.part("test_cfg") as test:
        test.fixed(min_bbox_size=0)
        test.unused("nms_across_levels")  # there is one level
        return Selection(
            candidates=max(test.whole("nms_pre", -1, least=-1), 0) or None,
            least_score=test.number("score_thr", 0, 0, 1),
            most_overlap=test.number("nms_thr", least=0, most=1),
            rotated=test.flag("use_rotate_nms", True),
            most_boxes=test.whole("max_num", most=5000),
        )


def _objective(model: Section, head: Section, architecture: Architecture) -> Objective:
    head.fixed(assigner_per_size=False)
    with (
        model.part("train_cfg", default={}) as train,
        head.part("loss_cls", "FocalLoss") as focal,
        head.part("loss_bbox", "SmoothL1Loss", {"beta": 1 / 9, "loss_weight": 2}) as box,
        head.part("loss_dir", "CrossEntropyLoss", {"loss_weight": 0.2}) as direction,
    ):
        focal.choice("use_sigmoid", True)
        direction.fixed(use_sigmoid=False)
        for loss in (focal, box, direction):
            loss.fixed(reduction="mean")
        train.fixed(pos_weight=-1)
        train.unused("allowed_border", "debug")
        assigners = train.take("assigner", [])
        several = isinstance(assigners, list | tuple) and len(assigners) > 0
        if several:
            train.listed("assigner", assigners, len(architecture.anchors.sizes))
        return Objective(
            matchers=tuple(map(_matcher, assigners if several or not assigners else [assigners])),
            by_class=head.flag("assign_per_class", False) and several,
            gamma=focal.number("gamma", 2, 0, 100),
            alpha=focal.number("alpha", 0.25, 0, 1),
            beta=box.number("beta", 1, 0),
            weights=(_weight(focal), _weight(box), _weight(direction)),
            code_weights=train.numbers("code_weight", 7, [1] * 7, least=0),
            by_sine=head.flag("diff_rad_by_sin", True),
        )


def _weight(loss: Section) -> float:
    return loss.number("loss_weight", 1, 0)


def _matcher(values: object) -> Matcher:
    with Section("model.train_cfg.assigner", values) as assigner:
        assigner.choice("type", "Max3DIoUAssigner", "MaxIoUAssigner")
        with assigner.part("iou_calculator", "BboxOverlapsNearest3D") as overlap:
            overlap.fixed(coordinate="lidar")
        assigner.fixed(ignore_iof_thr=-1, gt_max_assign_all=True, match_low_quality=True)
        return Matcher(
            assigner.number("pos_iou_thr", least=1e-6, most=1),
            assigner.number("neg_iou_thr", least=1e-6, most=1),
            assigner.number("min_pos_iou", 0, 0, 1),
        )


def check_same_model(config: Config, own: Config | None) -> None:
    """Weights give wrong boxes, and no error, under another grid or other anchors than their own."""
    if own is not None:
        for name, value in vars(own._architecture).items():
            if getattr(config._architecture, name) != value:
                raise ValueError(
                    f"{config._name} and {own._name} differ in the model's {name}. Use the model's config."
                )
        if own.classes != config.classes and set(own.classes) & set(config.classes):
            raise ValueError(f"{config._name} has the classes {config.classes}, not {own.classes}. Use the model's.")
