"""The network's sparse convolutions, in standard operators. It is the faster form on a CPU.

As in PyTorch's sparse path, a map is a table of rows, and each cell's number in it. A cell that no pillar can reach has
the value that it has in an empty scan, which is stored. Only the others are gathered and multiplied.
"""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import TensorProto

from evenbatch.tasks.lidar._exported import OUTPUTS
from evenbatch.tasks.lidar.model._internal import (
    OF_INPUTS,
    OF_KERNEL,
    TILE,
    TO_OUTPUTS,
    AnchorHead,
    CentreHead,
    Layer,
    Map,
    PointPillars,
    convolved,
    folded_all,
    matrix_of,
    suits_tiles,
)
from evenbatch.tasks.lidar.onnx._builder import Graph
from evenbatch.tasks.lidar.onnx._dense import add_centre_head, window_of
from evenbatch.tasks.lidar.onnx._encoder import pillars_by_count


class _Nodes(NamedTuple):
    """A map in the graph."""

    rows: str  # first those of `empty`
    numbers: str
    reached: str  # of shape (1, 1, rows, columns): over 0 where a pillar bears on the cell
    empty: Map  # the same map, for an empty scan


def add_sparse(add: Graph, model: PointPillars) -> None:
    parts, shape = model._parts, model.config._architecture.head_shape
    found, necks = _scattered(add, model), []
    for layers, neck in zip(parts.blocks, parts.necks, strict=True):
        for layer in folded_all(layers):
            found = _convolved(add, found, layer)
        necks.append(_cells_after(add, found, *folded_all(neck)))
    if isinstance(parts.head, CentreHead):
        features = add("Reshape", add("Transpose", add("Concat", *necks, axis=1)), [1, -1, *shape])
        return add_centre_head(add, parts.head, features)
    assert isinstance(parts.head, AnchorHead)
    weight, bias = (torch.cat([getattr(layer, part) for layer in parts.head.values()]) for part in ("weight", "bias"))
    maps: Any = bias[:, None]
    for cells, own in zip(
        necks, weight.flatten(1).split([neck[0].out_channels for neck in parts.necks], 1), strict=True
    ):
        maps = add("Gemm", own, cells, maps, transB=1)  # which also puts the channels first
    for name, (first, last) in zip(OUTPUTS, pairwise(accumulate(parts.head.settings.channels, initial=0)), strict=True):
        add("Reshape", add("Slice", maps, [first], [last]), [1, last - first, *shape], output=name)


def _scattered(add: Graph, model: PointPillars) -> _Nodes:
    plan, (rows, coors) = model.config._architecture, pillars_by_count(add, model._parts.encoder)
    empty = Map(torch.zeros(1, plan.encoder.widths[-1]), np.zeros(plan.grid.shape[1:], np.int32))
    cells = add("Cast", add("Slice", coors, [2], [4], [1]), to=TensorProto.INT64)
    numbers = add("ScatterND", _stored(add, empty.numbers), cells, _counting(add, 1, rows))
    reached = add("Unsqueeze", add("Cast", numbers, to=TensorProto.FLOAT), axes=[0, 1])
    return _Nodes(add("Concat", empty.rows, rows, axis=0), numbers, reached, empty)


def _convolved(add: Graph, source: _Nodes, layer: Layer) -> _Nodes:
    """The output is cut into tiles, of one cell or of Winograd's size, and those with a reached cell are worked out."""
    empty, side, tile = convolved(source.empty, layer), layer.weight.shape[2], TILE if suits_tiles(layer) else 1
    reached, (height, width) = add("MaxPool", source.reached, **window_of(layer)), empty.numbers.shape
    below, beside = -height % tile, -width % tile
    wanted = add("MaxPool", reached, kernel_shape=[tile] * 2, strides=[tile] * 2, pads=[0, 0, below, beside])
    corners = add("Mul", add("Slice", add("NonZero", wanted), [2], [4]), tile)  # each tile's first row and column

    padded = add("Pad", source.numbers, [layer.padding, layer.padding, layer.padding + below, layer.padding + beside])
    span = source.empty.numbers.shape[1] + 2 * layer.padding + beside
    patches = add("Gather", add("Reshape", padded, [-1]), _squares(add, corners, layer.stride, side + tile - 1, span))
    rows = _by_tiles(add, source.rows, patches, layer) if tile > 1 else _by_cells(add, source.rows, patches, layer)

    numbers = add("Reshape", _stored(add, np.pad(empty.numbers, [(0, below), (0, beside)])), [-1])
    cells = add("Reshape", _squares(add, corners, 1, tile, width + beside), [-1])
    numbers = add("ScatterElements", numbers, cells, _counting(add, len(empty.rows), cells))
    numbers = add("Slice", add("Reshape", numbers, [height + below, width + beside]), [0, 0], [height, width])
    return _Nodes(add("Concat", empty.rows, add("Relu", rows), axis=0), numbers, reached, empty)


def _squares(add: Graph, corners: str, stride: int, side: int, span: int) -> str:
    """Of shape (side², squares): the cells of each square, in a flattened grid that is `span` wide."""
    firsts = add("ReduceSum", add("Mul", corners, [[stride * span], [stride]]), axes=[0])
    return add("Add", firsts, np.add.outer(np.arange(side) * span, np.arange(side)).reshape(-1, 1))


def _by_cells(add: Graph, rows: str, patches: str, layer: Layer) -> str:
    matrix = matrix_of(layer)
    inputs = add("Reshape", add("Gather", rows, add("Transpose", patches)), [-1, len(matrix)])
    return add("Gemm", inputs, matrix, layer.bias)


def _by_tiles(add: Graph, rows: str, patches: str, layer: Layer) -> str:
    """The kernel's transform is left to the runtime, which works it out once. Stored, it is four times as large."""
    (outputs, inputs, _, _), places = layer.weight.shape, len(OF_INPUTS)
    kernels = add("MatMul", OF_KERNEL, layer.weight.permute(2, 3, 1, 0).reshape(9, -1))
    values = add("MatMul", OF_INPUTS, add("Reshape", add("Gather", rows, patches), [places, -1]))
    values = add(
        "MatMul", add("Reshape", values, [places, -1, inputs]), add("Reshape", kernels, [places, inputs, outputs])
    )
    values = add("MatMul", TO_OUTPUTS, add("Reshape", values, [places, -1]))
    return add("Add", add("Reshape", values, [-1, outputs]), layer.bias)


def _cells_after(add: Graph, source: _Nodes, neck: Layer) -> str:
    """The neck's output, with a row for every cell."""
    if not neck.transposed:
        found = _convolved(add, source, neck)
        return add("Gather", found.rows, add("Reshape", found.numbers, [-1]))
    side = neck.stride
    rows = add("Relu", add("Gemm", source.rows, matrix_of(neck), neck.bias.repeat(side**2)))
    firsts = add("Unsqueeze", add("Mul", source.numbers, side**2), axes=[1, 3])
    numbers = add("Reshape", add("Add", firsts, np.arange(side**2).reshape(side, 1, side)), [-1])
    return add("Gather", add("Reshape", rows, [-1, len(neck.bias)]), numbers)


def _counting(add: Graph, first: int, like: str) -> str:
    """As many numbers as `like` is long."""
    return add("Range", first, add("Add", add("Gather", add("Shape", like), 0), first), 1)


def _stored(add: Graph, numbers: Any) -> str:
    """An empty scan's numbers change only near the edges, so few of their rows differ."""
    rows, which = np.unique(numbers, axis=0, return_inverse=True)
    return add("Gather", rows, which.ravel())
