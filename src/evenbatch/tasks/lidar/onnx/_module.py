"""An exported file as a PyTorch module, for the evaluation loop and for mmdeploy's names."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from evenbatch.tasks.lidar._exported import INPUTS, OUTPUTS, Session
from evenbatch.tasks.lidar.config._internal import Config
from evenbatch.tasks.lidar.decoding._internal import Head, head_of
from evenbatch.tasks.lidar.model._internal import Pillars, padded, scans_in

_Run = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]


def gpu_of(device: str | int | torch.device) -> int | None:
    place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return None if place.type == "cpu" else place.index or 0


def run_on_tensors(session: Session, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The outputs are on the CPU."""
    outputs = session({name: tensor.numpy(force=True) for name, tensor in inputs.items()})
    return {name: torch.from_numpy(output) for name, output in outputs.items()}


class ExportedModule(nn.Module):
    """`run` takes one scan's inputs by name."""

    def __init__(
        self, run: Session | _Run, config: Config, inputs: Sequence[str] = INPUTS, outputs: Sequence[str] = OUTPUTS
    ) -> None:
        super().__init__()
        self.config, self._run, self._inputs, self._outputs = config, run, inputs, outputs

    def to(self, *arguments: Any, **options: Any) -> Self:
        """Run the file on that device, if ONNX Runtime can. Its inputs and outputs stay on the CPU."""
        device = options.get("device", arguments[0] if arguments else None)
        if isinstance(self._run, Session) and isinstance(device, str | int | torch.device):
            self._run.move(gpu_of(device))
        return self

    def forward(self, voxels: Tensor, num_points: Tensor, coors: Tensor) -> tuple[Tensor, ...]:
        """The three outputs, for the three inputs."""
        return self._maps(voxels, num_points, coors, scans_in(coors))

    def _heads(self, pillars: Pillars) -> list[Head[Tensor]]:
        maps = self._maps(*padded(pillars, self.config), pillars.scans)
        return [head_of(scan_maps, self.config._architecture.head) for scan_maps in zip(*maps, strict=True)]

    def _maps(self, voxels: Tensor, counts: Tensor, coors: Tensor, scans: int) -> tuple[Tensor, ...]:
        run, by_scan = self._run, []
        for scan in range(scans):
            chosen = coors[:, 0] == scan
            parts = voxels[chosen], counts[chosen], coors[chosen] * coors.new_tensor([0, 1, 1, 1])
            inputs = dict(zip(self._inputs, parts, strict=True))
            by_scan.append(run_on_tensors(run, inputs) if isinstance(run, Session) else run(inputs))
        return tuple(torch.cat([outputs[name] for outputs in by_scan]) for name in self._outputs)
