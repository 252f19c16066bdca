"""Winograd's convolution, which gives a tile of 4 × 4 outputs of a 3 × 3 kernel for 36 multiplications, not 144.

A convolution is a product of polynomials. So evaluate the inputs and the kernel at six points along each axis, multiply
the values, and interpolate. The result is the same but for rounding.
"""

import numpy as np
import torch

from evenbatch._support.types import Floats

TILE = 4
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # and infinity. These round less than the usual 0, ±1 and ±2
LEAST_WIDTH = 32  # with fewer channels, the transforms cost more than they save


def _powers(count: int) -> Floats:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


# Each takes a square, with its places in a column, to the next stage.
OF_INPUTS, OF_KERNEL, TO_OUTPUTS = (
    torch.tensor(np.kron(along, along), dtype=torch.float32, device="cpu")
    for along in (np.linalg.inv(_powers(TILE + 2)).T, _powers(3), _powers(TILE).T)
)
