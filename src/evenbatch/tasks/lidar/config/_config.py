"""An mmdet3d config of a pillar model, checked. docs/lidar-configs.md lists what is read."""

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
from evenbatch.tasks.lidar.config._heads import Anchors, Selection, selection_of
from evenbatch.tasks.lidar.config._objective import Objective, no_objective, objective_of
from evenbatch.tasks.lidar.config._pipeline import dataset_of, pipeline_of
from evenbatch.tasks.lidar.config._reading import Reading, reading_of
from evenbatch.tasks.lidar.config._runner import unfollowed_in
from evenbatch.tasks.lidar.config._section import Section, kind_of

_FORMATS = (1, 2)  # of the config that a run or an exported file holds. It gets the oldest that can hold it
_FORMAT_KEY, _INTENSITY_KEY = "evenbatch_format", "evenbatch_intensity"
_INTENSITIES = {"NuScenesDataset": 255, "LyftDataset": 255}  # those of the other data sets go up to 1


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
    _intensity: float = 1  # how high the intensities of its data set go
    _load_from: str | None = None
    _unfollowed: tuple[str, ...] = ()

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
        if number not in _FORMATS:
            raise Fault(
                f"it has format {shown(number)}, and this release reads up to {_FORMATS[-1]}. Upgrade evenbatch."
            )
    return _checked(document, name)


def stored_text(config: Config, intensity: float) -> str:
    """What `stored_config` reads. `intensity` is how high the intensities went that the weights were trained on."""
    return json.dumps(config.to_dict() | {_INTENSITY_KEY: intensity})


def _checked(document: Mapping[str, Any], name: str) -> Config:
    with named(name):
        if "model" not in document:
            raise Fault("there is no model in it. Name an mmdet3d PointPillars config.")
        if document.get("custom_imports"):
            raise Fault("custom_imports is not supported. Set it to None, if the model has only mmdet3d's own parts.")
        architecture, selection, objective = _model(document["model"])
        classes = _classes(document, architecture.head.classes)
        reading = reading_of(document, architecture.encoder.values)
        first = architecture.trainable and architecture.encoder.layers == "pfn_layers" and not reading.sweeps
        kept = {_FORMAT_KEY: 1 if first else 2, "class_names": classes, "model": document["model"]}
        for use in ("train", "test"):
            prefix = {"data_prefix": {"pts": "velodyne_reduced"}} if reading.camera_view else {}
            kept[f"{use}_dataloader"] = {"dataset": {"pipeline": pipeline_of(document, use), **prefix}}
        usual = _INTENSITIES.get(kind_of(dataset_of(document, "test").get("type")), 1)
        return Config(
            *(classes, architecture, reading, selection, objective, json.dumps(kept, default=str), name),
            _intensity=Section("the config", document).number(_INTENSITY_KEY, usual, least=0),
            _load_from=str(document["load_from"]) if document.get("load_from") else None,
            _unfollowed=unfollowed_in(document),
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
    return fitting.pop()


def check_same_model(config: Config, own: Config | None) -> None:
    """Weights give wrong boxes, and no error, under another grid or other anchors than their own."""
    if own is not None:
        for name, value in vars(own._architecture).items():
            if getattr(config._architecture, name) != value:
                part = "anchors" if isinstance(value, Anchors) else "type" if name == "prefix" else name
                raise ValueError(
                    f"{config._name} and {own._name} differ in the model's {part}. Use the model's config."
                )
        if own.classes != config.classes and set(own.classes) & set(config.classes):
            raise ValueError(f"{config._name} has the classes {config.classes}, not {own.classes}. Use the model's.")
