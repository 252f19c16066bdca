"""A pillar model, with the names and shapes of mmdet3d's checkpoints: an encoder, a backbone, a neck and a head."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from evenbatch.planning import Cost
from evenbatch.tasks.lidar.config._internal import Anchors, Config, Norm
from evenbatch.tasks.lidar.decoding._internal import Head
from evenbatch.tasks.lidar.model._anchor_head import AnchorHead
from evenbatch.tasks.lidar.model._centre_head import CentreHead
from evenbatch.tasks.lidar.model._encoder import PillarEncoder
from evenbatch.tasks.lidar.model._pillars import Pillars, scans_in, unpadded
from evenbatch.tasks.lidar.model._sparse import Map, convolved, folded_all, scattered

_log = logging.getLogger("evenbatch")
RANDOM = "random"  # the source of weights that came from no file
_RECENT = 10  # early on, batch norm's running statistics follow the last tenth of the batches
_NAMES = ("voxel_encoder", "backbone", "neck", "bbox_head")


class HeadLayers(Protocol):
    def __call__(self, features: Tensor) -> tuple[Tensor, ...]:
        """An exported file's three maps, from the necks' outputs side by side."""

    def dense(self, features: Tensor) -> list[Head[Tensor]]:
        """Each scan's outputs, from the same."""

    def sparse(self, necks: Sequence[Map]) -> Head[Tensor]:
        """One scan's outputs, from each neck's."""


class Parts(NamedTuple):
    encoder: PillarEncoder
    blocks: Any
    necks: Any
    head: HeadLayers


class PointPillars(nn.Module):
    """Detection on a CPU uses the sparse convolutions, unless `sparse` is False. All else uses the dense ones."""

    sparse = True
    backbone: Any  # where the checkpoint's names start with pts_, so do these
    neck: Any
    bbox_head: Any
    _source = RANDOM  # the name of the file or the run that the weights came from
    _files: tuple[Path, ...] = ()  # that it was loaded from
    _frozen_norms = False  # batch norm keeps its statistics in training too

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self._sensor, plan = config, config._sensor, config._architecture
        encoder = PillarEncoder(plan.encoder, plan.grid.places)
        blocks, necks, width = nn.ModuleList(), nn.ModuleList(), plan.encoder.widths[-1]
        for block in plan.blocks:
            layers = _layer(nn.Conv2d(width, block.width, 3, block.stride, 1, bias=False), plan.norms[0])
            for _ in range(block.layers):
                layers += _layer(nn.Conv2d(block.width, block.width, 3, 1, 1, bias=False), plan.norms[0])
            kind, step = (nn.ConvTranspose2d, block.up) if block.up else (nn.Conv2d, block.down)
            blocks.append(layers)
            necks.append(_layer(kind(block.width, block.neck_width, step, step, bias=False), plan.norms[1]))
            width = block.width
        width = sum(block.neck_width for block in plan.blocks)
        head = AnchorHead(plan.head, width) if isinstance(plan.head, Anchors) else CentreHead(plan.head, width)
        parts = encoder, nn.ModuleDict({"blocks": blocks}), nn.ModuleDict({"deblocks": necks}), head
        for name, part in zip(_NAMES, parts, strict=True):
            self.add_module(plan.prefix + name, part)

    @property
    def _parts(self) -> Parts:
        encoder, backbone, neck, head = (getattr(self, self.config._architecture.prefix + name) for name in _NAMES)
        return Parts(encoder, backbone.blocks, neck.deblocks, head)

    @property
    def _has_learnt(self) -> bool:
        """Whether batch norm has seen any scans. Not every checkpoint counts its batches."""
        norm = self._parts.blocks[0][1]
        return bool(norm.num_batches_tracked) or (self._source != RANDOM and bool((norm.running_var != 1).any()))

    def train(self, mode: bool = True) -> Self:
        """As for any module, except that frozen batch norm stays in evaluation."""
        super().train(mode)
        for module in self.modules():
            if self._frozen_norms and isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.eval()
        return self

    def forward(self, voxels: Tensor, num_points: Tensor, coors: Tensor) -> tuple[Tensor, ...]:
        """An exported file's three outputs, for its three inputs."""
        return self._parts.head(self._features(unpadded(voxels, num_points, coors, scans_in(coors))))

    def _heads(self, pillars: Pillars) -> list[Head[Tensor]]:
        sparse = self.sparse and pillars.points.is_cpu and not self.training and not torch.is_grad_enabled()
        _log.debug("PointPillars runs its %s convolutions.", "sparse" if sparse else "dense")
        return self._sparse_heads(pillars) if sparse else self._parts.head.dense(self._features(pillars))

    def _sparse_heads(self, pillars: Pillars) -> list[Head[Tensor]]:
        parts, heads = self._parts, []
        rows, blocks, necks = parts.encoder(pillars), *([*map(folded_all, own)] for own in (parts.blocks, parts.necks))
        for own in (pillars.coors[:, 0] == scan for scan in range(pillars.scans)):
            found, outputs = scattered(rows[own], pillars.coors[own], self.config._architecture.grid.shape[1:]), []
            for layers, (neck,) in zip(blocks, necks, strict=True):
                for layer in layers:
                    found = convolved(found, layer)
                outputs.append(convolved(found, neck))
            heads.append(parts.head.sparse(outputs))
        return heads

    def _features(self, pillars: Pillars) -> Tensor:
        if self.training and not self._frozen_norms:
            self._hasten_norms()
        parts = self._parts
        rows, (scan, _, row, column) = parts.encoder(pillars), pillars.coors.long().T
        # Not channels-last: on a CPU, its batch norm's sums over a mostly empty grid keep only three or four digits.
        maps, outputs = rows.new_zeros(pillars.scans, rows.shape[1], *self.config._architecture.grid.shape[1:]), []
        maps[scan, :, row, column] = rows
        for block, neck in zip(parts.blocks, parts.necks, strict=True):
            maps = block(maps)
            outputs.append(neck(maps))
        return torch.cat(outputs, dim=1)

    def _hasten_norms(self) -> None:
        """At the usual momentum of 0.01, a short run would end with statistics that are mostly the initial ones."""
        plan, parts = self.config._architecture, self._parts
        early = _RECENT / (int(parts.blocks[0][1].num_batches_tracked) + _RECENT)
        for part, norm in zip(parts[:3], (plan.encoder.norm, *plan.norms), strict=True):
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
