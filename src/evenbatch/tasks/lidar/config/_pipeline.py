"""Find the data pipelines of an mmdet3d config, and read the steps that training and testing share."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from evenbatch._support.reading.text import Fault
from evenbatch.tasks.lidar.config._section import Row, Section, kind_of

EVERYWHERE = (-math.inf,) * 3 + (math.inf,) * 3
_DEEPEST = 16  # data sets that wrap one another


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


def steps_of(name: str, pipeline: object) -> Iterator[tuple[str, Section]]:
    for number, values in enumerate(Section("the config", {}).listed(name, pipeline, range(257))):
        step = Section(f"{name}[{number}]", values)
        yield kind_of(values.get("type")), step


def columns_of(step: Section) -> tuple[int, tuple[int, ...]]:
    """For `LoadPointsFromFile`: the values that a point has in a file, and those of them that are used."""
    step.fixed(coord_type="LIDAR", shift_height=False, use_color=False, norm_intensity=False, norm_elongation=False)
    stored = step.whole("load_dim", 6, least=3, most=64)
    return stored, used_of(step, stored, 3)


def used_of(step: Section, count: int, default: object) -> tuple[int, ...]:
    if not isinstance(given := step.take("use_dim", default), list | tuple):
        return tuple(range(int(step.checked("use_dim", given, 3, count, whole=True))))
    used = step.listed("use_dim", given, range(3, 65))
    return tuple(int(step.checked("use_dim", column, 0, count - 1, whole=True)) for column in used)


def narrowed(bounds: Row, step: Section) -> Row:
    other = step.numbers("point_cloud_range", 6)
    return (*map(max, bounds[:3], other[:3]), *map(min, bounds[3:], other[3:]))
