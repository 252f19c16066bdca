"""Write an ONNX graph node by node. PyTorch's exporter starts at opset 18, and deployed runtimes often need 11."""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

# From these opsets on, `axes` is an input. Before, it is an attribute.
_AXES_AS_INPUT = {"Unsqueeze": 13, "ReduceSum": 13, "ReduceMax": 18, "ReduceL2": 18}


class Graph:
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
        array = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.array(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name
