"""PointPillars, with the names and shapes of mmdet3d's checkpoints."""

import logging
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from evenbatch.planning import Cost
from evenbatch.tasks.lidar.config._internal import Config, Norm
from evenbatch.tasks.lidar.data._internal import Pillars, scans_in, unpadded
from evenbatch.tasks.lidar.model._anchors import Head
from evenbatch.tasks.lidar.model._encoder import PillarEncoder
from evenbatch.tasks.lidar.model._sparse import codes_at, sparse_head

_log = logging.getLogger("evenbatch")
_RECENT = 10  # early on, batch norm's running statistics follow the last tenth of the batches


class PointPillars(nn.Module):
    """Detection on a CPU uses the sparse convolutions, unless `sparse` is False. All else uses the dense ones."""

    sparse = True
    backbone: Any
    neck: Any
    bbox_head: Any
    _source = "random"  # the name of the file or the run that the weights came from

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, plan = config, config._architecture
        self.voxel_encoder = PillarEncoder(plan.encoder, plan.grid.places)
        blocks, necks, width = nn.ModuleList(), nn.ModuleList(), plan.encoder.widths[-1]
        for block in plan.blocks:
            layers = _layer(nn.Conv2d(width, block.width, 3, block.stride, 1, bias=False), plan.norms[0])
            for _ in range(block.layers):
                layers += _layer(nn.Conv2d(block.width, block.width, 3, 1, 1, bias=False), plan.norms[0])
            kind, step = (nn.ConvTranspose2d, block.up) if block.up else (nn.Conv2d, block.down)
            blocks.append(layers)
            necks.append(_layer(kind(block.width, block.neck_width, step, step, bias=False), plan.norms[1]))
            width = block.width
        self.backbone, self.neck = nn.ModuleDict({"blocks": blocks}), nn.ModuleDict({"deblocks": necks})

        self.bbox_head, width = nn.ModuleDict(), sum(block.neck_width for block in plan.blocks)
        for name, values, bias in (
            ("conv_cls", plan.classes, -math.log(99)),
            ("conv_reg", 7, 0),
            ("conv_dir_cls", 2, 0),
        ):
            self.bbox_head[name] = layer = nn.Conv2d(width, len(plan.anchors) * values, 1)
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.constant_(layer.get_parameter("bias"), bias)  # each class starts at a score of 0.01

    def forward(self, voxels: Tensor, num_points: Tensor, coors: Tensor) -> tuple[Tensor, ...]:
        """An exported file's three outputs, for its three inputs."""
        features = self._features(unpadded(voxels, num_points, coors, scans_in(coors)))
        return tuple(layer(features) for layer in self.bbox_head.values())

    def _heads(self, pillars: Pillars) -> list[Head]:
        """Boxes and directions are worked out only at the anchors that are asked for."""
        sparse = self.sparse and pillars.points.is_cpu and not self.training and not torch.is_grad_enabled()
        _log.debug("PointPillars runs its %s convolutions.", "sparse" if sparse else "dense")
        return self._sparse_heads(pillars) if sparse else self._dense_heads(pillars)

    def _sparse_heads(self, pillars: Pillars) -> list[Head]:
        rows, own = self.voxel_encoder(pillars), (pillars.coors[:, 0] == scan for scan in range(pillars.scans))
        return [sparse_head(self, rows[mine], pillars.coors[mine]) for mine in own]

    def _dense_heads(self, pillars: Pillars) -> list[Head]:
        features, classes = self._features(pillars), len(self.config.classes)
        logits = self.bbox_head.conv_cls(features).permute(0, 2, 3, 1).reshape(pillars.scans, -1, classes)
        shape = features.shape[2], features.shape[3]
        return [
            Head(shape, own, partial(codes_at, self, partial(scan.flatten(1).T.index_select, 0)))
            for own, scan in zip(logits, features, strict=True)
        ]

    def _features(self, pillars: Pillars) -> Tensor:
        if self.training:
            self._hasten_norms()
        rows, (scan, _, row, column) = self.voxel_encoder(pillars), pillars.coors.long().T
        # Not channels-last: on a CPU, its batch norm's sums over a mostly empty grid keep only three or four digits.
        maps, outputs = rows.new_zeros(pillars.scans, rows.shape[1], *self.config._architecture.grid.shape[1:]), []
        maps[scan, :, row, column] = rows
        for block, neck in zip(self.backbone.blocks, self.neck.deblocks, strict=True):
            maps = block(maps)
            outputs.append(neck(maps))
        return torch.cat(outputs, dim=1)

    def _hasten_norms(self) -> None:
        """At the usual momentum of 0.01, a short run would end with statistics that are mostly the initial ones."""
        plan = self.config._architecture
        early = _RECENT / (int(self.backbone.blocks[0][1].num_batches_tracked) + _RECENT)
        parts = self.voxel_encoder, self.backbone, self.neck
        for part, norm in zip(parts, (plan.encoder.norm, *plan.norms), strict=True):
            for module in part.modules():
                if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                    module.momentum = norm.momentum and max(norm.momentum, early)


def _layer(convolution: nn.Conv2d | nn.ConvTranspose2d, norm: Norm) -> nn.Sequential:
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels, norm.eps, norm.momentum), nn.ReLU(True))


def scan_cost(config: Config) -> Cost:
    """Count multiplications. The convolutions cost the same for every scan, and far more than its pillars do."""
    plan = config._architecture
    cells, width, dense = plan.grid.shape[1] * plan.grid.shape[2], plan.encoder.widths[-1], 0.0
    for block in plan.blocks:
        cells //= block.stride**2
        dense += 9 * cells * block.width * (width + block.layers * block.width)
        width = block.width
    return Cost(per_sample=dense / (plan.grid.places * (plan.encoder.values + 6) * plan.encoder.widths[-1]))
