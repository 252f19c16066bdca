"""mmdet3d's `PillarFeatureNet` and `HardVFE`, on the points alone.

There, a pillar's empty places are rows of zeros, which count in batch norm's statistics and in the maximum.
Checkpoints depend on that. All of a pillar's empty places are alike, so here one row with a weight stands for them.
"""

from typing import Any

import torch
from torch import Tensor, nn

from evenbatch.tasks.lidar.config._internal import Encoder, Norm
from evenbatch.tasks.lidar.model._pillars import Pillars


class PillarEncoder(nn.Module):
    def __init__(self, settings: Encoder, places: int) -> None:
        super().__init__()
        self.settings, self.places = settings, places
        first = settings.values + 3 * settings.from_mean + 3 * settings.from_centre + settings.distance
        widths = zip([first, *(2 * width for width in settings.widths)], settings.widths, strict=False)
        self.add_module(settings.layers, nn.ModuleList(PointLayer(*pair, settings.norm) for pair in widths))

    @property
    def layers(self) -> Any:
        return self.get_submodule(self.settings.layers)

    def forward(self, pillars: Pillars) -> Tensor:
        """Return a row for each pillar."""
        points, roomy = self._described(pillars), (pillars.counts < self.places).nonzero()[:, 0]
        rows = torch.cat([points, points.new_zeros(len(roomy), points.shape[1])])
        owners = torch.cat([pillars.owners, roomy])
        weights = torch.cat([points.new_ones(len(points)), self.places - pillars.counts[roomy]])
        for layer in self.layers:
            rows = layer(rows, weights)
            pooled = rows.new_zeros(len(pillars.counts), rows.shape[1])  # no row is below zero
            if self.settings.average:
                pooled = pooled.index_add(0, owners, rows * weights[:, None]) / pillars.counts[:, None]
            else:
                pooled = pooled.scatter_reduce(0, owners[:, None].expand_as(rows), rows, "amax")
            if layer is not self.layers[-1]:
                rows = torch.cat([rows, pooled[owners]], dim=1)
        return pooled

    def _described(self, pillars: Pillars) -> Tensor:
        settings, owners, place = self.settings, pillars.owners, pillars.points[:, :3]
        offsets = []
        if settings.from_mean:
            sums = place.new_zeros(len(pillars.counts), 3).index_add(0, owners, place)
            offsets.append(place - (sums / pillars.counts[:, None]).index_select(0, owners))
        if settings.from_centre:
            centres = pillars.coors[:, [3, 2, 1]] * place.new_tensor(settings.cell)
            offsets.append(place - (centres + place.new_tensor(settings.first_centre)).index_select(0, owners))
            place = offsets[-1] if settings.legacy else place  # there, the offsets overwrite x, y and z
        if settings.distance:
            offsets.append(place.norm(dim=1, keepdim=True))
        return torch.cat([place, pillars.points[:, 3:], *offsets], dim=1)


class PointLayer(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: Norm) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(outputs, norm.eps, norm.momentum)
        self.linear = nn.Linear(inputs, outputs, bias=False)

    def forward(self, rows: Tensor, weights: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):  # bf16 is too coarse for coordinates
            statistics = self._statistics(rows, weights) if self.norm.training and len(rows) > 1 else ()
            scale, shift = affine(self.norm, *statistics)
            return torch.addmm(shift, rows, (self.linear.weight * scale[:, None]).T).relu_()

    def _statistics(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs' mean and variance follow from the inputs' covariance, which is far less to go through."""
        norm, matrix, total = self.norm, self.linear.weight, weights.sum()
        shares, precise = (weights / total).double(), rows.double()
        centre = shares @ precise
        covariance = (precise.T @ (precise * shares[:, None]) - centre.outer(centre)).to(rows.dtype)
        mean, variance = matrix @ centre.to(rows.dtype), ((matrix @ covariance) * matrix).sum(dim=1).clamp(min=0)
        with torch.no_grad():
            norm.get_buffer("running_mean").lerp_(mean, norm.momentum or 0)
            norm.get_buffer("running_var").lerp_(variance * total / (total - 1), norm.momentum or 0)
            norm.get_buffer("num_batches_tracked").add_(1)
        return mean, variance


def affine(norm: nn.Module, *statistics: Tensor) -> tuple[Tensor, Tensor]:
    """Batch norm as a scale and a shift, for a mean and a variance. By default they are the running ones."""
    assert isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d)
    mean, variance = statistics or (norm.get_buffer("running_mean"), norm.get_buffer("running_var"))
    scale = norm.weight / (variance + norm.eps).sqrt()
    return scale, norm.bias - mean * scale
