"""The encoder, as nodes: from the file's inputs to a row for each pillar."""

from itertools import pairwise

import numpy as np
from onnx import TensorProto

from evenbatch.tasks.lidar._exported import INPUTS
from evenbatch.tasks.lidar.model._internal import PillarEncoder, affine
from evenbatch.tasks.lidar.onnx._builder import Graph


def pillars_at_once(add: Graph, encoder: PillarEncoder) -> tuple[str, str]:
    """The rows, and their `coors`."""
    voxels, counts, coors = INPUTS
    return _rows(add, encoder, encoder.places, voxels, counts, coors), coors


def pillars_by_count(add: Graph, encoder: PillarEncoder) -> tuple[str, str]:
    """The same, in another order. Most pillars have few points, and one empty place stands for all in a maximum.

    So those with under 2, 4, 8 and so on points are cut to that many places.
    """
    if encoder.settings.average:
        return pillars_at_once(add, encoder)
    limits = [2**power for power in range(1, 11) if 2**power < encoder.places]
    counts, found = add("Cast", INPUTS[1], to=TensorProto.FLOAT), []
    for least, limit in pairwise([0, *limits, encoder.places + 1]):
        own = add("And", add("Greater", counts, least - 0.5), add("Less", counts, limit - 0.5))
        chosen, places = add("Reshape", add("NonZero", own), [-1]), min(limit, encoder.places)
        voxels, numbers, coors = (add("Gather", name, chosen) for name in INPUTS)
        found.append((_rows(add, encoder, places, add("Slice", voxels, [0], [places], [1]), numbers, coors), coors))
    rows, cells = (add("Concat", *parts, axis=0) for parts in zip(*found, strict=True))
    return rows, cells


def _rows(add: Graph, encoder: PillarEncoder, places: int, voxels: str, num_points: str, coors: str) -> str:
    return add("Reshape", _pooled(add, encoder, places, voxels, num_points, coors), [-1, encoder.settings.widths[-1]])


def _pooled(add: Graph, encoder: PillarEncoder, places: int, voxels: str, num_points: str, coors: str) -> str:
    settings = encoder.settings
    counts = add("Unsqueeze", add("Cast", num_points, to=TensorProto.FLOAT), axes=[1, 2])
    real = add("Cast", add("Less", np.arange(places, dtype=float)[:, None], counts), to=TensorProto.FLOAT)
    place, offsets = add("Slice", voxels, [0], [3], [2]), []
    if settings.from_mean:
        offsets.append(add("Sub", place, add("Div", add("ReduceSum", add("Mul", place, real), axes=[1]), counts)))
    if settings.from_centre:
        cells = add("Unsqueeze", add("Cast", add("Gather", coors, [3, 2, 1], axis=1), to=TensorProto.FLOAT), axes=[1])
        offsets.append(add("Sub", place, add("Add", add("Mul", cells, settings.cell), settings.first_centre)))
        place = offsets[-1] if settings.legacy else place
    if settings.distance:
        offsets.append(add("ReduceL2", place, axes=[2]))
    others = [add("Slice", voxels, [3], [settings.values], [2])] if settings.values > 3 else []
    rows = add("Mul", add("Concat", place, *others, *offsets, axis=2), real)

    for layer in encoder.layers:
        (scale, shift), last = affine(layer.norm), layer is encoder.layers[-1]
        rows = add("MatMul", rows, layer.linear.weight.T * scale)
        if last and not settings.average:  # the maximum can come first, which spares two passes over all places
            return add("Relu", add("Add", add("ReduceMax", rows, axes=[1]), shift))
        rows = add("Relu", add("Add", rows, shift))
        pooled = add("ReduceSum" if settings.average else "ReduceMax", rows, axes=[1])
        pooled = add("Div", pooled, counts) if settings.average else pooled
        rows = pooled if last else add("Concat", rows, add("Tile", pooled, [1, places, 1]), axis=2)
    return rows
