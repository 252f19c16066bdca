"""Run an exported file with ONNX Runtime. Nothing here needs PyTorch."""

import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch.tasks.lidar._extra import require_package
from evenbatch.tasks.lidar.config._internal import Config, Sensor, stored_config
from evenbatch.tasks.lidar.data._internal import Detections, Points, Sorted, voxels_of
from evenbatch.tasks.lidar.decoding._internal import detections_of, head_of

INPUTS, OUTPUTS = ("voxels", "num_points", "coors"), ("cls_score", "bbox_pred", "dir_cls_pred")
CONFIG_KEY, _CUDA = "evenbatch.config", "CUDAExecutionProvider"
_TYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(int32)": "int32", "tensor(int64)": "int64"}


class Session:
    """One file, opened. `config` is the one that it holds, or None for a file from another exporter.

    `stored` is the file's bytes, where it has not been written yet.
    """

    def __init__(
        self, path: Path, outputs: Sequence[str] | None = OUTPUTS, gpu: int | None = None, stored: bytes | None = None
    ) -> None:
        self._path, self._stored, self._gpu, self._session = path, stored, gpu, _opened(path, stored, gpu)
        self._inputs, self._unusable = self._session.get_inputs(), set[int | None]()
        names = [output.name for output in self._session.get_outputs()]
        known = {name.removesuffix("0"): name for name in names}  # mmdeploy numbers the outputs of later versions
        self._outputs = {name: known.get(name.removesuffix("0")) for name in outputs or names}
        if None in self._outputs.values() or len(names) != 3 or len(self._inputs) != 3:
            raise ValueError(
                f"{path} has the outputs {names}, not {list(outputs or OUTPUTS)}. Pass a PointPillars file."
            )
        text = self._session.get_modelmeta().custom_metadata_map.get(CONFIG_KEY)
        self.config = None if text is None else stored_config(text, str(path))

    def move(self, gpu: int | None, insist: bool = False) -> None:
        """Go to that GPU, or to the CPU. A GPU that cannot be used is an error with `insist`, or else one warning."""
        if gpu == self._gpu or (gpu in self._unusable and not insist):
            return
        try:
            self._session, self._gpu = _opened(self._path, self._stored, gpu), gpu
        except ValueError as error:
            if insist or self._gpu is not None:
                raise
            self._unusable.add(gpu)
            logging.getLogger("evenbatch").warning("%s stays on the CPU. %s", self._path, error)

    def use_device(self, name: str) -> None:
        """Under "auto" that is a GPU if ONNX Runtime has CUDA. Under `torchrun`, each process takes its own."""
        if not (parts := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name := str(name).lower())):
            raise ValueError(f"device is {name!r}. Pass auto, cpu, cuda or cuda:N.")
        on_cpu = name == "cpu" or (name == "auto" and _CUDA not in _onnxruntime().get_available_providers())
        self.move(None if on_cpu else int(parts[1] or os.environ.get("LOCAL_RANK", 0)), insist=name != "auto")

    def __call__(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, Points]:
        try:
            feed = {wanted.name: np.asarray(inputs[wanted.name], _TYPES[wanted.type]) for wanted in self._inputs}
            outputs = self._session.run(list(self._outputs.values()), feed)
        except Exception as error:
            reason = " ".join(str(error).split())
            raise ValueError(f"{self._path} does not fit these inputs ({reason}). Pass its own config.") from None
        return {name: np.asarray(output, np.float32) for name, output in zip(self._outputs, outputs, strict=True)}


@dataclass(eq=False)
class Exported:
    """A model whose network is in a file. The file takes one scan at a time."""

    config: Config
    _session: Session
    _sensor: Sensor
    _files: tuple[Path, ...]  # that it was loaded from

    def _boxes_in(self, points: Points, pillars: Sorted) -> Detections:
        plan = self.config._architecture
        inputs = voxels_of(points, pillars, plan.grid.places), pillars.counts, pillars.coors
        maps = [output[0] for output in self._session(dict(zip(INPUTS, inputs, strict=True))).values()]
        return detections_of(head_of(maps, plan.head), self.config, len(pillars.counts), len(pillars.kept))


def _onnxruntime() -> Any:
    require_package("onnxruntime")
    import onnxruntime

    return onnxruntime


def _threads() -> int:
    """As many as PyTorch has, in a program that uses it. 0 leaves the choice to ONNX Runtime."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    return int(count) if (count := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() else 0


def _opened(path: Path, stored: bytes | None, gpu: int | None) -> Any:
    onnxruntime = _onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = _threads(), 4
    if gpu is not None and _CUDA not in onnxruntime.get_available_providers():
        raise ValueError("This ONNX Runtime has no CUDA. Install onnxruntime-gpu in its place, or use the CPU.")
    if gpu is not None:
        onnxruntime.preload_dlls()  # CUDA and cuDNN from pip's packages, if PyTorch has not loaded them
    providers = ["CPUExecutionProvider" if gpu is None else (_CUDA, {"device_id": gpu, "use_tf32": 0})]
    try:
        session = onnxruntime.InferenceSession(stored or path, options, providers)
    except Exception as error:  # its errors have no base of their own
        raise ValueError(f"{path} cannot be opened as an ONNX model ({error}). Export it again.") from None
    if gpu is not None and _CUDA not in session.get_providers():  # it falls back on the CPU by itself
        raise ValueError("ONNX Runtime could not start CUDA. Install the CUDA and cuDNN that it needs, or use the CPU.")
    return session
