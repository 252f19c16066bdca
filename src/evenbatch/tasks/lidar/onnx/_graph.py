"""Write PointPillars as an ONNX graph, node by node, with batch norm folded into the weights.

PyTorch's exporter starts at opset 18, and deployed runtimes often need 11.
"""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

import evenbatch
from evenbatch.tasks.lidar.model._internal import PointPillars, affine
from evenbatch.tasks.lidar.onnx._runtime import CONFIG_KEY, INPUTS, OUTPUTS

# From these opsets on, `axes` is an input. Before, it is an attribute.
_AXES_AS_INPUT = {"Unsqueeze": 13, "ReduceSum": 13, "ReduceMax": 18, "ReduceL2": 18}


class _Graph:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def __call__(self, kind: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        """Add a node, and return its output's name. An input that is not a name is a constant."""
        if "axes" in attributes and self.opset >= _AXES_AS_INPUT[kind]:
            inputs = (*inputs, attributes.pop("axes"))
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [output or name], name, **attributes))
        return output or name

    def _constant(self, value: Any) -> str:
        array = value.cpu().numpy() if isinstance(value, torch.Tensor) else np.array(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name


@torch.no_grad()
def graph_of(model: PointPillars, opset: int) -> onnx.ModelProto:
    add, plan = _Graph(opset), model.config._architecture
    maps, necks = _canvas(add, model, _pillars(add, model)), []
    for layers, neck in zip(model.backbone.blocks, model.neck.deblocks, strict=True):
        for first in range(0, len(layers), 3):
            maps = _convolution(add, maps, layers[first], layers[first + 1])
        necks.append(_convolution(add, maps, neck[0], neck[1]))
    features, outputs = add("Concat", *necks, axis=1), []
    for name, layer in zip(OUTPUTS, model.bbox_head.values(), strict=True):
        add("Conv", features, layer.weight, layer.bias, output=name, kernel_shape=[1, 1])
        outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, len(layer.bias), *plan.head_shape]))

    types = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT32
    shapes: list[Any] = [["pillars", plan.grid.places, plan.encoder.values], ["pillars"], ["pillars", 4]]
    inputs = list(map(helper.make_tensor_value_info, INPUTS, types, shapes))
    made = helper.make_model_gen_version(
        helper.make_graph(add.nodes, "PointPillars", inputs, outputs, add.constants),
        opset_imports=[helper.make_opsetid("", opset)],
        producer_name="evenbatch",
        producer_version=evenbatch.__version__,
    )
    helper.set_model_props(made, {CONFIG_KEY: model.config._stored})
    return made


def _pillars(add: _Graph, model: Any) -> str:
    """From the inputs to (pillars, 1, width)."""
    settings, places = model.voxel_encoder.settings, model.voxel_encoder.places
    counts = add("Unsqueeze", add("Cast", "num_points", to=TensorProto.FLOAT), axes=[1, 2])
    real = add("Cast", add("Less", np.arange(places, dtype=float)[:, None], counts), to=TensorProto.FLOAT)
    place, offsets = add("Slice", "voxels", [0], [3], [2]), []
    if settings.from_mean:
        offsets.append(add("Sub", place, add("Div", add("ReduceSum", add("Mul", place, real), axes=[1]), counts)))
    if settings.from_centre:
        cells = add("Unsqueeze", add("Cast", add("Gather", "coors", [3, 2, 1], axis=1), to=TensorProto.FLOAT), axes=[1])
        offsets.append(add("Sub", place, add("Add", add("Mul", cells, settings.cell), settings.first_centre)))
        place = offsets[-1] if settings.legacy else place
    if settings.distance:
        offsets.append(add("ReduceL2", place, axes=[2]))
    others = [add("Slice", "voxels", [3], [settings.values], [2])] if settings.values > 3 else []
    rows = add("Mul", add("Concat", place, *others, *offsets, axis=2), real)

    for layer in model.voxel_encoder.pfn_layers:
        (scale, shift), last = affine(layer.norm), layer is model.voxel_encoder.pfn_layers[-1]
        rows = add("MatMul", rows, layer.linear.weight.T * scale)
        if last and not settings.average:  # the maximum can come first, which spares two passes over all places
            return add("Relu", add("Add", add("ReduceMax", rows, axes=[1]), shift))
        rows = add("Relu", add("Add", rows, shift))
        pooled = add("ReduceSum" if settings.average else "ReduceMax", rows, axes=[1])
        pooled = add("Div", pooled, counts) if settings.average else pooled
        rows = pooled if last else add("Concat", rows, add("Tile", pooled, [1, places, 1]), axis=2)
    return rows


def _canvas(add: _Graph, model: PointPillars, pillars: str) -> str:
    plan = model.config._architecture
    width, cells = plan.encoder.widths[-1], add("Cast", add("Slice", "coors", [2], [4], [1]), to=TensorProto.INT64)
    empty = add("ConstantOfShape", [*plan.grid.shape[1:], width])
    filled = add("ScatterND", empty, cells, add("Reshape", pillars, [-1, width]))
    return add("Unsqueeze", add("Transpose", filled, perm=[2, 0, 1]), axes=[0])


def _convolution(add: _Graph, maps: str, layer: Any, norm: Any) -> str:
    scale, shift = affine(norm)
    kind, axes = ("ConvTranspose", (1, -1, 1, 1)) if layer.transposed else ("Conv", (-1, 1, 1, 1))
    shape = {"kernel_shape": layer.kernel_size, "strides": layer.stride, "pads": layer.padding * 2}
    return add("Relu", add(kind, maps, layer.weight * scale.view(axes), shift, **shape))
