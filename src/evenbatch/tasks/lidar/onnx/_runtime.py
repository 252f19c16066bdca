"""Run an exported file with ONNX Runtime."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import onnxruntime
import torch
from torch import Tensor, nn

from evenbatch.tasks.lidar.config._internal import Config, stored_config
from evenbatch.tasks.lidar.data._internal import Pillars, padded, scans_in
from evenbatch.tasks.lidar.model._internal import Head, PointPillars, head_of

INPUTS, OUTPUTS = ("voxels", "num_points", "coors"), ("cls_score", "bbox_pred", "dir_cls_pred")
CONFIG_KEY, _CUDA = "evenbatch.config", "CUDAExecutionProvider"
_TYPES = {"float": torch.float32, "float16": torch.float16, "int32": torch.int32, "int64": torch.int64}


def gpu_of(device: str | int | torch.device) -> int | None:
    place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return None if place.type == "cpu" else place.index or 0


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

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        try:
            feed = {
                one.name: inputs[one.name].to("cpu", _TYPES[one.type.removeprefix("tensor(")[:-1]]).numpy()
                for one in self._inputs
            }
            outputs = self._session.run(list(self._outputs.values()), feed)
        except Exception as error:
            reason = " ".join(str(error).split())
            raise ValueError(f"{self._path} does not fit these inputs ({reason}). Pass its own config.") from None
        return {name: torch.from_numpy(output).float() for name, output in zip(self._outputs, outputs, strict=True)}


def _opened(path: Path, stored: bytes | None, gpu: int | None) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    if gpu is not None and _CUDA not in onnxruntime.get_available_providers():
        raise ValueError("This ONNX Runtime has no CUDA. Install onnxruntime-gpu in its place, or use the CPU.")
    providers = ["CPUExecutionProvider" if gpu is None else (_CUDA, {"device_id": gpu, "use_tf32": 0})]
    try:
        session = onnxruntime.InferenceSession(stored or path, options, providers)
    except Exception as error:  # its errors have no base of their own
        raise ValueError(f"{path} cannot be opened as an ONNX model ({error}). Export it again.") from None
    if gpu is not None and _CUDA not in session.get_providers():  # it falls back on the CPU by itself
        raise ValueError("ONNX Runtime could not start CUDA. Install the CUDA and cuDNN that it needs, or use the CPU.")
    return session


class Exported(nn.Module):
    """A model whose network is in a file. The file takes one scan at a time."""

    def __init__(
        self,
        run: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]],
        config: Config,
        inputs: Sequence[str] = INPUTS,
        outputs: Sequence[str] = OUTPUTS,
        own: Config | None = None,
    ) -> None:
        super().__init__()
        self.config, self._run, self._inputs, self._outputs = config, run, inputs, outputs
        self._sensor, self._files = (own or config)._sensor, tuple[Path, ...]()

    def to(self, *arguments: Any, **options: Any) -> Self:
        """Run the file on that device, if ONNX Runtime can. Its inputs and outputs stay on the CPU."""
        device = options.get("device", arguments[0] if arguments else None)
        if isinstance(device, str | int | torch.device):
            self._move(device, insist=False)
        return self

    def cuda(self, device: int | torch.device | None = None) -> Self:
        """Run the file on a GPU."""
        self._move("cuda" if device is None else device, insist=True)
        return self

    def cpu(self) -> Self:
        """Run the file on the CPU."""
        return self.to("cpu")

    def forward(self, voxels: Tensor, num_points: Tensor, coors: Tensor) -> tuple[Tensor, ...]:
        """The three outputs, for the three inputs."""
        return self._maps(voxels, num_points, coors, scans_in(coors))

    def _move(self, device: str | int | torch.device, insist: bool) -> None:
        if isinstance(self._run, Session):
            self._run.move(gpu_of(device), insist)

    def _heads(self, pillars: Pillars) -> list[Head]:
        maps = self._maps(*padded(pillars, self.config), pillars.scans)
        return [head_of(own, self.config._architecture.head) for own in zip(*maps, strict=True)]

    def _maps(self, voxels: Tensor, counts: Tensor, coors: Tensor, scans: int) -> tuple[Tensor, ...]:
        found = []
        for scan in range(scans):
            own = coors[:, 0] == scan
            inputs = voxels[own], counts[own], coors[own] * coors.new_tensor([0, 1, 1, 1])
            found.append(self._run(dict(zip(self._inputs, inputs, strict=True))))
        return tuple(torch.cat([outputs[name] for outputs in found]) for name in self._outputs)


Model = PointPillars | Exported
