"""mmdet3d's `Anchor3DHead`. Boxes and directions are worked out only at the anchors that are asked for."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from evenbatch.tasks.lidar.config._internal import Anchors
from evenbatch.tasks.lidar.decoding._internal import Head
from evenbatch.tasks.lidar.model._sparse import Map


class AnchorHead(nn.ModuleDict):
    conv_cls: Any
    conv_reg: Any
    conv_dir_cls: Any

    def __init__(self, anchors: Anchors, width: int) -> None:
        super().__init__()
        self.settings, biases = anchors, {"conv_cls": -math.log(99), "conv_reg": 0, "conv_dir_cls": 0}
        for (name, bias), channels in zip(biases.items(), anchors.channels, strict=True):
            self[name] = layer = nn.Conv2d(width, channels, 1)
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.constant_(layer.get_parameter("bias"), bias)  # each class starts at a score of 0.01

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        return tuple(layer(features) for layer in self.values())

    def dense(self, features: Tensor) -> list[Head[Tensor]]:
        logits = self.conv_cls(features).permute(0, 2, 3, 1).reshape(len(features), -1, self.settings.classes)
        shape = features.shape[2], features.shape[3]
        return [
            Head(shape, own, partial(self._at, partial(scan.flatten(1).T.index_select, 0)))
            for own, scan in zip(logits, features, strict=True)
        ]

    def sparse(self, necks: Sequence[Map]) -> Head[Tensor]:
        places = [torch.from_numpy(neck.numbers).ravel() for neck in necks]
        weights = self.conv_cls.weight.flatten(1).split([neck.rows.shape[1] for neck in necks], dim=1)
        logits = self.conv_cls.bias.repeat(len(places[0]), 1)
        for neck, own, weight in zip(necks, places, weights, strict=True):
            logits += (neck.rows @ weight.T).index_select(0, own)

        def features(cells: Tensor) -> Tensor:
            return torch.cat([neck.rows[own[cells]] for neck, own in zip(necks, places, strict=True)], dim=1)

        return Head(necks[0].numbers.shape, logits.view(-1, self.settings.classes), partial(self._at, features))

    def _at(self, features: Callable[[Tensor], Tensor], anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Run the box and direction layers on the cells of `anchors`, whose rows `features` gives."""
        count = len(self.settings)
        rows, each = features(anchors // count), torch.arange(len(anchors), device=anchors.device)
        codes, turns = (
            torch.addmm(layer.bias, rows, layer.weight.flatten(1).T).unflatten(1, (count, -1))[each, anchors % count]
            for layer in (self.conv_reg, self.conv_dir_cls)
        )
        return codes, turns
