"""The network as plain convolutions over the whole grid. Past the encoder, every shape is fixed."""

from functools import partial, reduce
from typing import Any

from onnx import TensorProto

from evenbatch.tasks.lidar._exported import OUTPUTS
from evenbatch.tasks.lidar.model._internal import (
    AnchorHead,
    CentreHead,
    Layer,
    PointPillars,
    folded,
    folded_all,
    layers_of,
)
from evenbatch.tasks.lidar.onnx._builder import Graph
from evenbatch.tasks.lidar.onnx._encoder import pillars_at_once


def add_dense(add: Graph, model: PointPillars) -> None:
    plan, parts = model.config._architecture, model._parts
    rows, coors = pillars_at_once(add, parts.encoder)
    cells = add("Cast", add("Slice", coors, [2], [4], [1]), to=TensorProto.INT64)
    filled = add("ScatterND", add("ConstantOfShape", [*plan.grid.shape[1:], plan.encoder.widths[-1]]), cells, rows)
    maps, necks = add("Unsqueeze", add("Transpose", filled, perm=[2, 0, 1]), axes=[0]), []
    for layers, neck in zip(parts.blocks, parts.necks, strict=True):
        maps = reduce(partial(_convolution, add), folded_all(layers), maps)
        necks.append(_convolution(add, maps, *folded_all(neck)))
    features = add("Concat", *necks, axis=1)
    if isinstance(parts.head, CentreHead):
        return add_centre_head(add, parts.head, features)
    assert isinstance(parts.head, AnchorHead)
    for name, layer in zip(OUTPUTS, parts.head.values(), strict=True):
        add("Conv", features, layer.weight, layer.bias, output=name, kernel_shape=[1, 1])


def add_centre_head(add: Graph, head: CentreHead, features: str) -> None:
    shared = _convolution(add, features, folded(*head.shared_conv[:2]))
    for name, branches in zip(OUTPUTS, head.branches(), strict=True):
        ends = [reduce(partial(_convolution, add), layers_of(branch), shared) for branch in branches]
        add("Concat", *ends, axis=1, output=name)


def window_of(layer: Layer) -> dict[str, Any]:
    return {"kernel_shape": layer.weight.shape[2:], "strides": [layer.stride] * 2, "pads": [layer.padding] * 4}


def _convolution(add: Graph, maps: str, layer: Layer) -> str:
    kind, weight = ("ConvTranspose", layer.weight.transpose(0, 1)) if layer.transposed else ("Conv", layer.weight)
    maps = add(kind, maps, weight, layer.bias, **window_of(layer))
    return add("Relu", maps) if layer.relu else maps
