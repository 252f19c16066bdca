"""The sparse convolutions: those of a finished model, run on a CPU once for each different neighbourhood.

Most of the grid is empty, and cells that see the same surroundings have the same output. So a map is kept as its
different rows, and each cell's number among them. A convolution finds the different patches of numbers, and is one
matrix product over those. Nothing is approximated: the edges of the grid are just further patches.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from evenbatch._support.kernels import kernel
from evenbatch._support.types import Codes
from evenbatch.tasks.lidar.model._anchors import Head, own_values
from evenbatch.tasks.lidar.model._encoder import affine

_CHUNK = 1 << 20  # values gathered at a time, so that they stay in cache


class _Map(NamedTuple):
    rows: Tensor  # the first is zeros, for what lies outside the grid
    numbers: Codes  # (rows, columns)


def sparse_head(model: Any, pillars: Tensor, coors: Tensor) -> Head:
    """`pillars` has the encoder's row for each of one scan's pillars."""
    plan = model.config._architecture
    numbers = np.zeros(plan.grid.shape[1:], np.int32)
    numbers[coors[:, 2].numpy(), coors[:, 3].numpy()] = np.arange(1, len(pillars) + 1)
    found, necks = _Map(torch.cat([pillars.new_zeros(1, pillars.shape[1]), pillars]), numbers), []
    for block, layers, neck in zip(plan.blocks, model.backbone.blocks, model.neck.deblocks, strict=True):
        for first in range(0, len(layers), 3):
            found = _convolved(found, layers[first], layers[first + 1])
        necks.append(_enlarged(found, *neck[:2]) if block.up else _convolved(found, *neck[:2]))

    scorer, places = model.bbox_head.conv_cls, [torch.from_numpy(neck.numbers).ravel() for neck in necks]
    weights = scorer.weight.flatten(1).split([block.neck_width for block in plan.blocks], dim=1)
    logits = scorer.bias.repeat(len(places[0]), 1)
    for neck, own, weight in zip(necks, places, weights, strict=True):
        logits += (neck.rows @ weight.T).index_select(0, own)

    def features(cells: Tensor) -> Tensor:
        return torch.cat([neck.rows[own[cells]] for neck, own in zip(necks, places, strict=True)], dim=1)

    return Head(plan.head_shape, logits.view(-1, plan.classes), partial(codes_at, model, features))


def codes_at(model: Any, features: Callable[[Tensor], Tensor], anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Run the box and direction layers on the cells of `anchors`, whose rows `features` gives."""
    count, head = len(model.config._architecture.anchors), model.bbox_head
    rows = features(anchors // count)
    codes, turns = (
        own_values(torch.addmm(layer.bias, rows, layer.weight.flatten(1).T), anchors, count)
        for layer in (head.conv_reg, head.conv_dir_cls)
    )
    return codes, turns


def _convolved(source: _Map, layer: Any, norm: Any) -> _Map:
    numbers, patches = _patches(np.pad(source.numbers, layer.padding[0]), layer.kernel_size[0], layer.stride[0])
    weight, (scale, shift) = layer.weight.permute(0, 2, 3, 1).flatten(1), affine(norm)
    rows = source.rows.new_empty(len(patches) + 1, len(weight))
    rows[0], step = 0, max(_CHUNK // weight.shape[1], 1)
    gathered = rows.new_empty(step * patches.shape[1], source.rows.shape[1])
    for taken, out in zip(torch.from_numpy(patches).split(step), rows[1:].split(step), strict=True):
        inputs = torch.index_select(source.rows, 0, taken.ravel(), out=gathered[: taken.numel()])
        torch.addcmul(shift, torch.mm(inputs.view(len(taken), -1), weight.T, out=out), scale, out=out).relu_()
    return _Map(rows, numbers)


def _enlarged(source: _Map, layer: Any, norm: Any) -> _Map:
    """A transposed convolution whose kernel is its stride turns each row into a square of rows."""
    side, (scale, shift) = layer.stride[0], affine(norm)
    weight = (layer.weight.permute(0, 2, 3, 1) * scale).flatten(1)
    rows = torch.addmm(shift.repeat(side**2), source.rows, weight).relu_().view(-1, len(shift))
    within = np.arange(side**2, dtype=np.int32).reshape(side, 1, side)
    return _Map(rows, (source.numbers[:, None, :, None] * side**2 + within).reshape(len(source.numbers) * side, -1))


@kernel
def _patches(numbers: Codes, side: int, stride: int) -> tuple[Codes, Codes]:
    """Number the different patches from 1, with a hash table. Return each output cell's number, and the patches."""
    rows, columns = (numbers.shape[0] - side) // stride + 1, (numbers.shape[1] - side) // stride + 1
    out, patches = np.empty((rows, columns), np.int32), np.empty((rows * columns, side * side), np.int32)
    table, count = np.zeros(4 << int(np.log2(rows * columns)), np.int32), 0
    for row in range(rows):
        for column in range(columns):
            key = 0
            for down in range(side):
                for across in range(side):
                    patches[count, down * side + across] = number = numbers[
                        row * stride + down, column * stride + across
                    ]
                    key = (key + number) * 0x2545F4914F6CDD1D
            slot = (key >> 32) & (len(table) - 1)
            while table[slot]:
                differ = 0
                for place in range(side * side):
                    differ |= patches[table[slot] - 1, place] ^ patches[count, place]
                if not differ:
                    break
                slot = (slot + 1) & (len(table) - 1)
            else:
                count += 1
                table[slot] = count
            out[row, column] = table[slot]
    return out, patches[:count]
