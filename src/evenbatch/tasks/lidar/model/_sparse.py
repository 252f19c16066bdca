"""The sparse convolutions: those of a finished model, run on a CPU once for each different neighbourhood.

Most of the grid is empty, and cells that see the same surroundings have the same output. So a map is kept as its
different rows, and each cell's number among them. A convolution finds the different patches of numbers, and is one
matrix product over those. Nothing is approximated: the edges of the grid are just further patches. Where there
are many patches, Winograd's method takes the place of that product.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from evenbatch._support.kernels import kernel
from evenbatch._support.types import Codes, Ints
from evenbatch.tasks.lidar.model import _winograd as winograd
from evenbatch.tasks.lidar.model._encoder import affine

_CHUNK, _TILES = 1 << 19, 64  # values and tiles gathered at a time, so that they stay in cache
_LEAST_PATCHES = 512  # fewer do not repay the transform of the kernel


class Map(NamedTuple):
    rows: Tensor  # the first is zeros, for what lies outside the grid
    numbers: Any  # int32, of shape (rows, columns)


class Layer(NamedTuple):
    """A finished convolution, with its batch norm folded in."""

    weight: Tensor  # (outputs, inputs, side, side)
    bias: Tensor
    stride: int
    padding: int
    relu: bool = True
    transposed: bool = False  # its kernel is then its stride


def folded(convolution: Any, norm: Any) -> Layer:
    (scale, shift), transposed = affine(norm), convolution.transposed
    weight = convolution.weight.transpose(0, 1) if transposed else convolution.weight
    return Layer(
        weight * scale.view(-1, 1, 1, 1), shift, convolution.stride[0], convolution.padding[0], True, transposed
    )


def folded_all(layers: Any) -> list[Layer]:
    """Those of a sequence of convolution, batch norm and ReLU, over and over."""
    return [folded(layers[first], layers[first + 1]) for first in range(0, len(layers), 3)]


def matrix_of(layer: Layer) -> Tensor:
    """It takes a patch's rows, side by side, to an output's row. If transposed, it takes a row to a square of rows."""
    if layer.transposed:
        return layer.weight.permute(1, 2, 3, 0).flatten(1)
    return layer.weight.permute(0, 2, 3, 1).flatten(1).T


def suits_tiles(layer: Layer) -> bool:
    """Whether Winograd's method can run it, and pays."""
    wide = min(layer.weight.shape[:2]) >= winograd.LEAST_WIDTH and layer.weight.dtype == torch.float32
    return wide and (layer.weight.shape[2], layer.stride, layer.padding) == (3, 1, 1)


def scattered(pillars: Tensor, coors: Tensor, shape: Sequence[int]) -> Map:
    """`pillars` has the encoder's row for each of one scan's pillars."""
    numbers = np.zeros(shape, np.int32)
    numbers[coors[:, 2].numpy(), coors[:, 3].numpy()] = np.arange(1, len(pillars) + 1)
    return Map(torch.cat([pillars.new_zeros(1, pillars.shape[1]), pillars]), numbers)


def convolved(source: Map, layer: Layer) -> Map:
    if layer.transposed:
        return _enlarged(source, layer)
    numbers, patches = _patches(np.pad(source.numbers, layer.padding), layer.weight.shape[2], layer.stride)
    if suits_tiles(layer) and len(patches) >= _LEAST_PATCHES:
        return _by_tiles(source, numbers, layer)
    return Map(_products(source.rows, patches, layer), numbers)


def convolved_at(source: Map, branches: Sequence[Sequence[Layer]], cells: Ints) -> list[Tensor]:
    """Each branch's output at some cells alone. All its layers have one kernel, and keep the grid's shape."""
    reach, (rows, columns) = branches[0][0].padding, source.numbers.shape
    padded = np.pad(np.arange(rows * columns).reshape(rows, columns), reach, constant_values=-1)
    around = sliding_window_view(padded, (2 * reach + 1,) * 2)
    steps = []  # from the last layer back: the cells that it reads, and its patches of those, numbered from 1
    for _ in range(max(map(len, branches))):
        patches = around[np.divmod(cells, columns)].reshape(len(cells), -1)
        cells = np.unique(patches[patches >= 0])
        steps.append((cells, np.searchsorted(cells, patches, "right")))
    found = []
    for layers in branches:
        inputs = source.rows[np.append(0, source.numbers.ravel()[steps[len(layers) - 1][0]])]
        for layer, (_, patches) in zip(layers, steps[len(layers) - 1 :: -1], strict=True):
            inputs = _products(inputs, patches, layer)
        found.append(inputs[1:])
    return found


def _products(source: Tensor, patches: Any, layer: Layer) -> Tensor:
    """A row of zeros, and then each patch's output."""
    matrix = matrix_of(layer)
    rows = source.new_empty(len(patches) + 1, matrix.shape[1])
    rows[0], step = 0, max(_CHUNK // len(matrix), 1)
    gathered = rows.new_empty(step * patches.shape[1], source.shape[1])
    for taken, out in zip(torch.from_numpy(patches).split(step), rows[1:].split(step), strict=True):
        inputs = torch.index_select(source, 0, taken.ravel(), out=gathered[: taken.numel()])
        _finish(torch.mm(inputs.view(len(taken), -1), matrix, out=out), layer)
    return rows


def _by_tiles(source: Map, numbers: Codes, layer: Layer) -> Map:
    """Work out the tiles that hold the first cell of each number, and keep those cells' rows."""
    (height, width), (outputs, inputs, _, _), side = numbers.shape, layer.weight.shape, winograd.TILE
    row, column = np.divmod(np.flatnonzero(np.diff(np.maximum.accumulate(numbers.ravel()), prepend=0)), width)
    tiles, owners = np.unique(row // side * width + column // side, return_inverse=True)
    order = np.argsort(owners, kind="stable")
    owners, places = owners[order], (row % side * side + column % side)[order]
    padded = np.pad(source.numbers, [(1, 1 + -height % side), (1, 1 + -width % side)])
    windows = sliding_window_view(padded, (side + 2, side + 2))[::side, ::side][np.divmod(tiles, width)]
    squares = torch.from_numpy(windows.reshape(len(tiles), -1))

    kernels = (winograd.OF_KERNEL @ layer.weight.reshape(-1, 9).T).view(-1, outputs, inputs).mT
    rows, step = source.rows.new_empty(len(order) + 1, outputs), _TILES if inputs <= 128 else 4 * _TILES
    rows[0] = 0
    for first in range(0, len(tiles), step):
        taken, (start, stop) = squares[first : first + step], np.searchsorted(owners, [first, first + step])
        values = winograd.OF_INPUTS @ source.rows.index_select(0, taken.T.ravel()).view(len(kernels), -1)
        values = winograd.TO_OUTPUTS @ torch.bmm(values.view(len(kernels), -1, inputs), kernels).flatten(1)
        wanted = torch.from_numpy(places[start:stop] * len(taken) + owners[start:stop] - first)
        out = torch.index_select(values.view(-1, outputs), 0, wanted, out=rows[start + 1 : stop + 1])
        _finish(out, layer)
    renumbered = np.zeros(len(order) + 1, np.int32)
    renumbered[order + 1] = np.arange(1, len(order) + 1)
    return Map(rows, renumbered[numbers])


def _finish(rows: Tensor, layer: Layer) -> None:
    rows += layer.bias
    if layer.relu:
        rows.relu_()


def _enlarged(source: Map, layer: Layer) -> Map:
    """Each row becomes a square of rows. Nothing pads the result, so its first row need not be zeros."""
    side = layer.stride
    rows = torch.addmm(layer.bias.repeat(side**2), source.rows, matrix_of(layer)).relu_().view(-1, len(layer.bias))
    within = np.arange(side**2, dtype=np.int32).reshape(side, 1, side)
    return Map(rows, (source.numbers[:, None, :, None] * side**2 + within).reshape(len(source.numbers) * side, -1))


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
