"""An mmdet3d config of a pillar model, checked. docs/lidar-configs.md lists what is read."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from evenbatch._support.reading.records import document_of
from evenbatch._support.reading.text import Fault, named, shown
from evenbatch.tasks.lidar.config._architecture import Architecture, architecture_of
from evenbatch.tasks.lidar.config._documents import read_document
from evenbatch.tasks.lidar.config._heads import Anchors, Selection, selection_of
from evenbatch.tasks.lidar.config._objective import Objective, no_objective, objective_of
from evenbatch.tasks.lidar.config._pipeline import dataset_of, pipeline_of
from evenbatch.tasks.lidar.config._ranges import CHECK_RANGES_KEY, check_filter, check_model_ranges
from evenbatch.tasks.lidar.config._reading import Reading, reading_of
from evenbatch.tasks.lidar.config._runner import unfollowed_in
from evenbatch.tasks.lidar.config._section import Section, kind_of
from evenbatch.tasks.lidar.config._units import units_of

_FORMATS = (1, 2, 3)  # of the config that a run or an exported file holds. It gets the oldest that can hold it
_FORMAT_KEY, _INTENSITY_KEY, _GROUND_KEY = "evenbatch_format", "evenbatch_intensity", "evenbatch_ground"
_RENAME_KEY, _MAX_PILLARS_KEY = "evenbatch_rename_classes", "evenbatch_max_pillars"
_INTENSITIES = {"NuScenesDataset": 255, "LyftDataset": 255}  # those of the other data sets go up to 1


class Sensor(NamedTuple):
    """What the scans were like that a model was trained on."""

    intensity: float  # how high they went
    ground: float | None = None  # its z, where that was measured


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
    _sensor: Sensor
    _load_from: str | None
    _unfollowed: tuple[str, ...]
    _checks_ranges: bool
    _renames_classes: bool
    _from_labels: bool = False  # its anchors stand as high as the labels do, so say nothing of the ground
    _files: tuple[Path, ...] = field(default=(), compare=False)  # with its bases

    def to_dict(self) -> dict[str, Any]:
        """As an mmdet3d config with no bases, to edit and give to `read_config`."""
        document = json.loads(self._stored)
        if units := self._reading.units.as_settings():
            document |= {_FORMAT_KEY: 3, **units}
        if not self._checks_ranges:
            document[CHECK_RANGES_KEY] = False
        return document


def read_config(source: str | os.PathLike[str] | Mapping[str, Any] | None = None) -> Config:
    """Read a `.py`, JSON or YAML file, or take a mapping. By default it is the built-in config for KITTI."""
    if isinstance(source, Mapping):
        return _checked(source, "The config")
    document, files = read_document(Path(__file__).with_name("_kitti.yaml") if source is None else Path(source))
    return replace(_checked(document, "The built-in config" if source is None else str(source)), _files=files)


def stored_config(text: str, name: str) -> Config:
    """Read the config of a run or an exported file. It is JSON, and has no bases, so nothing in it is run."""
    with named(name):
        document = document_of(iter([text]), "one object")
        if (number := Section("the config", document).take(_FORMAT_KEY, None)) is None:
            raise Fault("this is not the config of a LiDAR run. Pass the weights' file, with --config.")
        if number not in _FORMATS:
            raise Fault(
                f"it has format {shown(number)}, and this release reads up to {_FORMATS[-1]}. Upgrade evenbatch."
            )
    return _checked(document, name, stored=True)


def stored_text(config: Config, sensor: Sensor) -> str:
    """What `stored_config` reads."""
    ground = {} if sensor.ground is None else {_GROUND_KEY: sensor.ground}
    return json.dumps(config.to_dict() | {_INTENSITY_KEY: sensor.intensity, **ground})


def _checked(document: Mapping[str, Any], name: str, stored: bool = False) -> Config:
    """A `stored` config is the one that its weights were trained with, whatever its ranges."""
    with named(name):
        if "model" not in document:
            raise Fault("there is no model in it. Name an mmdet3d PointPillars config.")
        if document.get("custom_imports"):
            raise Fault("custom_imports is not supported. Set it to None, if the model has only mmdet3d's own parts.")
        architecture, selection, objective = _model(document["model"])
        classes = _classes(document, architecture.head.classes)
        reading = reading_of(document, architecture.encoder.values)
        ours = Section("the config", document)
        max_pillars = None if document.get(_MAX_PILLARS_KEY) is None else ours.whole(_MAX_PILLARS_KEY)
        reading = replace(reading, units=units_of(document, stated=not stored), max_pillars=max_pillars)
        if (checks_ranges := ours.flag(CHECK_RANGES_KEY, True)) and not stored:
            check_model_ranges(architecture)
            check_filter("the test pipeline's PointsRangeFilter", reading.bounds, architecture.grid)
        first = architecture.trainable and architecture.encoder.layers == "pfn_layers" and not reading.sweeps
        kept = {_FORMAT_KEY: 1 if first else 2, "class_names": classes, "model": document["model"]}
        for use in ("train", "test"):
            prefix = {"data_prefix": {"pts": "velodyne_reduced"}} if reading.camera_view else {}
            kept[f"{use}_dataloader"] = {"dataset": {"pipeline": pipeline_of(document, use), **prefix}}
        usual = _INTENSITIES.get(kind_of(dataset_of(document, "test").get("type")), 1)
        ground = None if document.get(_GROUND_KEY) is None else ours.number(_GROUND_KEY)
        return Config(
            *(classes, architecture, reading, selection, objective, json.dumps(kept, default=str), name),
            _sensor=Sensor(ours.number(_INTENSITY_KEY, usual, least=0), ground),
            _load_from=str(document["load_from"]) if document.get("load_from") else None,
            _unfollowed=unfollowed_in(document),
            _checks_ranges=checks_ranges,
            _renames_classes=ours.flag(_RENAME_KEY, False),
        )


def _model(values: object) -> tuple[Architecture, Selection, Objective]:
    with Section("model", values) as model:
        prefix = "" if model.choice("type", "VoxelNet", "MVXFasterRCNN", "CenterPoint") == "VoxelNet" else "pts_"
        with model.part(f"{prefix}bbox_head") as head, head.part("bbox_coder", default={}) as coder:
            plan = architecture_of(model, head, coder, prefix)
            with model.part("test_cfg") as whole, whole.part("pts") if prefix else whole as test:
                selection = selection_of(test, coder, plan.head)
            if plan.trainable:
                return plan, selection, objective_of(model, head, plan.anchors)
            return plan, selection, no_objective(model, head, plan.head)


def _classes(document: Mapping[str, Any], count: int) -> tuple[str, ...]:
    facts = Section("metainfo", dataset_of(document, "test").get("metainfo") or document.get("metainfo") or {})
    given = [names for names in (document.get("class_names"), facts.take("classes", None)) if names is not None]
    fitting = {tuple(map(str, names)) for names in given if isinstance(names, list | tuple) and len(names) == count}
    if len(fitting) != 1:
        found = " and ".join(map(shown, given)) or "missing"
        raise Fault(
            f"class_names and metainfo's classes are {found}. Give the same {count} names, as num_classes says."
        )
    if not all(map(str.strip, classes := fitting.pop())):
        raise Fault(f"class_names is {shown(classes)}. Give every class a name.")
    return classes


def check_same_model(config: Config, own: Config | None) -> None:
    """Weights give wrong boxes, and no error, under another grid or other anchors than their own."""
    if own is not None:
        for name, value in vars(own._architecture).items():
            if getattr(config._architecture, name) != value:
                part = "anchors" if isinstance(value, Anchors) else "type" if name == "prefix" else name
                raise ValueError(
                    f"{config._name} and {own._name} differ in the model's {part}. Use the model's config."
                )
        check_same_classes(config, own.classes, own._name)


def check_same_classes(config: Config, trained: tuple[str, ...], source: object) -> None:
    """A model knows its classes by their places, so under other names its cars could be called pedestrians."""
    names, trained_names = ([name.lower() for name in side] for side in (config.classes, trained))
    renamed = [name for name, old in zip(names, trained_names, strict=False) if name != old]
    moved = len(names) != len(trained) or any(name in trained_names for name in renamed)
    if moved or (renamed and not config._renames_classes):
        rename = "" if moved else f" To give those classes new names, set {_RENAME_KEY} to True in the config."
        raise ValueError(
            f"{source} was trained on {list(trained)}, and {config._name} has {list(config.classes)}. Give class_names "
            f"as it was trained, in that order.{rename} To learn other classes, start a run from it: lidar train, or "
            "to_train=True."
        )
