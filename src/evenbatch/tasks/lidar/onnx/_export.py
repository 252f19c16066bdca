"""Export a model, and check the file against PyTorch before it is written."""

import copy
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from evenbatch._support.checks import whole
from evenbatch._support.outputs import guard_file
from evenbatch.tasks.lidar._exported import Exported, Session
from evenbatch.tasks.lidar.config._internal import Config
from evenbatch.tasks.lidar.data._internal import Points, voxelize
from evenbatch.tasks.lidar.model._internal import PointPillars
from evenbatch.tasks.lidar.onnx._graph import graph_of
from evenbatch.tasks.lidar.onnx._module import ExportedModule

_OPSETS, _TOLERANCE = range(11, 23), 1e-3


def export(
    model: PointPillars | Exported,
    out: str | os.PathLike[str],
    *,
    opset: int = 17,
    dense: bool = False,
    overwrite: bool = False,
) -> float:
    """Write an ONNX file for one scan with any number of pillars. It holds the config too.

    Args:
        model: As from `load`.
        out: The file to write, which ends in `.onnx`.
        opset: From 11 to 22.
        dense: Write plain convolutions over the whole grid, as suits a GPU's runtime, half precision and quantisation.
            By default the file passes over what is empty, which is faster on a CPU.
        overwrite: Replace a file that is not an earlier export of ours.

    Returns:
        The largest difference from PyTorch on made-up scans, as a share of the largest output, or of 1 if more.
    """
    if not isinstance(model, PointPillars):
        raise ValueError("The model is an exported file already. Pass the checkpoint or the run that it came from.")
    if whole("opset", opset) not in _OPSETS:
        raise ValueError(f"opset is {opset}. Pass one from {_OPSETS[0]} to {_OPSETS[-1]}.")
    if Path(out).suffix.lower() != ".onnx":
        raise ValueError(f"{out} does not end in .onnx, so it would not be known as a model. Name it so.")
    inputs = (*model._files, *model.config._files)
    output = guard_file(out, "lidar export", inputs=inputs, overwrite=overwrite, is_earlier_output=_is_our_export)
    ours = _on_cpu(model)  # a GPU's convolutions may round to TF32
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        onnx.checker.check_model(stored := graph_of(ours, opset, dense).SerializeToString(), full_check=True)
        theirs, differences = ExportedModule(Session(Path(out), stored=stored), model.config), []
        for clusters in (0, 2000):
            points = _made_up(model.config, clusters, model._sensor.intensity)
            pillars = [torch.from_numpy(part) for part in voxelize(points, model.config)]
            for wanted, found in zip(ours(*pillars), theirs(*pillars), strict=True):
                differences.append(float((wanted - found).abs().max() / wanted.abs().max().clamp(min=1)))
    if not (worst := float(np.max(differences))) <= _TOLERANCE:
        raise ValueError(f"ONNX Runtime differs from PyTorch by {worst:.2g}, so {out} was not written. Try --dense.")
    output.write(stored)
    return worst


def _is_our_export(path: Path) -> bool:
    """A tool that quantises or simplifies one may keep its metadata, but puts its own name as the producer."""
    try:
        return bool(onnx.load(path, load_external_data=False).producer_name == "evenbatch")
    except Exception:  # the errors of protobuf and onnx have no common base
        return False


def _on_cpu(model: PointPillars) -> PointPillars:
    """A copy in float32, which takes no memory on the model's own device."""
    copies: dict[int, Any] = {id(tensor): tensor.cpu() for tensor in model.buffers()}
    copies |= {id(tensor): torch.nn.Parameter(tensor.detach().cpu()) for tensor in model.parameters()}
    return copy.deepcopy(model, copies).float().eval()


def _made_up(config: Config, clusters: int, intensity: float) -> Points:
    """Clusters of points all over the grid. Some fill their pillars, and most do not."""
    rng, plan = np.random.default_rng(0), config._architecture
    centres = rng.uniform(plan.grid.bounds[:3], plan.grid.bounds[3:], (clusters, 3))
    places = centres.repeat(np.where(np.arange(clusters) % 100, 3, 8 * plan.grid.places), axis=0)
    places += rng.uniform(-0.5, 0.5, places.shape) * plan.grid.cell
    others = rng.random((len(places), plan.encoder.values - 3))
    others[:, :1] *= intensity if config._reading.has_intensity else 1
    return np.column_stack([places, others]).astype(np.float32)
