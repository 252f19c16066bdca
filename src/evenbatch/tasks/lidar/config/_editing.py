"""Give a trainable config another grid or other classes, in every place that states them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from evenbatch.tasks.lidar.config._config import Config, read_config
from evenbatch.tasks.lidar.config._heads import MOST_BOXES
from evenbatch.tasks.lidar.config._section import Row

_VEHICLE = 4  # square metres. Anchors are further apart than small objects are wide, so those must match with less
_CANDIDATES_A_BOX, _TOUCHING = 20, 0.1  # neighbours that stand side by side may overlap by this IoU


class LabelledClass(NamedTuple):
    name: str
    size: Row  # its usual length, width and height
    bottom: float  # the z on which it usually stands


def with_grid(config: Config, bounds: Sequence[float], cell: Sequence[float]) -> Config:
    """`cell` is along x and y. `bounds` is widened on both sides, until every stride divides the grid."""
    multiple = math.prod(block.stride for block in config._architecture.blocks)
    multiple *= config._architecture.blocks[-1].down
    least, most = np.reshape(np.array(bounds, float), (2, 3))
    cells = multiple * np.ceil((most - least)[:2] / cell / multiple - 1e-6).astype(int)
    spare = np.append(cells * cell - (most - least)[:2], 0)
    least, most = ((corner.round(6) + 0.0).tolist() for corner in (least - spare / 2, most + spare / 2))
    place = {"point_cloud_range": [*least, *most], "voxel_size": [*cell, round(most[2] - least[2], 6)]}

    document = config.to_dict()
    model = document["model"]
    model["data_preprocessor"]["voxel_layer"] |= place
    model["voxel_encoder"] |= place
    model["middle_encoder"]["output_shape"] = cells[::-1].tolist()
    anchors = model["bbox_head"]["anchor_generator"]
    anchors["ranges"] = [[*least[:2], row[2], *most[:2], row[5]] for row in anchors["ranges"]]
    for loader in ("train_dataloader", "test_dataloader"):
        _set_filters(document[loader]["dataset"]["pipeline"], place["point_cloud_range"])
    return _edited(config, document)


def with_classes(config: Config, classes: Sequence[LabelledClass], most_labels: int) -> Config:
    """Each class gets an anchor, and each label takes at least the one that fits it best.

    `most_labels` are in one frame. The limits on a scan's boxes leave room for twice as many.
    """
    document, bounds, rule = config.to_dict(), config._architecture.grid.bounds, config._selection
    model, document["class_names"] = document["model"], [name for name, _, _ in classes]
    model["bbox_head"] |= {"num_classes": len(classes), "assign_per_class": True}
    model["bbox_head"]["anchor_generator"] |= {
        "sizes": [list(size) for _, size, _ in classes],
        "ranges": [[*bounds[:2], bottom, *bounds[3:5], bottom] for _, _, bottom in classes],
    }
    model["train_cfg"] = (model.get("train_cfg") or {}) | {"assigner": [_assigner(size) for _, size, _ in classes]}
    most_boxes = min(max(rule.most_boxes, 2 * most_labels), MOST_BOXES)
    candidates = -1 if rule.candidates is None else max(rule.candidates, _CANDIDATES_A_BOX * most_boxes)
    model["test_cfg"] |= {"max_num": most_boxes, "nms_pre": candidates, "nms_thr": max(rule.most_overlap, _TOUCHING)}
    # Scans all round have more pillars than KITTI's view, for which the limit in training was chosen.
    model["data_preprocessor"]["voxel_layer"]["max_voxels"] = max(config._architecture.grid.most_pillars)
    return replace(_edited(config, document), _from_labels=True)


def _assigner(size: Row) -> dict[str, Any]:
    """The thresholds are mmdet3d's for KITTI's cars, or for its people."""
    positive, negative = (0.6, 0.45) if size[0] * size[1] > _VEHICLE else (0.5, 0.35)
    return {
        "type": "Max3DIoUAssigner",
        "iou_calculator": {"type": "BboxOverlapsNearest3D"},
        "pos_iou_thr": positive,
        "neg_iou_thr": negative,
        "min_pos_iou": 0,
    }


def _set_filters(pipeline: Any, bounds: list[float]) -> None:
    for step in pipeline or ():
        if "point_cloud_range" in step:
            step["point_cloud_range"] = bounds
        _set_filters(step.get("transforms"), bounds)


def _edited(config: Config, document: dict[str, Any]) -> Config:
    """What `to_dict` leaves out, such as the config's name and files, stays as it was."""
    edited = read_config(document)
    return replace(
        config,
        classes=edited.classes,
        _architecture=edited._architecture,
        _reading=replace(config._reading, bounds=edited._reading.bounds),
        _selection=edited._selection,
        _objective=edited._objective,
        _stored=edited._stored,
    )
