"""mmdet3d's `CenterHead`: a shared layer, and then for each task a short branch of convolutions for each output.

Five of a task's six branches give its boxes, and are needed only at its best cells. The sparse path runs them there.
"""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evenbatch.tasks.lidar.config._internal import Centres, Norm
from evenbatch.tasks.lidar.decoding._internal import Head, head_of
from evenbatch.tasks.lidar.model._sparse import Layer, Map, convolved_at, folded

_FIRST_SCORE = -2.19  # as a logit: 0.1


class CentreHead(nn.Module):
    shared_conv: Any
    task_heads: Any

    def __init__(self, centres: Centres, width: int) -> None:
        super().__init__()
        self.settings, self.shared_conv = centres, _normed(width, centres.widths[0], 3, centres.norms[0])
        self.task_heads = nn.ModuleList()
        for classes in centres.tasks:
            task = {branch.name: _branch(centres, branch.outputs, branch.layers) for branch in centres.branches}
            task["heatmap"] = _branch(centres, classes, centres.score_layers)
            nn.init.constant_(task["heatmap"][-1].get_parameter("bias"), _FIRST_SCORE)
            self.task_heads.append(nn.ModuleDict(task))

    def branches(self) -> list[list[Any]]:
        """Those whose outputs, side by side, make each of the three maps."""
        *boxes, turn = (branch.name for branch in self.settings.branches)
        return [[task[name] for task in self.task_heads for name in names] for names in (["heatmap"], boxes, [turn])]

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        shared = self.shared_conv(features)
        return tuple(torch.cat([branch(shared) for branch in own], dim=1) for own in self.branches())

    def dense(self, features: Tensor) -> list[Head[Tensor]]:
        return [head_of(maps, self.settings) for maps in zip(*self(features), strict=True)]

    def sparse(self, necks: Sequence[Map]) -> Head[Tensor]:
        cells = torch.cat([neck.rows.index_select(0, torch.from_numpy(neck.numbers).ravel()) for neck in necks], dim=1)
        shape = necks[0].numbers.shape
        shared = self.shared_conv(cells.view(1, *shape, -1).permute(0, 3, 1, 2))  # by now few cells are alike
        logits = torch.cat([task["heatmap"](shared)[0].flatten(1).T for task in self.task_heads], dim=1)
        rows = torch.cat([shared.new_zeros(1, shared.shape[1]), shared[0].flatten(1).T])
        return Head(shape, logits, partial(self._at, Map(rows, np.arange(1, len(rows)).reshape(shape))))

    def _at(self, shared: Map, numbers: Tensor) -> tuple[Tensor, Tensor]:
        cells, tasks = np.divmod(numbers.numpy(), len(self.settings))
        values = shared.rows.new_empty(len(cells), self.settings.values + 1)
        for task in np.unique(tasks):
            branches = [layers_of(self.task_heads[task][branch.name]) for branch in self.settings.branches]
            values[tasks == task] = torch.cat(convolved_at(shared, branches, cells[tasks == task]), dim=1)
        return values[:, :-2], values[:, -2:]


def layers_of(branch: Any) -> list[Layer]:
    *inner, last = branch
    return [
        *(folded(layer.conv, layer.bn) for layer in inner),
        Layer(last.weight, last.bias, 1, last.padding[0], False),
    ]


def _branch(centres: Centres, outputs: int, layers: int) -> nn.Sequential:
    widths, side = [centres.widths[0], *[centres.widths[1]] * (layers - 1)], centres.kernel
    inner = (_normed(width, centres.widths[1], side, centres.norms[1]) for width in widths[:-1])
    return nn.Sequential(*inner, nn.Conv2d(widths[-1], outputs, side, padding=side // 2))


def _normed(inputs: int, outputs: int, side: int, norm: Norm) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, side, padding=side // 2, bias=False)
    return nn.Sequential(
        OrderedDict(conv=convolution, bn=nn.BatchNorm2d(outputs, norm.eps, norm.momentum), activate=nn.ReLU(True))
    )
