"""A model as an ONNX graph, with batch norm folded into the weights, and its config in the metadata."""

from typing import Any

import onnx
import torch
from onnx import TensorProto, helper

import evenbatch
from evenbatch.tasks.lidar._exported import CONFIG_KEY, INPUTS, OUTPUTS
from evenbatch.tasks.lidar.config._internal import stored_text
from evenbatch.tasks.lidar.model._internal import PointPillars
from evenbatch.tasks.lidar.onnx._builder import Graph
from evenbatch.tasks.lidar.onnx._dense import add_dense
from evenbatch.tasks.lidar.onnx._sparse import add_sparse


@torch.no_grad()
def graph_of(model: PointPillars, opset: int, dense: bool = False) -> onnx.ModelProto:
    """The model is on the CPU, in float32."""
    add, plan = Graph(opset), model.config._architecture
    (add_dense if dense else add_sparse)(add, model)
    outputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, channels, *plan.head_shape])
        for name, channels in zip(OUTPUTS, plan.head.channels, strict=True)
    ]
    types = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT32
    shapes: list[Any] = [["pillars", plan.grid.places, plan.encoder.values], ["pillars"], ["pillars", 4]]
    inputs = list(map(helper.make_tensor_value_info, INPUTS, types, shapes))
    made = helper.make_model_gen_version(
        helper.make_graph(add.nodes, "PointPillars", inputs, outputs, add.constants),
        opset_imports=[helper.make_opsetid("", opset)],
        producer_name="evenbatch",
        producer_version=evenbatch.__version__,
    )
    helper.set_model_props(made, {CONFIG_KEY: stored_text(model.config, model._sensor)})
    return made
