"""Export a model, and check the file against PyTorch before it takes its name."""

import os
from pathlib import Path

import numpy as np
import onnx
import torch

from evenbatch._support.checks import whole
from evenbatch._support.files import whole_file
from evenbatch._support.modes import evaluating
from evenbatch.tasks.lidar.config._internal import Config
from evenbatch.tasks.lidar.data._internal import Points, voxelize
from evenbatch.tasks.lidar.model._internal import PointPillars
from evenbatch.tasks.lidar.onnx._graph import graph_of
from evenbatch.tasks.lidar.onnx._runtime import Exported, Model, Session

_OPSETS, _TOLERANCE = range(11, 23), 1e-3


def export(model: Model, out: str | os.PathLike[str], *, opset: int = 17) -> float:
    """Write an ONNX file for one scan with any number of pillars. It holds the config too.

    Returns the largest difference from PyTorch on made-up scans, as a share of the largest output, or of 1 if more.
    """
    if not isinstance(model, PointPillars):
        raise ValueError("The model is an exported file already. Pass the checkpoint or the run that it came from.")
    if whole("opset", opset) not in _OPSETS:
        raise ValueError(f"opset is {opset}. Pass one from {_OPSETS[0]} to {_OPSETS[-1]}.")
    if Path(out).suffix.lower() != ".onnx":
        raise ValueError(f"{out} does not end in .onnx, so it would not be known as a model. Name it so.")
    graph = graph_of(model, opset)
    onnx.checker.check_model(graph, full_check=True)
    with whole_file(Path(out)) as draft, evaluating(model), torch.no_grad():
        draft.write(graph.SerializeToString())
        draft.flush()
        exported, device = Exported(Session(Path(draft.name)), model.config), next(model.parameters()).device
        differences = []
        for clusters in (0, 2000):
            inputs = [torch.from_numpy(part) for part in voxelize(_made_up(model.config, clusters), model.config)]
            for ours, theirs in zip(model(*(part.to(device) for part in inputs)), exported(*inputs), strict=True):
                differences.append(float((ours.cpu() - theirs).abs().max() / ours.abs().max().clamp(min=1).cpu()))
        if not (worst := float(np.max(differences))) <= _TOLERANCE:
            raise ValueError(
                f"ONNX Runtime differs from PyTorch by {worst:.2g}, so {out} was not written. Export from a CPU, or "
                "at another opset."
            )
    return worst


def _made_up(config: Config, clusters: int) -> Points:
    """Clusters of points all over the grid. Some fill their pillars, and most do not."""
    rng, plan = np.random.default_rng(0), config._architecture
    centres = rng.uniform(plan.grid.bounds[:3], plan.grid.bounds[3:], (clusters, 3))
    places = centres.repeat(np.where(np.arange(clusters) % 100, 3, 8 * plan.grid.places), axis=0)
    places += rng.uniform(-0.5, 0.5, places.shape) * plan.grid.cell
    return np.column_stack([places, rng.random((len(places), plan.encoder.values - 3))]).astype(np.float32)
